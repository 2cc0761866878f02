"""What runs around the training steps: logging, visualisation, signals and resource errors."""

import errno
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
import torch
from rich.progress import BarColumn, Progress, TextColumn
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.transforms.v2.functional import to_dtype

from person_search.data.build import Batch
from person_search.data.samplers import get_shuffled_index
from person_search.data.train_datasets import CropDataset, convert_image
from person_search.data.transforms import Sample
from person_search.engine.trainer import Trainer, seed_rng
from person_search.errors import TrainingError, is_out_of_memory
from person_search.media.image import write_report_image
from person_search.structures import ImageArray, Scene
from person_search.utils.logging import console, logger
from person_search.visualization.drawing import draw_batch, draw_part_maps, make_grid
from person_search.visualization.plots import plot_curves
from person_search.visualization.tables import write_csv

LOG_INTERVAL_SECONDS = 30  # when there is no terminal for a progress bar
LOSS_SMOOTHING_STEPS = 20
# The validation metrics that are shown beside the losses, and their labels.
VALIDATION_LABELS = {"map": "mAP", "top1": "top-1", "recall": "recall"}
MAX_DRAWN_FRAMES = 8
MAX_DRAWN_CROPS = 128
PART_MAP_CROP_COUNT = 12
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class MetricLogger:
    """Writes a trainer's history to the progress bar, TensorBoard, and CSV and PNG curves."""

    def __init__(self, directory: Path, trainer: Trainer) -> None:
        self.directory = directory
        self.trainer = trainer
        # Steps after the checkpoint will be repeated, so their old events are purged.
        self._writer = SummaryWriter(directory / "tensorboard", purge_step=trainer.state.step + 1)
        columns = BarColumn(), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._progress.add_task("starting", total=1)
        self._last_log_time = -math.inf

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()
        self._writer.close()

    def log_step(self) -> None:
        """Log the latest step, and its validation metrics if it has any."""
        trainer, state = self.trainer, self.trainer.state
        for prefix, rows in (
            ("train", trainer.history),
            ("validation", trainer.validation_history),
        ):
            if rows and rows[-1]["step"] == state.step:
                for name, value in rows[-1].items():
                    if name not in ("step", "seconds"):
                        self._writer.add_scalar(f"{prefix}/{name}", value, state.step)
        status = self._format_status()
        self._progress.update(self._task, completed=state.progress, description=status)
        is_due = state.finished or time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS
        if is_due and not console.is_terminal:
            logger.info(status)
            self._last_log_time = time.monotonic()

    def save_curves(self) -> None:
        history, validation_history = self.trainer.history, self.trainer.validation_history
        self._writer.flush()
        write_csv(self.directory / "curves.csv", history)
        plot_curves(self.directory / "curves.png", history)
        if validation_history:
            write_csv(self.directory / "validation.csv", validation_history)
            columns = ["step", *(key for key in VALIDATION_LABELS if key in validation_history[0])]
            rows = [{key: row[key] for key in columns} for row in validation_history]
            plot_curves(self.directory / "validation.png", rows)

    def _format_status(self) -> str:
        trainer, state = self.trainer, self.trainer.state
        loss = fmean(row["loss"] for row in trainer.history[-LOSS_SMOOTHING_STEPS:])
        fields = [f"{state.progress:4.0%}", f"step {state.step}", f"loss {loss:.3f}"]
        fields += [
            f"{label} {100 * metrics[key]:.1f}"
            for metrics in trainer.validation_history[-1:]
            for key, label in VALIDATION_LABELS.items()
            if key in metrics
        ]
        remaining = round(state.estimate_remaining_seconds(trainer.schedule.step_count))
        return "  ".join([*fields, f"{timedelta(seconds=remaining)} left"])


def save_batch_image(path: Path, trainer: Trainer, batch: Batch) -> None:
    """Draw the start of `batch`, after augmentation, with its boxes and labels."""
    with seed_rng(trainer.config.seed, trainer.runtime.device):
        inputs = trainer.prepare_inputs(batch)
    frames, crops = [], []
    images = inputs.get("images", [])[:MAX_DRAWN_FRAMES]
    for image, target in zip(images, inputs.get("targets", []), strict=False):
        boxes, identities = (target[key].numpy(force=True) for key in ("boxes", "person_ids"))
        frames.append(Sample(_convert_to_array(image), boxes, identities))
    if batch.labels is not None:
        for crop, label in zip(inputs["crops"][:MAX_DRAWN_CROPS], batch.labels, strict=False):
            box = np.array([[0, 0, crop.shape[2], crop.shape[1]]], np.float32)
            crops.append(Sample(_convert_to_array(crop), box, label[None].numpy()))
    grids = [draw_batch(samples) for samples in (frames, crops) if samples]
    write_report_image(path, make_grid(grids, columns=1))


@torch.no_grad()
def save_part_maps(directory: Path, trainer: Trainer, scenes: Sequence[Scene]) -> None:
    """Draw how the embedder divides some training crops into parts, if it has parts."""
    network, recipe = trainer.network.eval(), trainer.recipe
    dataset = CropDataset(scenes, recipe.model.crops, recipe.data, recipe.train.seed)
    if not len(dataset):
        return
    crops = [
        dataset.load_crop(get_shuffled_index(position, len(dataset), dataset.seed))
        for position in range(PART_MAP_CROP_COUNT)
    ]
    images = torch.stack([convert_image(crop) for crop in crops]).to(trainer.runtime.device)
    if part_map := network.embedder.get_part_map(network.extract_crop_features(images)):
        image = draw_part_maps(crops, part_map.indices.numpy(force=True), part_map.part_count)
        write_report_image(directory / f"parts-{part_map.name}.png", image)


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM in the yielded list, and deliver the first on exit.

    A second SIGINT interrupts immediately.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield received
        return

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {
        number: signal.signal(number, record_signal)
        for number in STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        logger.info("Saved a checkpoint. Rerun the command to resume.")
        signal.raise_signal(received[0])
        # Reached only if the program's own handler returned.
        raise TrainingError(f"Training was stopped by {signal.Signals(received[0]).name}.")


@contextmanager
def wrap_resource_errors(checkpoint_path: Path) -> Iterator[None]:
    """Raise `TrainingError`, with the remedy, for a full disk or exhausted memory."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            message = (
                f"The disk is full. Free space for {checkpoint_path.parent}, or choose another "
                "`out`."
            )
        elif is_out_of_memory(error):
            message = (
                "Training ran out of memory. Use `overrides={'train.batch': 1}` with a new `out`, "
                "and if necessary train.recompute=true or a lower model.frames.short_side."
            )
        else:
            raise
        if checkpoint_path.exists():
            message += " The last checkpoint is intact, and the same command resumes from it."
        raise TrainingError(message) from error


def _convert_to_array(image: Tensor) -> ImageArray:
    pixels: ImageArray = to_dtype(image, torch.uint8, scale=True).permute(1, 2, 0).numpy(force=True)
    return pixels
