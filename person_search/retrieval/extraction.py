"""Detection, embedding and tracking over a stream of frames."""

from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import NamedTuple

from person_search.errors import InputError
from person_search.inference.protocols import Predictor
from person_search.media.frame_source import LazyFrame
from person_search.media.image import encode_jpeg
from person_search.media.problems import SourceProblem
from person_search.retrieval.tracker import Track, Tracker
from person_search.structures import Box, ImageArray, People
from person_search.utils.logging import escape_unprintable, format_timestamp, logger
from person_search.utils.parallel import map_in_threads
from person_search.visualization.drawing import crop_thumbnail

THUMBNAIL_HEIGHT = 128
THUMBNAIL_QUALITY = 80
LOG_INTERVAL_SECONDS = 30


class FrameDetections(NamedTuple):
    """The people in one frame, by descending score.

    Attributes:
        source: The name of the frame's source.
        time: The frame's time, or None for a single image.
        people: N detections.
        tracks: The track of each detection.
        thumbnails: A JPEG of each detection, or an empty list.
    """

    source: str
    time: float | None
    people: People
    tracks: list[Track]
    thumbnails: list[bytes]

    def filter_by_score(self, min_score: float) -> FrameDetections:
        """Return the detections whose score is at least `min_score`."""
        count = int((self.people.scores >= min_score).sum())
        columns = self.people[:count], self.tracks[:count], self.thumbnails[:count]
        return FrameDetections(self.source, self.time, *columns)


def encode_thumbnail(pixels: ImageArray, box: Box) -> bytes:
    """Return the JPEG that an index stores for `box` in `pixels` (H, W, 3)."""
    return encode_jpeg(crop_thumbnail(pixels, box, THUMBNAIL_HEIGHT), THUMBNAIL_QUALITY)


def extract_detections[T](
    items: Iterable[LazyFrame | T],
    predictor: Predictor,
    min_score: float,
    create_tracker: Callable[[str], Tracker],
    *,
    thumbnails: bool = False,
) -> Iterator[FrameDetections | SourceProblem | T]:
    """Replace each frame in a stream by its detections, or by a problem if it cannot be decoded.

    Args:
        items: Frames, grouped by source and in order of time. Other items pass through in order.
        predictor: Detects and embeds people.
        min_score: The detection score threshold.
        create_tracker: Returns the tracker for a source's name.
        thumbnails: Whether to encode a thumbnail of each detection.
    """

    def process_item(item: LazyFrame | T) -> tuple[FrameDetections | SourceProblem | T, bool]:
        if not isinstance(item, LazyFrame):
            return item, False
        try:
            pixels = item.read()
        except InputError as error:
            return SourceProblem(item.source, "unreadable", str(error)), False
        people = predictor.encode_image(pixels, item.image_path).detect(min_score)
        jpegs = [encode_thumbnail(pixels, box) for box in people.boxes.tolist() if thumbnails]
        return FrameDetections(item.source, item.time, people, [], jpegs), item.is_video

    source, tracker, logged_at = None, None, monotonic()
    for result, is_video in map_in_threads(process_item, items):
        if not isinstance(result, FrameDetections):
            yield result
            continue
        if tracker is None or result.source != source:
            source, tracker, logged_at = result.source, create_tracker(result.source), monotonic()
        if not is_video or result.time is None:
            tracks = [tracker.create_track(result.time) for _ in range(len(result.people))]
        else:
            tracks = tracker.update(result.people, result.time)
            if monotonic() > logged_at + LOG_INTERVAL_SECONDS:
                logger.info("%s: at %s.", escape_unprintable(source), format_timestamp(result.time))
                logged_at = monotonic()
        yield result._replace(tracks=tracks)
