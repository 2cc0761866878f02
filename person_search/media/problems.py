"""Records of the gallery files that were not read in full."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from person_search.media.demuxer import Gap
from person_search.media.video import format_gap, merge_gaps
from person_search.utils.logging import escape_unprintable, format_count, logger

MAX_LOGGED_UNREAD_FILES = 20
MAX_LISTED_GAPS = 10
MAX_LISTED_NAMES = 3

type ProblemKind = Literal[
    "not_media", "unreadable", "damaged", "partial", "unfinished", "unread", "changed", "outdated"
]


class SourceProblem(NamedTuple):
    """Why a file, or a part of it, was not searched.

    Attributes:
        source: The file's name in the gallery.
        kind: The category of the cause. Only "not_media" implies that no footage was missed.
        reason: A sentence that names the file and the cause, unless `gaps` says it all.
        gaps: The parts of a video whose frames are missing or unreliable.
    """

    source: str
    kind: ProblemKind
    reason: str = ""
    gaps: Sequence[Gap] = ()

    @property
    def message(self) -> str:
        """The `reason` and the `gaps`, as text."""
        if not self.gaps:
            return self.reason
        ranges = ", ".join(format_gap(gap) for gap in self.gaps[:MAX_LISTED_GAPS])
        if len(self.gaps) > MAX_LISTED_GAPS:
            ranges += f" and {format_count(len(self.gaps) - MAX_LISTED_GAPS, 'more gap')}"
        return (
            f"{self.reason} {self.source} is damaged or cut off: its frames are missing or "
            f"unreliable from {ranges}."
        ).lstrip()

    def merge(self, earlier: SourceProblem | None) -> Self:
        """Return this problem, extended by an `earlier` problem of the same source."""
        if earlier is None:
            return self
        gaps = merge_gaps([*earlier.gaps, *self.gaps])
        return self._replace(reason=self.reason or earlier.reason, gaps=gaps)

    def restrict(self, start: float, end: float) -> Self | None:
        """Return this problem without the gaps outside a time range, or None if none remains."""
        gaps = [gap for gap in self.gaps if gap.start <= end and start <= gap.end]
        return self._replace(gaps=gaps) if gaps or self.reason else None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form. A gap that extends to the end of the file has a null end."""
        gaps = [[start, None if math.isinf(end) else end] for start, end in self.gaps]
        return {"source": self.source, "kind": self.kind, "message": self.message, "gaps": gaps}


def log_problems(problems: Sequence[SourceProblem]) -> None:
    """Warn of each problem. Files that are not media, and most unread files, are only counted."""
    unread = [problem for problem in problems if problem.kind == "unread"]
    others = [problem for problem in problems if problem.kind not in ("not_media", "unread")]
    for problem in others + unread[:MAX_LOGGED_UNREAD_FILES]:
        logger.warning("%s", escape_unprintable(problem.message))
    if (remaining_count := len(unread) - MAX_LOGGED_UNREAD_FILES) > 0:
        logger.warning("%s not read yet.", format_count(remaining_count, "more file"))
    if names := [problem.source for problem in problems if problem.kind == "not_media"]:
        logger.warning(
            "Skipped %s (not media, hidden, or a report): %s%s",
            format_count(len(names), "file"),
            ", ".join(map(escape_unprintable, names[:MAX_LISTED_NAMES])),
            ", ..." if len(names) > MAX_LISTED_NAMES else "",
        )
