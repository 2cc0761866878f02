"""The `train`, `evaluate`, `calibrate`, `score` and `study` commands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import person_search
from person_search.cli.options import (
    DEFAULT_MODEL,
    DEFAULT_PROTOCOL,
    DEFAULT_RUNTIME,
    Assignments,
    CropSize,
    Data,
    Json,
    MinHeight,
    ModelOptions,
    NormalizationOption,
    ProtocolOptions,
    RuntimeOptions,
    StringList,
    Weighting,
)
from person_search.cli.output import print_json, print_table
from person_search.config.options import SEEDS, Normalization
from person_search.errors import InputError
from person_search.utils.logging import logger


def train(
    config: str,
    /,
    *,
    data: Annotated[list[Path], Parameter(json_list=False)],
    out: Path,
    max_minutes: float | None = None,
    start_from: Annotated[Path | None, Parameter(name="--from")] = None,
    assignments: Assignments = None,
    runtime: RuntimeOptions = DEFAULT_RUNTIME,
) -> None:
    """Train a model, or resume the run in the output directory.

    Args:
        config: A recipe's name (such as fast, oim, nae or seqnet) or a YAML file.
        data: A dataset directory. Its format is detected. May be repeated.
        out: The run directory.
        max_minutes: Fit the whole schedule into this time.
        start_from: Fine-tune this weights file or run directory.
    """
    from person_search.config.loader import parse_overrides  # pydantic would slow every `--help`

    overrides = parse_overrides(assignments or [])
    person_search.train(
        config,
        data,
        out,
        max_minutes=max_minutes,
        start_from=start_from,
        overrides=overrides,
        **asdict(runtime),
    )
    logger.info("Use the model with --model %s", out)


SEARCH_TEMPLATE = "Search     mAP {map:.1%}  top-1 {top1:.1%}  top-5 {top5:.1%}  top-10 {top10:.1%}"
DETECTION_TEMPLATE = (
    "Detection  recall {recall:.1%}  of labelled people {labelled_recall:.1%}  "
    "AP {detection_ap:.1%}  COCO AP {coco_ap:.1%}"
)
CALIBRATION_TEMPLATE = (
    "Match threshold {threshold:.3f} and impostor mean {impostor_mean:.3f}, from {crops} crops of "
    "{identities} identities."
)
QUERIES_TEMPLATE = (
    "Queries    {queries} scored, {skipped_queries} left out with no positive in their gallery"
)


def evaluate(
    *,
    data: Data,
    save_results: Path | None = None,
    rankings: Path | None = None,
    as_json: Json = False,
    model: ModelOptions = DEFAULT_MODEL,
    protocol: ProtocolOptions = DEFAULT_PROTOCOL,
) -> None:
    """Run a model on a dataset's test frames and score it.

    Args:
        save_results: Save the detections and embeddings in this .npz file, for `score`.
        rankings: On crops, write an image of each query's top 10 in this directory.
    """
    metrics = model.load().evaluate(data, protocol, save_results=save_results, rankings=rankings)
    _print_metrics(metrics, as_json)


def calibrate(
    model: Path,
    /,
    *,
    data: Data,
    out: Path,
    normalization: NormalizationOption = None,
    crop_size: CropSize = None,
    as_json: Json = False,
) -> None:
    """Give an ONNX embedder a match threshold, from labelled people.

    Args:
        model: The ONNX embedder.
        out: The ONNX file to write: a copy that stores the threshold and the preprocessing.
    """
    loaded = person_search.load(model, normalization=normalization, crop_size=crop_size)
    report = person_search.calibrate(loaded, data, out)
    if as_json:
        print_json(report)
    else:
        print(CALIBRATION_TEMPLATE.format(**report))
    logger.info("Use the model with --model %s", out)


def score(
    results: Path,
    /,
    *,
    data: Data,
    as_json: Json = False,
    protocol: ProtocolOptions = DEFAULT_PROTOCOL,
) -> None:
    """Score a results file from this or any other program.

    Args:
        results: An .npz file of detections and embeddings.
    """
    _print_metrics(person_search.score(results, data, protocol), as_json)


def _print_metrics(metrics: person_search.SearchMetrics, as_json: bool) -> None:
    values = asdict(metrics)
    if as_json:
        print_json(values)
    else:
        detection = [DETECTION_TEMPLATE] if "recall" in values else []
        lines = SEARCH_TEMPLATE, *detection, QUERIES_TEMPLATE
        print("\n".join(lines).format(**values))


@Parameter(name="*", group="Ablation")
@dataclass(frozen=True, kw_only=True)
class AblationOptions:
    """What to train.

    Attributes:
        variants: A list of recipe variants, by name (such as oim-softmax or bnneck) or YAML path.
        max_minutes: The time budget of each run.
        seeds: How many times to train each variant.
        across: Another dataset to test on. May be repeated.
        recipe: The base recipe, instead of the list's.
    """

    variants: Annotated[str | None, Parameter(name="--list")] = None
    max_minutes: float | None = None
    seeds: int = SEEDS
    across: StringList = None
    recipe: str | None = None
    assignments: Assignments = None


DEFAULT_ABLATION = AblationOptions()


def study(
    name: str,
    /,
    *,
    data: Data,
    out: Path,
    model: StringList = None,
    detector: StringList = None,
    weighting: Weighting = None,
    min_height: MinHeight = None,
    normalization: Annotated[list[Normalization] | None, Parameter(json_list=False)] = None,
    crop_size: CropSize = None,
    as_json: Json = False,
    runtime: RuntimeOptions = DEFAULT_RUNTIME,
    protocol: ProtocolOptions = DEFAULT_PROTOCOL,
    ablation: AblationOptions = DEFAULT_ABLATION,
) -> None:
    """Run one of the papers' experiments, and write its tables, plots and page.

    Args:
        name: recall, gallery-size, detectors, subsets, errors, compare or ablation.
        out: The output directory. Studies that share it reuse inference outputs and runs.
        model: A model or a results file. The detectors and compare studies take several.
        detector: A detector to use instead of the model's. The detectors study takes several.
        normalization: The input that the ONNX embedders expect: once for all, or once for each.
    """
    if name != "ablation":
        if ablation != DEFAULT_ABLATION:
            raise InputError("The options in the Ablation group apply only to `study ablation`.")
        load_options: dict[str, Any] = asdict(runtime) | {
            "weighting": weighting,
            "min_height": min_height,
            "normalization": normalization,
            "crop_size": crop_size,
        }
        rows = person_search.study(
            name, data, out, model or (), protocol, detectors=detector or (), **load_options
        )
    else:
        from person_search.config.loader import parse_overrides  # imports pydantic
        from person_search.studies.variants import get_built_in_lists

        if model or detector or ablation.variants is None:
            raise InputError(
                "An ablation trains its own models, and takes no `model` or `detector`. Set "
                f"`variants` to a YAML file or one of: {', '.join(get_built_in_lists())}."
            )
        if min_height or normalization or crop_size:
            raise InputError("An ablation takes no `min_height`, `normalization` or `crop_size`.")
        options = asdict(ablation) | asdict(runtime)
        options["across"] = ablation.across or ()
        options["overrides"] = parse_overrides(options.pop("assignments") or [])
        rows = person_search.ablation(data=data, out=out, protocol=protocol, **options)
    (print_json if as_json else print_table)(rows)
