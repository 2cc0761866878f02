"""The learning rate schedule, batch-size scaling and training stages.

The schedule is a function of progress from 0 to 1, which steps or a time limit drive.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from person_search.config.schema import Recipe, TrainConfig

STEP_DECAY_FACTOR = 0.1
WARMUP_START_FACTOR = 0.01
MIN_BN_BATCH_SIZE = 16  # enough for batch statistics, without which a triplet loss can collapse
PROGRESS_EPSILON = 1e-9  # keeps rounding from moving a decay or a stage boundary by one step


@dataclass(frozen=True)
class ScaledSchedule:
    """A recipe's schedule at the batch size in use, with the same total number of samples."""

    step_count: int
    global_batch_size: int  # summed over ranks and accumulated micro-batches
    lr: float
    has_small_micro_batch: bool  # too small for batch normalisation

    @classmethod
    def from_config(cls, config: TrainConfig, world_size: int = 1) -> Self:
        reference_size = config.full_batch or config.batch
        local_size = config.batch
        if config.accumulate:
            local_size = max(local_size, math.ceil(reference_size / world_size))
        global_size = local_size * world_size
        # Linear scaling for SGD, and square-root scaling for Adam.
        exponent = 1 if config.optimizer == "sgd" else 0.5
        return cls(
            step_count=math.ceil(config.steps * reference_size / global_size),
            global_batch_size=global_size,
            lr=config.lr * (global_size / reference_size) ** exponent,
            has_small_micro_batch=config.batch < min(reference_size, MIN_BN_BATCH_SIZE),
        )


class Stage(NamedTuple):
    """A part of a run, which has its own warm-up and decay."""

    name: str
    fraction: float  # of the run
    uses_frames: bool
    crops_per_element: int
    lr_scale: float = 1
    embedder_phase: int = 0


def build_stages(recipe: Recipe) -> list[Stage]:
    """Return the optional crop stage, then one stage for each of the embedder's phases."""
    stages, main = [], Stage("crops", 1, uses_frames=False, crops_per_element=1)
    if recipe.model.kind == "joint":
        crop_fraction, crop_count = recipe.train.crop_stage, recipe.data.crops_per_picture
        if crop_fraction:
            stages.append(main._replace(fraction=crop_fraction, crops_per_element=crop_count))
        main = Stage(
            "frames", 1 - crop_fraction, True, crop_count if recipe.model.embed_crops else 0
        )
    return stages + [
        main._replace(
            name=phase.name or main.name,
            fraction=main.fraction * phase.fraction,
            lr_scale=phase.lr_scale,
            embedder_phase=index,
        )
        for index, phase in enumerate(recipe.model.embedder.phases)
    ]


@dataclass
class TrainingState:
    """A run's position in its schedule. `seconds` accumulates across resumes."""

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    max_seconds: float | None = None
    stage: int = 0

    @property
    def finished(self) -> bool:
        return self.progress >= 1

    def advance_step(self, step_count: int, seconds: float, reserved_fraction: float = 0) -> None:
        """Count one of at most `step_count` steps, which took `seconds`.

        The remaining progress is spread over the remaining steps or time, whichever ends first,
        so the schedule completes even if throughput or the time limit changes.
        `reserved_fraction` of the time limit is left for calibration.
        """
        increment = 1 / max(1, step_count - self.step)
        if self.max_seconds is not None:
            remaining = (1 - reserved_fraction) * self.max_seconds - self.seconds
            # Finish now if another step of this duration would exceed the limit.
            increment = 1 if remaining < 2 * seconds else max(increment, seconds / remaining)
        self.progress = 1.0 if increment >= 1 else self.progress + (1 - self.progress) * increment
        self.step += 1
        self.seconds += seconds

    def advance_stage(self, stages: Sequence[Stage]) -> None:
        """Enter the next stage if the current one has ended. Every stage gets at least one step."""
        boundaries = _get_boundaries(stages)
        progress = self.progress + PROGRESS_EPSILON
        if self.stage + 1 < len(stages) and progress >= boundaries[self.stage + 1]:
            self.stage += 1
            if progress >= boundaries[self.stage + 1]:
                self.progress = boundaries[self.stage]

    def get_stage_progress(self, stages: Sequence[Stage]) -> float:
        """Return the progress of the current stage, from 0 to 1."""
        start, end = _get_boundaries(stages)[self.stage : self.stage + 2]
        return max(0, self.progress - start) / (end - start)

    def count_intervals(self, interval_count: int) -> int:
        """Return how many of `interval_count` equal parts of the run are complete."""
        return int((self.progress + PROGRESS_EPSILON) * interval_count)

    def estimate_remaining_seconds(self, step_count: int) -> float:
        by_steps = (step_count - self.step) * self.seconds / max(1, self.step)
        by_time = math.inf if self.max_seconds is None else self.max_seconds - self.seconds
        return 0 if self.finished else max(0, min(by_steps, by_time))


def get_lr_multiplier(config: TrainConfig, progress: float) -> float:
    """Return the product of the warm-up and decay factors at `progress`."""
    warmup = max(WARMUP_START_FACTOR, progress / config.warmup) if progress < config.warmup else 1.0
    if config.decay == "cosine":
        return warmup * (1 + math.cos(math.pi * progress)) / 2
    decay_count = sum(progress >= milestone - PROGRESS_EPSILON for milestone in config.decay_at)
    return warmup * STEP_DECAY_FACTOR**decay_count


def _get_boundaries(stages: Sequence[Stage]) -> list[float]:
    return [0.0, *accumulate(stage.fraction for stage in stages[:-1]), 1.0]
