"""Tables as CSV, Markdown and LaTeX, with user-supplied text escaped."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from person_search.utils.file_io import atomic_write

Rows = Sequence[Mapping[str, object]]

FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r", "\n"
NON_PERCENTAGE_KEYS = {"min_score", "iou", "mean_frames", "frames_per_second"}
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&!~$]")
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row it would be parsed as the line break's optional argument
    "*": "{*}",
}


def format_csv(rows: Rows, columns: Sequence[str] = ()) -> str:
    """Format `rows` as CSV. The header is `columns`, then any other key of any row."""
    text = io.StringIO()
    header = dict.fromkeys([*columns, *(key for row in rows for key in row)])
    writer = csv.DictWriter(text, list(header))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _escape_csv_formula(value) for key, value in row.items()})
    return text.getvalue()


def write_csv(path: Path, rows: Rows) -> None:
    """Write `rows` to `path` as CSV, atomically."""
    with atomic_write(path) as file:
        file.write(format_csv(rows).encode(errors="replace"))


def format_table(rows: Rows) -> list[list[str]]:
    """Return a header and a list of cells per row. Fractions become percentages with intervals."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    columns = [key for key in keys if not key.endswith(("_low", "_high"))]
    header = [key.replace("_", " ").replace("map", "mAP").replace(" ap", " AP") for key in columns]
    return [header, *([_format_cell(row, key) for key in columns] for row in rows)]


def format_markdown(table: list[list[str]]) -> str:
    """Format the result of `format_table` as a Markdown table."""
    header, *rows = (
        [MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", cell) for cell in row] for row in table
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_latex(table: list[list[str]]) -> str:
    """Format the result of `format_table` as a booktabs tabular."""
    escapes = str.maketrans(LATEX_ESCAPES)
    header, *rows = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join(
        [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    )


def _format_cell(row: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := row.get(key), float):
        return "" if value is None else " ".join(str(value).split())
    if key in NON_PERCENTAGE_KEYS:
        return f"{value:.4g}"
    spec = "+z.1f" if key.endswith("gain") else "z.1f"
    bounds = [
        format(100 * row[name], spec) for name in (f"{key}_low", f"{key}_high") if name in row
    ]
    return format(100 * value, spec) + (f" ({' to '.join(bounds)})" if bounds else "")


def _escape_csv_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
