"""Training a model, and training datasets for a loop of one's own."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from person_search.api.loading import load
from person_search.api.model import Model
from person_search.config.loader import load_recipe
from person_search.config.options import Protocol
from person_search.config.schema import Recipe
from person_search.data.datasets.base import (
    PersonSearchDataset,
    concat_datasets,
    relabel_identities,
)
from person_search.data.datasets.registry import load_dataset, load_v1_dataset
from person_search.data.splits import hold_out
from person_search.data.train_datasets import CropDataset, FrameDataset
from person_search.engine.checkpoint import RunDirectory
from person_search.engine.train_loop import TrainLoop
from person_search.errors import InputError, check_types
from person_search.inference.device import Runtime
from person_search.utils import distributed
from person_search.utils.file_io import atomic_write
from person_search.utils.logging import logger

VALIDATION_HOLDOUT = 0.1  # `data.holdout` of a recipe that validates and sets none


@check_types
def train(
    config: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    max_minutes: float | None = None,
    start_from: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Model:
    """Train a recipe, or resume it if `out` contains the same run.

    Args:
        config: A recipe's name or YAML path.
        data: One or more dataset directories. The first supplies the held-out identities.
        out: The run directory.
        max_minutes: Fit the whole schedule into this time, summed over resumes.
        start_from: A model's name, weights file or run directory to fine-tune.
        overrides: Recipe values by dotted key, as in `{"train.lr": 0.01}`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto" (float32), "fp32", "bf16" or "fp16".

    Returns:
        The trained model.
    """
    max_seconds = convert_time_limit(max_minutes)
    runtime = create_training_runtime(device, precision)
    if start_from is not None:
        overrides = {**(overrides or {}), "train.start_from": str(start_from)}
    recipe = load_recipe(config, overrides)
    if recipe.train.validation_count and not recipe.data.holdout:
        logger.info("Validating on held-out identities, with data.holdout=%g.", VALIDATION_HOLDOUT)
        recipe = load_recipe(config, {**(overrides or {}), "data.holdout": VALIDATION_HOLDOUT})
    dataset, directory = _load_training_data(recipe, data), RunDirectory(Path(out))
    if directory.checkpoint_path.exists() and not directory.was_trained_on(dataset.train):
        # Release 0.1.0 read MOTChallenge boxes differently. Its runs resume on their own data.
        v1_dataset = _load_training_data(recipe, data, load_v1_dataset)
        dataset = v1_dataset if directory.was_trained_on(v1_dataset.train) else dataset
    protocol = Protocol(crops=recipe.model.kind == "crop")

    def validate(weights_path: Path) -> dict[str, float]:
        # "auto" would quantise and cache every intermediate model.
        validation_precision = "fp32" if precision == "auto" else precision
        model = load(weights_path, device=device, precision=validation_precision)
        return asdict(model.evaluate(dataset, protocol))

    with distributed.distributed_context(str(runtime.device)):
        TrainLoop(recipe, dataset, Path(out), runtime, validate).run(max_seconds)
    model = load(out, device=device, precision=precision)
    if recipe.data.holdout:
        metrics = model.evaluate(dataset, protocol)
        with atomic_write(Path(out) / "holdout.json") as file:
            file.write(json.dumps(asdict(metrics), indent=2).encode())
        logger.info(
            "Held-out identities: mAP %.1f, top-1 %.1f.", 100 * metrics.map, 100 * metrics.top1
        )
    return model


@check_types
def create_dataset(
    config: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    overrides: Mapping[str, Any] | None = None,
) -> FrameDataset | CropDataset:
    """Return the training split of `data` with a recipe's per-sample augmentation.

    Args:
        config: A recipe's name or YAML path.
        data: One or more dataset directories.
        overrides: Recipe values by dotted key, as in `{"data.collage": None}`.

    Returns:
        A `torch.utils.data.Dataset` with `identity_count` and `set_epoch`. Its items are a uint8
        frame (3, H, W) and its target, or for a crop recipe a crop and its label.
    """
    recipe = load_recipe(config, overrides)
    scenes = _load_training_data(recipe, data).train
    model, seed = recipe.model, recipe.train.seed
    if model.kind == "crop":
        return CropDataset(relabel_identities(scenes), model.crops, recipe.data, seed)
    if any(scene.is_crop for scene in scenes):
        raise InputError(f"`data` contains crops, but the recipe '{config}' takes whole frames.")
    return FrameDataset(relabel_identities(scenes), model, recipe.data, seed)


def convert_time_limit(max_minutes: float | None) -> float | None:
    """Validate `max_minutes`, and return it in seconds."""
    if max_minutes is not None and not 0 < max_minutes < math.inf:
        raise InputError(f"Expected `max_minutes` > 0, got `max_minutes={max_minutes:g}`.")
    return max_minutes and max_minutes * 60


def create_training_runtime(device: str, precision: str) -> Runtime:
    """Return the runtime for `device` and `precision`, which must not be int8."""
    if precision == "int8":
        raise InputError("`precision=int8` is for inference only. Omit `precision` to train.")
    return Runtime.from_options(device, precision)


def _load_training_data(
    recipe: Recipe,
    data: str | Path | Sequence[str | Path],
    load_one: Callable[[str | Path], PersonSearchDataset] = load_dataset,
) -> PersonSearchDataset:
    datasets = [load_one(root) for root in ([data] if isinstance(data, str | Path) else data)]
    if not datasets:
        raise InputError("Expected at least one directory in `data`, got none.")
    if recipe.data.holdout:
        datasets[0] = hold_out(datasets[0], recipe.data.holdout)
    return concat_datasets(datasets)
