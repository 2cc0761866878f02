"""Printing results as JSON and as tables."""

import json
from collections.abc import Iterable, Mapping, Sequence

from person_search.utils.logging import escape_unprintable


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(value))


def print_json_list(items: Iterable[object]) -> None:
    """Print a JSON array incrementally, so that a long video's results are never all in memory."""
    separator = "["
    for item in items:
        print(separator, json.dumps(item), sep="", end="")
        separator = ", "
    print("[]" if separator == "[" else "]")


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print aligned columns without wrapping. A column that is None in every row is omitted."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    keys = [key for key in keys if any(row.get(key) is not None for row in rows)]
    lines = [keys, *([_format_cell(row.get(key)) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return escape_unprintable("" if value is None else str(value))
