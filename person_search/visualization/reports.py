"""Reports of searches and studies: self-contained HTML, tables and image grids."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from person_search.media.image import encode_jpeg, write_report_image
from person_search.structures import Box, ImageArray, Match
from person_search.utils.file_io import atomic_write, check_output, has_signature
from person_search.utils.logging import format_timestamp
from person_search.visualization.drawing import (
    BLUE,
    GRAY,
    GREEN,
    crop_thumbnail,
    draw_frame,
    make_grid,
    resize_to_height,
)
from person_search.visualization.tables import (
    format_csv,
    format_latex,
    format_markdown,
    format_table,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CARD_HEIGHT = 320
PRINT_DPI = 200
MATCH_COLUMNS = (
    *("rank", "source", "time", "start", "end", "x1", "y1", "x2", "y2"),
    *("similarity", "score", "likely"),
)
STUDY_SUFFIXES = ".html", ".csv", ".md", ".tex", ".png", ".pdf"
# A style rule of templates/study.html, which identifies a study's page.
STUDY_SIGNATURE = "th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #8884"

_ENVIRONMENT = Environment(
    loader=PackageLoader("person_search.visualization"), autoescape=True, undefined=StrictUndefined
)


def encode_data_url(image_format: str, content: bytes) -> str:
    """Return a data URL for an encoded image."""
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"


def _render_template(name: str, **values: object) -> bytes:
    html = _ENVIRONMENT.get_template(name).render(
        values,
        image_url=lambda pixels: encode_data_url("jpeg", encode_jpeg(pixels)),
        format_timestamp=format_timestamp,
    )
    return html.encode(errors="replace")  # file names need not be valid Unicode


class Card(NamedTuple):
    """One entry of a search report.

    Attributes:
        crop: The person.
        frame: The frame with the person's box drawn, or None if the footage is unavailable.
        match: None for the query.
    """

    crop: ImageArray
    frame: ImageArray | None
    match: Match | None

    @classmethod
    def from_query(cls, pixels: ImageArray, box: Box) -> Self:
        frame = draw_frame(pixels, box, "query", BLUE, CARD_HEIGHT)
        return cls(crop_thumbnail(pixels, box, CARD_HEIGHT), frame, None)

    @classmethod
    def from_frame(cls, pixels: ImageArray, rank: int, match: Match) -> Self:
        color = GRAY if match.likely is False else GREEN
        frame = draw_frame(pixels, match.box, f"{rank}: {match.similarity:.2f}", color, CARD_HEIGHT)
        return cls(crop_thumbnail(pixels, match.box, CARD_HEIGHT), frame, match)

    @classmethod
    def from_thumbnail(cls, thumbnail: ImageArray, match: Match) -> Self:
        return cls(resize_to_height(thumbnail, CARD_HEIGHT), None, match)


def draw_matches(query: Card, cards: Sequence[Card]) -> ImageArray:
    """Return the query and its matches as one image grid."""
    tiles = [
        crop if frame is None else np.hstack([crop, frame]) for crop, frame, _ in (query, *cards)
    ]
    return make_grid(tiles, columns=3)


def render_matches_csv(matches: Sequence[Match]) -> bytes:
    """Return `matches` as CSV. A `stale` column is appended if any match is stale."""
    rows = []
    for rank, match in enumerate(matches, start=1):
        location = match.source, match.time, match.start, match.end, *match.box
        values = rank, *location, match.similarity, match.score, match.likely
        rows.append(dict(zip(MATCH_COLUMNS, values, strict=True)))
        if match.stale:
            rows[-1]["stale"] = match.stale
    # Spreadsheets detect UTF-8 by its byte-order mark.
    return format_csv(rows, MATCH_COLUMNS).encode("utf-8-sig", "replace")


def render_matches_html(
    query: Card, cards: Sequence[Card], problems: Sequence[str], verdict: str, note: str
) -> bytes:
    """Return a self-contained HTML page of a search.

    Args:
        query: The query's card.
        cards: The matches' cards, best first.
        problems: A message for each gallery file that was not searched in full.
        verdict: The summary above the matches.
        note: Text for the top of the page.
    """
    return _render_template(
        "matches.html", query=query, cards=cards, problems=problems, verdict=verdict, note=note
    )


def check_study_output(stem: Path) -> None:
    """Raise `InputError` unless the files named `stem` plus a suffix are absent or a study's."""
    page_path = Path(f"{stem}.html")
    if not (page_path.is_file() and has_signature(page_path, STUDY_SIGNATURE)):
        for suffix in STUDY_SUFFIXES:
            check_output(Path(f"{stem}{suffix}"), signature=())


@dataclass(frozen=True)
class Study:
    """The result of a study.

    Attributes:
        title: The page's heading.
        method: A paragraph on what was measured.
        rows: The table.
        figure: A plot of the table.
        images: Further images, by the suffix of their file names.
    """

    title: str
    method: str
    rows: list[dict[str, Any]]
    figure: Figure
    images: dict[str, ImageArray] = field(default_factory=dict)

    def save(self, stem: Path, subject: str) -> None:
        """Write the page, tables, plots and images.

        Args:
            stem: The path of each file, without its suffix.
            subject: A description of the models and the dataset.
        """
        from person_search.visualization.plots import encode_figure  # matplotlib imports slowly

        check_study_output(stem)
        table = format_table(self.rows)
        png = encode_figure(self.figure, "png", PRINT_DPI)
        plot_url = encode_data_url("png", png)
        contents = {
            # First, because the page identifies the other files as this study's.
            ".html": _render_template(
                "study.html", study=self, subject=subject, plot_url=plot_url, table=table
            ),
            ".csv": format_csv(self.rows).encode(errors="replace"),
            ".md": format_markdown(table).encode(errors="replace"),
            ".tex": format_latex(table).encode(errors="replace"),
            ".png": png,
            ".pdf": encode_figure(self.figure, "pdf", PRINT_DPI),
        }
        for suffix, content in contents.items():
            with atomic_write(Path(f"{stem}{suffix}")) as file:
                file.write(content)
        for name, pixels in self.images.items():
            write_report_image(Path(f"{stem}-{name}.jpg"), pixels)
