"""`study` and `ablation`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import count, cycle
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import Any

from person_search.api.loading import (
    HISTOGRAM,
    ModelSource,
    build_model,
    check_min_height,
    is_external_embedder,
)
from person_search.api.model import Model
from person_search.api.training import convert_time_limit, create_training_runtime
from person_search.config.options import DEFAULT_MODEL_NAME, SEEDS, Protocol
from person_search.data.datasets.base import hash_annotations
from person_search.data.datasets.registry import load_dataset
from person_search.errors import InputError, check_types, format_suggestion
from person_search.inference.callables import CALLABLE_PREFIX, get_callable_name
from person_search.studies.ablation import VariantTrainer, run_ablation
from person_search.studies.comparison import compare_detectors, compare_models
from person_search.studies.error_analysis import analyze_errors
from person_search.studies.runner import EvaluationRunner, ModelEntry, hash_values
from person_search.studies.sweeps import (
    evaluate_subsets,
    sweep_gallery_size,
    sweep_score_threshold,
)
from person_search.studies.variants import load_variants
from person_search.utils.file_io import check_writable, has_signature, hash_file
from person_search.utils.logging import logger
from person_search.visualization.reports import STUDY_SUFFIXES, Study

StudyModel = Model | ModelSource

SINGLE_MODEL_STUDIES: dict[str, Callable[[EvaluationRunner, ModelEntry], Study]] = {
    "recall": sweep_score_threshold,
    "gallery-size": sweep_gallery_size,
    "subsets": evaluate_subsets,
    "errors": analyze_errors,
}
STUDY_NAMES = *SINGLE_MODEL_STUDIES, "detectors", "compare"
DEFAULT_DETECTORS = ("hog",)


@check_types
def study(
    name: str,
    data: str | Path,
    out: str | Path,
    model: StudyModel | Sequence[StudyModel] = (),
    protocol: Protocol | None = None,
    *,
    detectors: ModelSource | Sequence[ModelSource] = (),
    normalization: str | Sequence[str] | None = None,
    crop_size: Sequence[int] | None = None,
    **load_options: Any,
) -> list[dict[str, Any]]:
    """Run a study, and write its tables, plots and page.

    Args:
        name: recall, gallery-size, subsets, errors, detectors or compare.
        data: The dataset's path.
        out: The output directory. Studies that share it reuse each other's inference outputs. If
            it holds a different study of this name, the new files are numbered.
        model: One or more loaded models, values for `load`, or results files.
        protocol: The evaluation protocol.
        detectors: Detectors to use instead of the model's. Only "detectors" takes several.
        normalization: As for `load`, for the embedders from other libraries: one preset for all of
            them, or one for each in order.
        crop_size: As for `load`, for all of those embedders.
        **load_options: Other arguments for `load`, such as `device`.

    Returns:
        The rows of the study's table.
    """
    if name not in STUDY_NAMES:
        suggestion = format_suggestion(name, (*STUDY_NAMES, "ablation"))
        raise InputError(f"There is no study '{name}'. {suggestion}")
    models, detectors = _as_list(model) or [DEFAULT_MODEL_NAME], _as_list(detectors)
    runner = EvaluationRunner(load_dataset(data), protocol or Protocol(), Path(out))
    _check_study_arguments(name, runner, models, detectors)
    check_writable(Path(out, "passes", name))
    if name != "detectors" and detectors:
        load_options["detector"] = detectors[0]
    preprocessing = _assign_preprocessing(models, _as_list(normalization or ()), crop_size)
    embedders = [
        item
        if isinstance(item, Model) or _is_results_file(item)
        else build_model(item, **load_options, **options)
        for item, options in zip(models, preprocessing, strict=True)
    ]
    detectors = (detectors or list(DEFAULT_DETECTORS)) if name == "detectors" else []
    load_options["weighting"] = False
    load_options.pop("detector", None)
    detector_models = [build_model(HISTOGRAM, detector=item, **load_options) for item in detectors]
    loaded_models = [item for item in (*embedders, *detector_models) if isinstance(item, Model)]
    check_min_height(load_options.get("min_height"), loaded_models)
    entries = _create_entries(runner, models, embedders)
    detector_entries = _create_entries(runner, detectors, detector_models)
    if name == "detectors":
        result = compare_detectors(runner, entries, detector_entries)
    elif name == "compare":
        result = compare_models(runner, entries)
    else:
        result = SINGLE_MODEL_STUDIES[name](runner, entries[0])
    inputs = [(entry.name, entry.fingerprint) for entry in (*entries, *detector_entries)]
    model_names = ", ".join(f"{entry.name} {entry.fingerprint}" for entry in entries)
    _save_study(result, name, f"{model_names} on", [runner], inputs)
    return result.rows


@check_types
def ablation(
    variants: str | Path,
    data: str | Path,
    out: str | Path,
    protocol: Protocol | None = None,
    *,
    max_minutes: float | None = None,
    seeds: int = SEEDS,
    across: Sequence[str | Path] = (),
    recipe: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> list[dict[str, Any]]:
    """Train and score each variant of an ablation list, and write the tables, plots and page.

    Args:
        variants: The name of a built-in list, or a YAML file.
        data: The dataset to train and test on.
        out: The output directory. Ablations that share it reuse identical runs.
        protocol: The evaluation protocol.
        max_minutes: The time budget of each run.
        seeds: How many times to train each variant.
        across: Further datasets to test on.
        recipe: The base recipe, instead of the list's.
        overrides: Changes to the base recipe, by dotted key.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The training precision.

    Returns:
        One row for each variant and test set.
    """
    if seeds < 1:
        raise InputError(f"Expected at least 1 seed, got `seeds={seeds}`.")
    title, variant_list = load_variants(variants, recipe, overrides or {})
    protocol = protocol or Protocol()
    if variant_list[0].train_recipe.model.kind == "crop":
        protocol = replace(protocol, crops=True)
    paths = [data, across] if isinstance(across, str) else [data, *across]
    runners = [EvaluationRunner(load_dataset(path), protocol, Path(out)) for path in paths]
    for runner in runners:
        runner.check_protocol()
    name = f"ablation-{Path(variants).stem}"
    check_writable(Path(out, "passes", name))
    runtime = create_training_runtime(device, precision)
    trainer = VariantTrainer(
        runners[0].dataset, Path(out), runtime, convert_time_limit(max_minutes)
    )
    test_set_names = _deduplicate_names([_get_display_name(path) for path in paths])
    named_runners = dict(zip(test_set_names, runners, strict=True))
    result = run_ablation(title, variant_list, trainer, named_runners, seeds)
    _save_study(result, name, "Trained on", runners, (variant_list, max_minutes, seeds, runtime))
    return result.rows


def _check_study_arguments(
    name: str, runner: EvaluationRunner, models: Sequence[StudyModel], detectors: Sequence[object]
) -> None:
    if name in SINGLE_MODEL_STUDIES and len(models) > 1:
        raise InputError(
            f"The {name} study takes one `model`, got {len(models)}. The compare study takes more."
        )
    if name != "detectors" and len(detectors) > 1:
        raise InputError(
            f"The {name} study takes one value of `detectors`, got {len(detectors)}. The detectors "
            "study takes more."
        )
    if detectors and name != "detectors" and any(isinstance(model, Model) for model in models):
        raise InputError("`detectors` cannot change a loaded `model`. Pass the detector to `load`.")
    if (detectors or name == "detectors") and any(map(_is_results_file, models)):
        raise InputError("A results file cannot embed a detector's boxes. Pass its `model`.")
    if name == "gallery-size" and (runner.protocol.gallery_size or runner.protocol.subset):
        raise InputError("This study sets the galleries. Omit `gallery_size` and `subset`.")
    if runner.uses_crops and name != "compare":
        raise InputError(f"The {name} study needs whole frames. On crops, use compare or ablation.")
    runner.check_protocol()


def _as_list(value: Any) -> list[Any]:
    """Return one model, detector or name as a list of one, and an iterable of them as a list."""
    is_single = isinstance(value, Model | str | PathLike) or callable(value)
    return [value] if is_single else list(value)


def _is_results_file(model: StudyModel) -> bool:
    return isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".npz"


def _assign_preprocessing(
    models: Sequence[StudyModel], normalizations: list[str], crop_size: Sequence[int] | None
) -> list[dict[str, Any]]:
    """Return the `normalization` and `crop_size` arguments with which to load each model."""
    external_count = sum(map(is_external_embedder, models))
    if (normalizations or crop_size) and not external_count:
        raise InputError(
            "`normalization` and `crop_size` need a `model` from another library, such as an .onnx "
            "file."
        )
    if len(normalizations) not in (0, 1, external_count):
        raise InputError(
            f"Expected one `normalization`, or one for each of the {external_count} embedders from "
            f"other libraries, got {len(normalizations)}."
        )
    presets = cycle(normalizations)
    return [
        {"normalization": next(presets, None), "crop_size": crop_size}
        if is_external_embedder(model)
        else {}
        for model in models
    ]


def _create_entries(
    runner: EvaluationRunner, sources: Sequence[StudyModel], models: Sequence[Any]
) -> list[ModelEntry]:
    """Return an entry named after each of `sources`, for its loaded model or its results file."""
    scenes, entries = runner.dataset.test, []
    names = _deduplicate_names([_get_display_name(source) for source in sources])
    for name, model in zip(names, models, strict=True):
        if not isinstance(model, Model):
            path = Path(model)
            entries.append(ModelEntry(name, path, hash_file(path) if path.is_file() else ""))
            continue
        predictor, fingerprint = model.build_predictor([scene.path for scene in scenes], scenes)
        if CALLABLE_PREFIX in fingerprint:  # it may have hidden state, so no output is reused
            fingerprint += f" {token_hex(4)}"
        entries.append(ModelEntry(name, predictor, fingerprint))
    return entries


def _get_display_name(source: StudyModel) -> str:
    """Return the base name of `source`, or that of the run directory for a run's weights."""
    if isinstance(source, Model):
        name = source.info.fingerprint.removeprefix(CALLABLE_PREFIX).partition("-")[0]
        source = source.info.path or name
    if callable(source):
        return get_callable_name(source)
    path = Path(source).absolute()
    return path.parent.name if path.name == "model.safetensors" else path.name


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append its one-based position to each name that occurs more than once."""
    return [
        f"{name} ({number})" if names.count(name) > 1 else name
        for number, name in enumerate(names, start=1)
    ]


def _save_study(
    result: Study, name: str, subject: str, runners: list[EvaluationRunner], inputs: object
) -> None:
    """Save `result` over an earlier study with the same inputs, or else under an unused name."""
    dataset, protocol = runners[0].dataset, runners[0].protocol
    annotations = [
        hash_annotations(runner.dataset.train + runner.dataset.test) for runner in runners
    ]
    study_id = f"Study {hash_values(inputs, annotations, protocol)}"
    for number in count(1):
        stem = runners[0].output_directory / (name if number == 1 else f"{name}-{number}")
        page_path = Path(f"{stem}.html")
        if page_path.is_file() and has_signature(page_path, study_id):
            break
        suffixes = *STUDY_SUFFIXES, *(f"-{image_name}.jpg" for image_name in result.images)
        if not any(Path(f"{stem}{suffix}").exists(follow_symlinks=False) for suffix in suffixes):
            break
    options = ", ".join(f"{key} {value}" for key, value in asdict(protocol).items() if value)
    result.save(
        stem,
        f"{subject} {_get_display_name(dataset.root)} ({dataset.format}, {len(dataset.test)} test "
        f"images); {options}. {study_id}.",
    )
    logger.info("Wrote %s, with its tables and plots.", page_path)
