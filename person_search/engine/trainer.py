"""The trainer: a network, its optimiser, and one optimisation step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from person_search.config.schema import CropAugmentationConfig, PhotometricConfig, Recipe
from person_search.data.batch_transforms import augment_crops, augment_photometric, mix_appearances
from person_search.data.build import Batch, BatchElementDataset, build_train_loader
from person_search.data.train_datasets import CropDataset, FrameDataset, JitteredCropDataset
from person_search.engine.distillation import Distiller
from person_search.engine.ema import WeightAverage
from person_search.engine.gradient_checkpointing import enable_gradient_checkpointing
from person_search.engine.lr_scheduler import (
    ScaledSchedule,
    Stage,
    TrainingState,
    build_stages,
    get_lr_multiplier,
)
from person_search.engine.optimizer import (
    build_optimizer,
    get_optimizer_state,
    load_optimizer_state,
)
from person_search.errors import InputError
from person_search.inference.device import Runtime
from person_search.layers.batch_norm import enable_small_batch_norm
from person_search.layers.cpu_kernels import optimize_for_cpu
from person_search.models.factory import build_network
from person_search.models.weights import load_weights
from person_search.structures import IGNORE_LABEL, Scene
from person_search.utils import distributed


class Trainer:
    """Holds everything that a training step changes. The network starts with random weights.

    Args:
        recipe: The model, data and training settings.
        identity_datasets: For each identity, the index of its data set.
        runtime: The device and precision.
    """

    def __init__(self, recipe: Recipe, identity_datasets: Sequence[int], runtime: Runtime) -> None:
        self.recipe = recipe
        self.config = recipe.train
        self.runtime = runtime
        self.schedule = ScaledSchedule.from_config(self.config, distributed.get_world_size())
        self.local_batch_size = self.schedule.global_batch_size // distributed.get_world_size()
        self.stages = build_stages(recipe)
        self.state = TrainingState()
        self.history: list[dict[str, float]] = []
        self.validation_history: list[dict[str, float]] = []
        self.crop_size = recipe.model.crops
        self.distiller: Distiller | None = None
        self.teacher_fingerprint: str | None = None

        with seed_rng(self.config.seed, runtime.device):
            self.network = build_network(recipe.model)
            datasets = torch.tensor(identity_datasets, dtype=torch.long)
            self.network.init_criterion(
                len(datasets), datasets if recipe.data.per_dataset else None
            )
            if self.config.teacher:
                self._load_teacher(self.config.teacher)
        model = self.distiller or self.network
        self._prepare_module(model)
        if self.config.recompute:
            enable_gradient_checkpointing(self.network.get_blocks())
        parameters = dict(self.network.named_parameters())
        if self.distiller:
            parameters |= self.distiller.loss.named_parameters("distillation")
        self.optimizer = build_optimizer(
            self.config, parameters.items(), self.network.get_pretrained_depths()
        )
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self._parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        self.weight_average = WeightAverage(self.network, self.config.ema_decay)
        self.model = distributed.wrap_data_parallel(model)
        self.configure_stage()

    @property
    def stage(self) -> Stage:
        return self.stages[self.state.stage]

    def configure_stage(self) -> None:
        """Enter training mode, and freeze whatever the current stage does not train."""
        network = self.network.train()
        if self.schedule.has_small_micro_batch:
            pretrained = self.config.start_from or network.config.backbone.pretrained
            enable_small_batch_norm(network, pretrained=bool(pretrained))
        for parameter in self._parameters:
            parameter.requires_grad_(True)
        if (only_trained := network.embedder.set_phase(self.stage.embedder_phase)) is not None:
            for parameter in set(self._parameters) - set(only_trained.parameters()):
                parameter.requires_grad_(False)
            assert network.criterion is not None
            network.criterion.eval()
            self._freeze_batch_norm()

    def build_loader(self, scenes: Sequence[Scene]) -> Iterable[list[Batch]]:
        """Return this rank's batches for the current stage, from the current step."""
        model, data, seed = self.recipe.model, self.recipe.data, self.config.seed
        frames = None
        if model.kind == "joint":
            frames = FrameDataset(
                [scene for scene in scenes if not scene.is_crop], model, data, seed
            )
        crops: CropDataset | JitteredCropDataset
        if frames is None or self.recipe.embeds_crops:
            unlabelled_fraction = self.config.distillation.unlabelled if self.distiller else 0
            crops = CropDataset(scenes, self.crop_size, data, seed, unlabelled_fraction)
        else:
            include_background = self.network.embedder.uses_background_rois
            crops = JitteredCropDataset(frames, include_background=include_background)
        stage = self.stage
        return build_train_loader(
            BatchElementDataset(
                frames if stage.uses_frames else None, crops, stage.crops_per_element
            ),
            start_step=self.state.step,
            local_batch_size=self.local_batch_size,
            micro_batch_size=self.config.batch,
            device=self.runtime.device,
        )

    def run_step(self, micro_batches: Sequence[Batch]) -> dict[str, float]:
        """Take one optimiser step. The caller advances `state`.

        Returns:
            The total loss, each loss averaged over the global batch, and the learning rate.

        Raises:
            FloatingPointError: A loss or the gradient is not finite. No parameter has changed.
        """
        progress = self.state.get_stage_progress(self.stages)
        lr = self.schedule.lr * self.stage.lr_scale * get_lr_multiplier(self.config, progress)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        if self.state.progress >= self.config.freeze_norm_at:
            self._freeze_batch_norm()
        self.optimizer.zero_grad()
        losses = self._update_parameters(self._accumulate_gradients(micro_batches))
        if self.config.ema_decay:
            self.weight_average.update(self.state.step)
        return {**losses, "lr": lr}

    def prepare_inputs(self, batch: Batch, seeds: Sequence[int] | None = None) -> dict[str, Any]:
        """Move `batch` to the device, augment it, and return the network's keyword arguments."""
        device = self.runtime.device
        inputs: dict[str, Any] = {}
        if batch.crops is not None and batch.labels is not None:
            crops = batch.crops.to(device, non_blocking=True)
            inputs |= self._augment_crops(crops, batch.labels.to(device, non_blocking=True))
        if batch.frames:
            images, targets = batch.unpack_frames(device)
            images = self._augment_frames(images)
            inputs |= {"images": images, "targets": targets, "scale": 1.0, "seeds": seeds}
        return inputs

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "threshold": self.network.threshold,
            "weight_average": self.weight_average.averages,
            "distillation": self.distiller.loss.state_dict() if self.distiller else {},
            "teacher_fingerprint": self.teacher_fingerprint,
            "optimizer": get_optimizer_state(self.optimizer),
            "scaler": self.scaler.state_dict(),
            "state": asdict(self.state),
            "global_batch_size": self.schedule.global_batch_size,
            "history": self.history,
            "validation_history": self.validation_history,
        }

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        if (saved_size := checkpoint["global_batch_size"]) != self.schedule.global_batch_size:
            raise InputError(
                f"Cannot resume: the checkpoint has global_batch_size={saved_size}, but world_size="
                f"{distributed.get_world_size()} gives {self.schedule.global_batch_size}. Resume "
                "with the original world size."
            )
        if checkpoint["teacher_fingerprint"] != self.teacher_fingerprint:
            raise InputError(
                f"Cannot resume: the weights of train.teacher={self.config.teacher} have changed "
                "since the checkpoint. Restore them, or choose a new `out`."
            )
        self.network.load_state_dict(checkpoint["network"])
        self.network.threshold = checkpoint["threshold"]
        self.weight_average.load_averages(checkpoint["weight_average"])
        if self.distiller:
            self.distiller.loss.load_state_dict(checkpoint["distillation"])
        load_optimizer_state(self.optimizer, checkpoint["optimizer"])
        if checkpoint["scaler"]:  # empty unless the run was in float16
            self.scaler.load_state_dict(checkpoint["scaler"])
        self.state = TrainingState(**checkpoint["state"])
        self.history = checkpoint["history"]
        self.validation_history = checkpoint["validation_history"]

    def _load_teacher(self, source: str) -> None:
        if not self.recipe.embeds_crops:
            raise InputError(
                "train.teacher distils crop embeddings, so a joint model needs model.embed_crops."
            )
        weights = load_weights(source)
        self._prepare_module(weights.network)
        self.teacher_fingerprint = weights.compute_fingerprint()
        self.distiller = Distiller(self.network, weights.network, self.config.distillation)
        # Both networks see the same augmented crops, so load them at the larger input size.
        self.crop_size = max(self.crop_size, weights.network.config.crops, key=math.prod)

    def _prepare_module(self, module: nn.Module) -> None:
        self.runtime.move_to_device(module)
        if self.runtime.device.type == "cpu":
            optimize_for_cpu(module)

    def _get_batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.network.modules() if isinstance(module, _BatchNorm)]

    def _freeze_batch_norm(self) -> None:
        for norm in self._get_batch_norms():
            norm.eval()

    def _accumulate_gradients(self, micro_batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Run forward and backward on each micro-batch, and return this rank's mean losses."""
        # Seeds depend on a sample's position in the run, not on resumes or the world size.
        seed_sequence = np.random.SeedSequence([self.config.seed, self.state.step])
        seeds = seed_sequence.generate_state(self.schedule.global_batch_size).tolist()
        start = distributed.get_rank() * self.local_batch_size
        element_count = sum(batch.size for batch in micro_batches)
        mean_losses: dict[str, Any] = defaultdict(float)
        for index, batch in enumerate(micro_batches, 1):
            weight = batch.size / element_count
            is_last = index == len(micro_batches)
            with seed_rng(seeds[start], self.runtime.device), self._sync_gradients(is_last):
                inputs = self.prepare_inputs(batch, seeds[start : start + batch.size])
                with self.runtime.autocast():
                    losses = self.model(**inputs)
                self._backward(weight * torch.stack(list(losses.values())).sum())
            for name, loss in losses.items():
                mean_losses[name] += weight * loss.detach().float()
            start += batch.size
        return mean_losses

    def _sync_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self.model, DistributedDataParallel) and not enabled:
            return self.model.no_sync()
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        is_distributed = distributed.get_world_size() > 1  # then backward runs collectives
        with distributed.wrap_distributed_errors() if is_distributed else nullcontext():
            self.scaler.scale(loss).backward()

    def _augment_crops(self, crops: Tensor, labels: Tensor) -> dict[str, Any]:
        config = self.recipe.data.crop_augmentation
        mixing = self.config.distillation.mixing if self.distiller else 0
        if mixing or config != CropAugmentationConfig():
            crops, identity_stride = crops / 255, self.recipe.data.per_identity or 1
            if mixing:
                crops, is_mixed = mix_appearances(crops, mixing, identity_stride)
                labels = labels.masked_fill(is_mixed, IGNORE_LABEL)
            crops = augment_crops(crops, config, identity_stride)
        return {"crops": crops, "labels": labels}

    def _augment_frames(self, images: list[Tensor]) -> list[Tensor]:
        if (config := self.recipe.data.frame_augmentation) == PhotometricConfig():
            return images
        return [
            image
            for _, same_size in groupby(images, Tensor.size)
            for image in augment_photometric(torch.stack(list(same_size)) / 255, config)
        ]

    def _update_parameters(self, losses: dict[str, Tensor]) -> dict[str, float]:
        """Check that the step is finite, apply it, and return the losses averaged over ranks."""
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        gradient_norm = nn.utils.get_total_norm(gradients)
        statistics = [
            buffer for norm in self._get_batch_norms() if norm.training for buffer in norm.buffers()
        ]
        scalars = torch.stack([*losses.values(), gradient_norm])
        # Averaging before the check makes every rank raise together.
        distributed.all_reduce_mean([scalars, *statistics])
        *loss_values, norm_value = scalars.tolist()
        values = dict(zip(losses, loss_values, strict=True))
        invalid = [f"{name}={loss}" for name, loss in values.items() if not math.isfinite(loss)]
        if invalid:
            raise FloatingPointError(f"the loss is not finite ({', '.join(invalid)})")
        # Overflow is routine in float16: the scaler skips the step and lowers its scale.
        if not math.isfinite(norm_value) and not self.scaler.is_enabled():
            raise FloatingPointError("the gradient is not finite")
        if self.config.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self.config.clip_norm, gradient_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return {"loss": sum(loss_values), **values}


@contextmanager
def seed_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators of the CPU and `device`, and restore their state on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
