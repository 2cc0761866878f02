"""The results of `Model.detect` and `Model.search`."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

from person_search.errors import InputError, check_types
from person_search.media.frame_source import read_frame
from person_search.media.image import IMAGE_SUFFIXES, ImageSource, decode_image, write_report_image
from person_search.media.problems import SourceProblem
from person_search.retrieval.extraction import FrameDetections
from person_search.structures import Box, ImageArray, Match, People
from person_search.utils.file_io import Signature, write_output
from person_search.utils.logging import format_count
from person_search.visualization.reports import (
    MATCH_COLUMNS,
    Card,
    draw_matches,
    render_matches_csv,
    render_matches_html,
)

_CSV_HEADER = "\ufeff" + ",".join(MATCH_COLUMNS)
_HTML_SIGNATURE = "<title>Person search</title>\n<style>\n  :root { color-scheme: light dark; }"
# Text by which an earlier report of each format is recognised, and so may be replaced.
REPORT_SIGNATURES: dict[str, Signature] = {
    "html": _HTML_SIGNATURE,
    "htm": _HTML_SIGNATURE,
    "json": ('{\n  "matches": [\n    {\n      "source": ', '{\n  "matches": [],\n  "skipped": ['),
    "csv": (f"{_CSV_HEADER}\r\n", f"{_CSV_HEADER},stale\r\n"),
}


@dataclass(frozen=True)
class Detections:
    """The people in one frame.

    Attributes:
        source: The file's path, or "<image N>" for an image in memory.
        time: The frame's time in seconds, or None for a single image.
        people: The detections, by descending score.
        track_ids: In a video, the id of each detection's tracklet, unique within the source.
    """

    source: str
    time: float | None
    people: People
    track_ids: list[int] | None = None

    @classmethod
    def from_frame(cls, frame: FrameDetections) -> Self:
        track_ids = None if frame.time is None else [track.track_id for track in frame.tracks]
        return cls(frame.source, frame.time, frame.people, track_ids)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        columns = self.people.boxes, self.people.scores, self.people.embeddings
        people = [
            {"box": box.tolist(), "score": float(score), "embedding": embedding.tolist()}
            for box, score, embedding in zip(*columns, strict=True)
        ]
        for person, track_id in zip(people, self.track_ids or (), strict=False):
            person["track_id"] = track_id
        return {"source": self.source, "time": self.time, "people": people}


class MatchMedia(NamedTuple):
    """Where a match's images come from.

    Attributes:
        footage: The image or video, or None if its frame is no longer available.
        thumbnail: The JPEG that an index stores.
        track_id: Distinguishes the matches of one source in an index.
    """

    footage: ImageSource | None
    thumbnail: bytes = b""
    track_id: int = 0


@dataclass(frozen=True, eq=False)
class Matches(Sequence[Match]):
    """The matches of a search, best first.

    Attributes:
        matches: The matches.
        media: The images of each match.
        query: The query's frame (H, W, 3).
        query_box: The person's box in `query`.
        problems: One for each gallery file that was not searched in full.
        input_paths: The files that the search was given, which `save` never replaces.
    """

    matches: list[Match]
    media: list[MatchMedia] = field(repr=False)
    query: ImageArray = field(repr=False)
    query_box: Box
    problems: list[SourceProblem]
    input_paths: Sequence[Path] = field(default=(), repr=False)

    def __len__(self) -> int:
        return len(self.matches)

    @overload
    def __getitem__(self, index: int) -> Match: ...
    @overload
    def __getitem__(self, index: slice) -> list[Match]: ...
    def __getitem__(self, index: int | slice) -> Match | list[Match]:
        return self.matches[index]

    @property
    def skipped(self) -> list[str]:
        """The names of the gallery's files that were not searched in full."""
        return [problem.source for problem in self.problems]

    @property
    def verdict(self) -> str:
        """A summary of the matches, and of the footage that they do not cover."""
        kinds = Counter(problem.kind for problem in self.problems if problem.kind != "not_media")
        likely_count = sum(bool(match.likely) for match in self)
        if not self:
            text = f"Nobody was found in {'the footage that was read' if kinds else 'the gallery'}."
        elif self[0].likely is None:
            text = "Someone ranks first even when the person is absent, so check each match."
        elif likely_count:
            text = f"Likely matches: {likely_count} of {len(self)}."
            text += " Each is a lead to check, not proof."
        elif kinds:
            text = "No match is likely in the footage that was read."
        else:
            text = "No match is likely. That does not rule the person out: check the best ones."
        if kinds:
            causes = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
            files = format_count(kinds.total(), "file")
            text += f" The search is incomplete: {files} not searched in full ({causes})."
        if staleness := Counter(match.stale for match in self if match.stale):
            causes = ", ".join(f"{count} {state}" for state, count in staleness.items())
            text += f" Some matches are in files that no longer agree with the index ({causes})."
        return text

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        rows = [asdict(match) for match in self]
        for row in rows:
            if row["time"] is None:
                del row["start"], row["end"]
            if row["stale"] is None:
                del row["stale"]
        problems = [problem.to_dict() for problem in self.problems]
        return {
            "matches": rows,
            "skipped": self.skipped,
            "problems": problems,
            "verdict": self.verdict,
        }

    @check_types
    def save(self, path: str | Path, note: str = "") -> None:
        """Write a report, in the format that the suffix of `path` names.

        Args:
            path: An .html, .json, .csv, .png or .jpg file. If it exists, it must be an earlier
                report.
            note: Text for the top of an HTML page.
        """
        path = Path(path)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            write_report_image(path, draw_matches(*self._create_cards()), self.input_paths)
            return
        kind = path.suffix.lower().lstrip(".")
        write_output(path, self.report(kind, note), REPORT_SIGNATURES[kind], self.input_paths)

    @check_types
    def report(self, kind: str, note: str = "") -> bytes:
        """Return a report of `kind` "html", "json" or "csv". `note` heads an HTML page."""
        if kind in ("html", "htm"):
            messages = [problem.message for problem in self.problems]
            return render_matches_html(*self._create_cards(), messages, self.verdict, note)
        if kind == "json":
            return json.dumps(self.to_dict(), indent=2).encode()
        if kind == "csv":
            return render_matches_csv(self.matches)
        raise InputError(f"Unknown report format '{kind}'. Use .html, .json, .csv or .png.")

    def _create_cards(self) -> tuple[Card, list[Card]]:
        cards = []
        for rank, (match, media) in enumerate(zip(self, self.media, strict=True), start=1):
            if media.footage is None:
                thumbnail = decode_image(media.thumbnail, f"stored for {match.source}")
                cards.append(Card.from_thumbnail(thumbnail, match))
            else:
                cards.append(Card.from_frame(read_frame(media.footage, match.time), rank, match))
        return Card.from_query(self.query, self.query_box), cards
