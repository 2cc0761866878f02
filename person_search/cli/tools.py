"""The `convert`, `export`, `export-tracks` and `inspect` commands."""

from pathlib import Path

import person_search
from person_search.cli.options import DEFAULT_FILTER, FilterOptions, Json
from person_search.cli.output import print_json
from person_search.utils.logging import escape_unprintable, logger


def convert(checkpoint: Path, /, *, out: Path) -> None:
    """Convert a published SeqNet checkpoint to a weights file.

    Args:
        checkpoint: A .pth file. Only its tensors are read.
        out: The weights file to write, such as seqnet.safetensors.
    """
    logger.info("Use the model with --model %s", person_search.convert(checkpoint, out))


def export(model: Path, /, *, out: Path) -> None:
    """Export a model to ONNX, with an example that searches without torch.

    Args:
        model: A model's name, a weights file or a run directory.
        out: The output directory.
    """
    logger.info("Wrote %s.", person_search.export(model, out))


def export_tracks(
    index: Path, /, *, out: Path, as_json: Json = False, where: FilterOptions = DEFAULT_FILTER
) -> None:
    """Write an index's frames and tracks as a model-labelled COCO dataset, for CVAT or `train`.

    Args:
        index: The index's directory.
        out: A new directory.
    """
    totals = person_search.export_tracks(index, out, where)
    if as_json:
        print_json(totals)
    else:
        print("{people} people in {frames} frames and {tracks} tracks.".format(**totals))


def inspect(path: Path, /, *, as_json: Json = False) -> None:
    """Describe a dataset, a model or an index, and list its problems.

    Args:
        path: A dataset, a CUHK-SYSU protocol file, a model's file, a run directory or an index.
    """
    properties = person_search.inspect(path)
    if as_json:
        print_json(properties)
        return
    problems = properties.pop("problems")
    for name, value in properties.items():
        print(f"{_format_value(name)}: {_format_value(value)}")
    print(
        "\n".join(f"problem: {escape_unprintable(problem)}" for problem in problems)
        or "Found no problems."
    )


def _format_value(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "".join(f"\n  {escape_unprintable(item)}" for item in value)
    if not isinstance(value, dict):
        return str(value).replace("_", " ")
    return ", ".join(f"{_format_value(key)} {_format_value(item)}" for key, item in value.items())
