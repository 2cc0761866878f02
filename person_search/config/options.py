"""Option classes and defaults. The command line is built from them, so imports stay light."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, get_args

from person_search.errors import InputError, check_types

MIN_SCORE = 0.5
ADAPT_MINUTES = 10.0
RATE = 2.0  # video frames sampled per second
EVERY_FRAME_RATE = 1000.0  # a sampling rate that is above any video's frame rate
DEMO_DIRECTORY = Path("person-search-demo")
DEFAULT_MODEL_NAME = "default"
SHIPPED_MODEL_NAMES = DEFAULT_MODEL_NAME, "small"
SEEDS = 3  # training runs per ablation variant
MAX_PIXELS = 150_000_000  # per image or video frame
HOST = "127.0.0.1"
PORT = 8765

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
PRECISIONS = get_args(Precision)
Normalization = Literal["torchreid", "boxmot", "fast-reid", "unit"]
NORMALIZATIONS = get_args(Normalization)
GallerySize = int | Literal["all"]
Subset = Literal["occlusion", "resolution"]
SUBSETS: tuple[Subset, ...] = get_args(Subset)


def get_env_rank() -> int | None:
    """Return this process's rank in a multi-process torchrun job, or None outside one."""
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    return int(os.environ["RANK"]) if is_distributed and "RANK" in os.environ else None


def check_rate(rate: float) -> float:
    """Return `rate`, or raise `InputError` unless it is positive and finite."""
    if not 0 < rate < math.inf:
        raise InputError(f"Expected more than 0 frames per second, got `rate={rate:g}`.")
    return rate


@check_types
@dataclass(frozen=True, kw_only=True)
class Filter:
    """Which part of a gallery to search.

    Attributes:
        source: Only these files or directories, or files that match these glob patterns. A
            pattern with a slash is matched against the path, and any other against the name.
        after: Only videos, from this many seconds into each.
        before: Only videos, up to this many seconds into each.
    """

    source: Sequence[str] = ()
    after: float | None = None
    before: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.window[0] <= self.window[1]:
            raise InputError(
                f"Expected 0 <= `after` <= `before`, got `after={self.window[0]:g}` and "
                f"`before={self.window[1]:g}`."
            )

    @property
    def has_time_range(self) -> bool:
        return (self.after, self.before) != (None, None)

    @property
    def window(self) -> tuple[float, float]:
        return self.after or 0, math.inf if self.before is None else self.before

    def select_sources[T](
        self, sources: Iterable[T], get_paths: Callable[[T], Iterable[Path]]
    ) -> list[T]:
        """Return the `sources` that pass. `get_paths` gives every absolute path of a source."""
        entries = [self.source] if isinstance(self.source, str | Path) else self.source
        if not (patterns := [os.fspath(entry) for entry in entries]):
            return list(sources)
        prefixes = [Path(pattern).resolve() for pattern in patterns]
        # A relative pattern may start at any directory, so an index and its footage agree.
        path_patterns = [str(Path("*", pattern)) for pattern in patterns if os.sep in pattern]

        def is_selected(path: Path) -> bool:
            return (
                any(map(path.is_relative_to, prefixes))
                or any(fnmatchcase(path.name, pattern) for pattern in patterns)
                or any(fnmatchcase(str(path), pattern) for pattern in path_patterns)
            )

        selected = [source for source in sources if any(map(is_selected, get_paths(source)))]
        if not selected:
            raise InputError(f"No file of the gallery matches `source={patterns[0]}`.")
        return selected


@check_types
@dataclass(frozen=True, kw_only=True)
class Protocol:
    """An evaluation protocol.

    Attributes:
        gallery_size: Frames searched for each query, or "all". The default is 100 on CUHK-SYSU
            and "all" elsewhere.
        subset: Score one of CUHK-SYSU's subsets of hard queries.
        cross_camera: Exclude the query's camera from its gallery.
        min_score: Keep detections that score at least this.
        strict_iou: Require IoU 0.5 for tiny boxes too.
        context: Rescore with the people near the query (context bipartite graph matching).
        crops: Score crops of the ground-truth boxes instead of whole frames.
        rerank: On crops, apply k-reciprocal re-ranking.
    """

    gallery_size: GallerySize | None = None
    subset: Subset | None = None
    cross_camera: bool = False
    min_score: float = MIN_SCORE
    strict_iou: bool = False
    context: bool = False
    crops: bool = False
    rerank: bool = False

    def __post_init__(self) -> None:
        size = self.gallery_size
        if size not in (None, "all") and not (isinstance(size, int) and size > 0):
            raise InputError(
                f"Expected an integer of 1 or more, or 'all', got `gallery_size={size!r}`."
            )
        if self.subset not in (None, *SUBSETS):
            raise InputError(f"Expected occlusion or resolution, got `subset={self.subset!r}`.")
        if self.subset and size not in (None, "all"):
            raise InputError(
                f"`subset={self.subset!r}` defines its own galleries. Omit `gallery_size={size}`."
            )
        if math.isnan(self.min_score):
            raise InputError("Expected a number such as 0.5, got `min_score=nan`.")
