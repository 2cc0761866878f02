"""The two kinds of gallery: footage that is read on demand, and an index."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from person_search.api.results import MatchMedia
from person_search.config.options import RATE, Filter, check_rate
from person_search.errors import InputError
from person_search.inference.protocols import Predictor
from person_search.media.frame_source import (
    LazyFrame,
    as_list,
    find_sources,
    is_media,
    iter_frames,
)
from person_search.media.image import Images, ImageSource, get_image_path
from person_search.media.problems import SourceProblem, log_problems
from person_search.retrieval.extraction import FrameDetections, extract_detections
from person_search.retrieval.index import Index
from person_search.retrieval.search import SearchRequest, search_frames, search_index
from person_search.retrieval.tracker import Tracker
from person_search.structures import Match
from person_search.utils.file_io import is_index
from person_search.utils.logging import track_progress


class GalleryResult(NamedTuple):
    """The matches in a gallery, the images of each, and what was not searched."""

    matches: list[Match]
    media: list[MatchMedia]
    problems: list[SourceProblem]


class Footage:
    """The images and videos that pass a filter.

    Args:
        gallery: Files, directories and images in memory.
        rate: Frames to sample per second of video.
        where: The sources and times to read.
    """

    def __init__(self, gallery: Images, rate: float | None, where: Filter) -> None:
        self._rate = check_rate(RATE if rate is None else rate)
        self._where = where
        self._sources = where.select_sources(find_sources(gallery), lambda source: source.paths)
        self._problems: dict[str, SourceProblem] = {}

    def iter_media(self) -> Iterator[ImageSource]:
        """Yield the sources that are images or videos. This opens each file."""
        return (source.content for source in self._sources if is_media(source))

    def extract_detections(
        self, predictor: Predictor, min_score: float
    ) -> Iterator[FrameDetections]:
        """Yield the detections in each frame, and then log what could not be read."""
        has_frames = False
        try:
            for item in extract_detections(
                self._iter_frames(), predictor, min_score, lambda _: Tracker(self._rate)
            ):
                if isinstance(item, FrameDetections):
                    has_frames = True
                    yield item
                elif problem := item.restrict(*self._where.window):
                    self._problems[item.source] = problem.merge(self._problems.get(item.source))
        finally:
            log_problems(list(self._problems.values()))
        failures = [problem for problem in self._problems.values() if not problem.gaps]
        if not has_frames and len(failures) == len(self._sources):
            raise InputError("None of the files could be read.")

    def search(
        self, request: SearchRequest, predictor: Predictor, min_score: float
    ) -> GalleryResult:
        """Read all of the footage, and return its best matches."""
        ranked = search_frames(request, self.extract_detections(predictor, min_score))
        contents = {source.name: source.content for source in self._sources}
        return GalleryResult(
            [match for match, _, _ in ranked],
            [MatchMedia(contents[match.source]) for match, _, _ in ranked],
            sorted(self._problems.values()),
        )

    def _iter_frames(self) -> Iterator[LazyFrame | SourceProblem]:
        start, end = self._where.window
        # Two periods early, so that the first period in the range is read from its beginning.
        after = start - 2 / self._rate if start > 2 / self._rate else None
        for source in track_progress(self._sources, "Files", len(self._sources)):
            for item in iter_frames(source, self._rate, after):
                if isinstance(item, SourceProblem) or not self._where.has_time_range:
                    yield item
                elif item.time is None or item.time > end:
                    break
                elif item.time >= start:
                    yield item


def search_stored(
    request: SearchRequest, index: Index, where: Filter, min_score: float
) -> GalleryResult:
    """Search an index, and compare it with the files as they are now."""
    matches, media = [], []
    for match, frame, row in search_index(request, index, where, min_score):
        if source := index.get_source(match.source):  # unless a writer has just removed it
            footage = source.path if index.has_footage(source) else None
            matches.append(replace(match, stale=index.get_staleness(source)))
            media.append(MatchMedia(footage, frame.thumbnails[row], frame.tracks[row].track_id))
    restricted = (problem.restrict(*where.window) for problem in index.list_problems())
    problems = list(filter(None, restricted))
    if where.source:
        sources = where.select_sources(index.list_sources(), lambda source: source.paths)
        names = {str(source.path) for source in sources}
        problems = [problem for problem in problems if problem.source in names]
    return GalleryResult(matches, media, problems)


@contextmanager
def open_gallery(
    gallery: Images | Index, rate: float | None, where: Filter
) -> Iterator[Footage | Index]:
    """Open `gallery` as footage or, if it is an index or an index's path, as an index."""
    if isinstance(gallery, Index):
        _check_rate_matches(gallery, rate)
        yield gallery
        return
    entries = as_list(gallery)
    index_paths = [path for path in map(get_image_path, entries) if path and is_index(path)]
    if not index_paths:
        yield Footage(entries, rate, where)
    elif len(entries) > 1:
        raise InputError(f"{index_paths[0]} is an index. Search it alone, or add the rest to it.")
    else:
        with Index(index_paths[0]) as index:
            _check_rate_matches(index, rate)
            yield index


def _check_rate_matches(index: Index, rate: float | None) -> None:
    if rate not in (None, index.settings.rate):
        raise InputError(
            f"{index.path} was made with `rate={index.settings.rate:g}`, got `rate={rate:g}`. "
            "Leave it out."
        )
