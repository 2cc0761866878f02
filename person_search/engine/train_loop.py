"""The training loop: resume, steps, validation, calibration and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from person_search import __version__
from person_search.config.schema import Recipe
from person_search.data.build import Batch
from person_search.data.datasets.base import (
    PersonSearchDataset,
    group_boxes_by_identity,
    relabel_identities,
    require_frames,
)
from person_search.data.train_datasets import find_labelled_instances, find_unlabelled_instances
from person_search.engine import calibration, hooks
from person_search.engine.checkpoint import RunDirectory, migrate_checkpoint
from person_search.engine.fine_tuning import initialize_weights
from person_search.engine.trainer import Trainer
from person_search.errors import InputError, ProcessError, TrainingError
from person_search.inference.device import Runtime
from person_search.inference.predictor import build_predictor
from person_search.models.weights import read_provenance, save_weights
from person_search.structures import UNLABELLED
from person_search.utils import distributed
from person_search.utils.logging import logger

CHECKPOINT_INTERVAL_SECONDS = 120
MODEL_PATH_KEYS = "start_from", "embedder_from", "teacher"  # of the recipe's `train` section

type Validator = Callable[[Path], dict[str, float]]


class TrainLoop:
    """Trains `recipe` on `dataset.train` in `directory`, resuming from its checkpoint if any.

    Every rank runs the loop, and only rank 0 writes.

    Args:
        recipe: The model, data and training settings.
        dataset: Its test split is used only for the match threshold.
        directory: The run directory.
        runtime: The device and precision.
        validator: Returns the metrics of a weights file. Without it there is no validation.
    """

    def __init__(
        self,
        recipe: Recipe,
        dataset: PersonSearchDataset,
        directory: Path,
        runtime: Runtime,
        validator: Validator | None = None,
    ) -> None:
        self._clock = time.monotonic()
        self.recipe = recipe
        self.dataset = dataset
        self.directory = RunDirectory(directory)
        self.validator = validator
        self.scenes = relabel_identities(dataset.train)  # identities index the criterion's rows
        datasets_by_identity = {
            identity: scene.dataset_index
            for scene in self.scenes
            for identity in scene.identities[scene.identities != UNLABELLED].tolist()
        }
        self.identity_count = len(datasets_by_identity)
        self._check_dataset()
        identity_datasets = [index for _, index in sorted(datasets_by_identity.items())]
        self.trainer = Trainer(self._convert_epochs_to_steps(), identity_datasets, runtime)
        self._metric_logger: hooks.MetricLogger | None = None

    def run(self, max_seconds: float | None = None) -> None:
        """Train to the end of the schedule, which is fitted into `max_seconds` if given."""
        directory = self.directory
        with (
            hooks.defer_stop_signals() as signals,
            hooks.wrap_resource_errors(directory.checkpoint_path),
            ExitStack() as stack,
        ):
            distributed.run_on_main_process(
                lambda: stack.enter_context(directory.acquire(self.recipe, self.dataset.train))
            )
            distributed.run_and_sync_errors(self._resume_or_initialize)
            state = self.trainer.state
            if state.finished:
                if max_seconds not in (None, state.max_seconds):
                    raise InputError(
                        f"{directory.path} contains a run that finished with a different "
                        "`max_minutes`. Choose a new `out`."
                    )
                distributed.run_on_main_process(self._ensure_final_weights)
                logger.info("The run in %s is finished.", directory.path)
                return
            self._log_start()
            state.max_seconds = max_seconds or state.max_seconds
            self._metric_logger = distributed.run_on_main_process(
                lambda: stack.enter_context(hooks.MetricLogger(directory.path, self.trainer))
            )
            state.seconds += self._measure_elapsed_seconds()
            should_stop = False
            while not (state.finished or should_stop):
                should_stop = self._train_stage(signals)
            if not state.finished and not signals:
                raise ProcessError("Another rank received a signal. Rerun the command to resume.")

    def _check_dataset(self) -> None:
        recipe, scenes, root = self.recipe, self.dataset.train, self.dataset.root
        if not any(len(scene.boxes) for scene in scenes):
            raise InputError(f"{root} has no training frames with people. Choose other `data`.")
        are_crops = [scene.is_crop for scene in scenes]
        if recipe.model.kind == "joint" and (all if recipe.embeds_crops else any)(are_crops):
            raise InputError(
                "`data` contains crops, but this recipe trains on whole frames. Use a crop recipe, "
                "such as bnneck or pcb, or add frames and set model.embed_crops."
            )
        require_frames(scenes)
        distils_unlabelled = recipe.train.teacher and recipe.train.distillation.unlabelled
        if self.identity_count or (distils_unlabelled and find_unlabelled_instances(scenes)):
            return
        if recipe.embeds_crops or recipe.train.crop_stage:
            raise InputError(f"{root} has no identity labels, which this recipe needs.")
        logger.warning("The training frames have no identity labels, so only detection is trained.")

    def _convert_epochs_to_steps(self) -> Recipe:
        """Return the recipe with the `train.steps` that `train.epochs` amounts to, if it is set."""
        recipe, config = self.recipe, self.recipe.train
        if config.epochs is None:
            return recipe
        if recipe.model.kind == "joint":
            epoch_size = sum(not scene.is_crop for scene in self.scenes)
        else:
            epoch_size = len(
                find_labelled_instances(self.scenes) or find_unlabelled_instances(self.scenes)
            )
        steps = math.ceil(config.epochs * epoch_size / (config.full_batch or config.batch))
        return recipe.model_copy(update={"train": config.model_copy(update={"steps": steps})})

    def _resume_or_initialize(self) -> None:
        directory, network = self.directory, self.trainer.network
        if not directory.metadata_path.exists():
            raise InputError(
                f"{directory.path} is not visible to every rank. Put `out` on a shared file system."
            )
        if checkpoint := directory.load_checkpoint():
            self.trainer.load_state_dict(migrate_checkpoint(checkpoint, network))
        else:
            initialize_weights(
                network, self.recipe.train.start_from, self.recipe.train.embedder_from
            )

    def _log_start(self) -> None:
        config, schedule = self.recipe.train, self.trainer.schedule
        if step := self.trainer.state.step:
            logger.info("Resuming %s after step %d.", self.directory.path, step)
        if config.full_batch not in (None, config.batch) or distributed.get_world_size() > 1:
            logger.info(
                "The recipe's batch size is %d. With train.batch=%d the run takes %d steps, at "
                "global batch size %d and learning rate %g.",
                config.full_batch or config.batch,
                config.batch,
                schedule.step_count,
                schedule.global_batch_size,
                schedule.lr,
            )

    def _train_stage(self, signals: list[int]) -> bool:
        """Run the current stage's remaining steps. Return whether any rank received a signal."""
        trainer, state, config = self.trainer, self.trainer.state, self.recipe.train
        stage_index, last_checkpoint_seconds = state.stage, state.seconds
        is_main_process = distributed.get_rank() == 0
        trainer.configure_stage()
        if len(trainer.stages) > 1:
            logger.info(
                "Stage %d of %d: %s.", stage_index + 1, len(trainer.stages), trainer.stage.name
            )
        for micro_batches in trainer.build_loader(self.scenes):
            if is_main_process and not state.step:
                hooks.save_batch_image(self.directory.path / "batch.png", trainer, micro_batches[0])
            snapshot_index = state.count_intervals(config.snapshots)
            validation_index = state.count_intervals(config.validation_count)
            self._run_step(micro_batches)
            index = state.count_intervals(config.snapshots)
            if is_main_process and index > snapshot_index and not state.finished:
                self._save_weights(self.directory.get_snapshot_path(index))
            if stage_ended := state.finished or state.stage != stage_index:
                distributed.run_on_main_process(self._finish_stage)
                state.seconds += self._measure_elapsed_seconds()
            if self.validator and state.count_intervals(config.validation_count) > validation_index:
                self._validate(self.validator)
                state.seconds += self._measure_elapsed_seconds()
            if self._metric_logger:
                self._metric_logger.log_step()
            should_stop = distributed.all_reduce_any(bool(signals))
            is_due = state.seconds - last_checkpoint_seconds > CHECKPOINT_INTERVAL_SECONDS
            if stage_ended or should_stop or is_due or state.step == 1:
                distributed.run_on_main_process(self._save_checkpoint)
                last_checkpoint_seconds = state.seconds
            if stage_ended or should_stop:
                break
        return should_stop

    def _run_step(self, micro_batches: list[Batch]) -> None:
        trainer, state = self.trainer, self.trainer.state
        try:
            metrics = trainer.run_step(micro_batches)
        except FloatingPointError as error:
            raise self._create_divergence_error(error) from error
        reserved_fraction = calibration.THRESHOLD_TIME_FRACTION
        if self.recipe.model.whitening:
            reserved_fraction += calibration.WHITENING_TIME_FRACTION
        seconds = self._measure_elapsed_seconds()
        state.advance_step(trainer.schedule.step_count, seconds, reserved_fraction)
        state.advance_stage(trainer.stages)
        trainer.history.append({"step": state.step, "seconds": state.seconds, **metrics})

    def _measure_elapsed_seconds(self) -> float:
        """Return the time since the last call, on rank 0's clock so that ranks share a schedule."""
        start, self._clock = self._clock, time.monotonic()
        return distributed.broadcast_float(self._clock - start)

    def _finish_stage(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        hooks.save_part_maps(self.directory.path, trainer, self.scenes)
        if not state.finished:
            return
        trainer.weight_average.finalize()
        predictor = build_predictor(trainer.network, trainer.runtime)
        time_limit = state.max_seconds or math.inf
        if self.recipe.model.whitening:
            timeout = calibration.WHITENING_TIME_FRACTION * time_limit
            calibration.fit_whitening(predictor, self.scenes, timeout)
        calibration.fit_match_threshold(
            predictor,
            self.dataset.test,
            training_identities=set(group_boxes_by_identity(self.dataset.train)),
            # At most as many images as were trained on, which bounds the cost in a short run.
            max_image_count=state.step * trainer.schedule.global_batch_size,
            timeout=calibration.THRESHOLD_TIME_FRACTION * time_limit,
        )

    def _validate(self, validator: Validator) -> None:
        """Score a saved copy of the weights, so that validation cannot affect training."""
        history = self.trainer.validation_history
        path = self.directory.path / ".validation.safetensors"
        distributed.run_on_main_process(lambda: self._save_weights(path))
        metrics = validator(path)
        is_best = all(metrics["map"] >= row["map"] for row in history)
        history.append({"step": self.trainer.state.step, **metrics})
        distributed.run_on_main_process(
            lambda: path.replace(self.directory.best_weights_path) if is_best else path.unlink()
        )

    def _save_checkpoint(self) -> None:
        tensors = self.trainer.network.state_dict().values()
        if not all(torch.isfinite(tensor).all() for tensor in tensors):
            raise self._create_divergence_error("a weight is not finite")
        self.directory.save_checkpoint(self.trainer.state_dict())
        self._save_weights(self.directory.weights_path)
        if self._metric_logger:
            self._metric_logger.save_curves()

    def _ensure_final_weights(self) -> None:
        """A finished run may have been killed between its last checkpoint and its weights."""
        path = self.directory.weights_path
        if not path.exists() or not read_provenance(path)["finished"]:
            self._save_weights(path)

    def _save_weights(self, path: Path) -> None:
        dataset, state = self.dataset, self.trainer.state
        settings = self.recipe.model_dump(mode="json", include={"data", "train"})
        for key in MODEL_PATH_KEYS:  # weights are shared, and a path can contain a user's name
            if source := settings["train"][key]:
                settings["train"][key] = Path(source).name
        provenance: dict[str, Any] = {
            "person_search": __version__,
            "data": {
                "format": dataset.format,
                "frames": len(dataset.train),
                "people": self.identity_count,
            },
            "recipe": settings,
            "steps": state.step,
            "seconds": round(state.seconds),
            "finished": state.finished,
        }
        with self.trainer.weight_average.swap_weights():
            save_weights(path, self.trainer.network, provenance)

    def _create_divergence_error(self, cause: object) -> TrainingError:
        message = f"Training diverged after step {self.trainer.state.step}: {cause}. "
        if self.directory.checkpoint_path.exists():
            message += f"The last finite checkpoint remains in {self.directory.path}. "
        return TrainingError(
            f"{message}Lower train.lr (now {self.recipe.train.lr:g}) or set train.clip_norm, with "
            "a new `out`."
        )
