"""Matplotlib figures, built without pyplot so that they need no display and share no state."""

import io
from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from person_search.utils.file_io import GENERATOR, atomic_write

MAX_CURVE_POINTS = 100
# In inches.
PANEL_WIDTH = 4.6
PANEL_HEIGHT = 3.6
ROW_HEIGHT = 0.24
# Metric key, label, panel index and color.
SEARCH_CURVES = (
    ("map", "mAP", 0, "C0"),
    ("top1", "top-1", 1, "C1"),
    ("top5", "top-5", 1, "C2"),
    ("top10", "top-10", 1, "C4"),
)


def create_panels(
    count: int, columns: int, height: float = PANEL_HEIGHT
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` axes, in `columns` columns of rows `height` inches tall."""
    row_count = ceil(count / columns)
    size = PANEL_WIDTH * columns, height * row_count
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    axes = [figure.add_subplot(row_count, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def create_search_panels(x_label: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with one panel for mAP and one for top-k accuracy."""
    figure, axes = create_panels(2, columns=2)
    for panel, y_label in zip(axes, ("mAP (%)", "top-k (%)"), strict=True):
        panel.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def plot_intervals(
    labels: Sequence[str],
    rows: Sequence[Mapping[str, Any]],
    x_labels: Mapping[str, str],
    *,
    extra_panel: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Plot point estimates in percent, with confidence intervals where the rows have them.

    Args:
        labels: The y-axis label of each row.
        rows: Fractions under each key, and optionally under `<key>_low` and `<key>_high`.
        x_labels: The x-axis label of each key. Each key gets a panel.
        extra_panel: Whether to append an empty panel.

    Returns:
        The figure, and a list that holds the extra panel, if any.
    """
    count = len(x_labels) + extra_panel
    height = max(PANEL_HEIGHT if extra_panel else 0, 1 + ROW_HEIGHT * len(rows))
    figure, axes = create_panels(count, count, height)
    positions = np.arange(len(rows))
    for panel, (key, x_label) in zip(axes, x_labels.items(), strict=False):
        columns = [[row.get(name) for row in rows] for name in (key, f"{key}_low", f"{key}_high")]
        estimates, lower, upper = 100 * np.array(columns, float)
        panel.hlines(positions, lower, upper)
        panel.plot(estimates, positions, "o")
        if key.endswith("gain"):
            panel.axvline(0, color="grey", linewidth=1)
        panel.set_yticks(positions, labels if panel is axes[0] else [""] * len(rows))
        panel.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    return figure, axes[len(x_labels) :]


def plot_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG of each loss and the learning rate, averaged over windows of steps."""
    names = [name for name in history[-1] if name not in ("step", "seconds")]
    # A loss may be absent from an earlier training stage.
    table = np.array([[row.get(name, np.nan) for name in ("step", *names)] for row in history])
    windows = np.array_split(table, min(MAX_CURVE_POINTS, len(table)))
    steps, *curves = np.array([window.mean(0) for window in windows]).T
    figure, axes = create_panels(len(names), columns=4)
    for panel, name, curve in zip(axes, names, curves, strict=True):
        panel.plot(steps, curve)
        panel.set(title=name, xlabel="step", ylim=(0, None))
    with atomic_write(path) as file:
        file.write(encode_figure(figure, "png", dpi=80))


def encode_figure(figure: Figure, file_format: str, dpi: int) -> bytes:
    """Encode `figure` as "png" or "pdf", marked as this package's output."""
    for label in figure.findobj(Text):
        label.set_parse_math(False)  # a model name may contain dollar signs
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers reject the default, Type 3
        figure.savefig(buffer, format=file_format, dpi=dpi, metadata={"Creator": GENERATOR})
    return buffer.getvalue()
