"""Timing detectors and embedders, and the Pareto front of accuracy against speed."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from person_search.evaluation.results import Results
from person_search.inference.predictor import Detector
from person_search.inference.protocols import Predictor
from person_search.media.image import read_image
from person_search.structures import Scene
from person_search.utils.parallel import map_in_threads

TIMED_FRAME_COUNT = 16


class FrameTimer:
    """Measures seconds per frame on evenly spaced `scenes`, at the score threshold `min_score`."""

    def __init__(self, scenes: Sequence[Scene], min_score: float) -> None:
        frames = np.linspace(0, len(scenes) - 1, min(TIMED_FRAME_COUNT, len(scenes)))
        self._paths = {frame: scenes[frame].path for frame in frames.round().astype(int).tolist()}
        self._images = {frame: read_image(path) for frame, path in self._paths.items()}
        self._min_score = min_score

    def time_detector(self, detector: Detector) -> float:
        """Time reading and detection."""
        return self._time_frames(
            lambda frame: detector.detect(
                read_image(self._paths[frame]), self._paths[frame], self._min_score
            )
        )

    def time_embedder(self, predictor: Predictor, detections: Results) -> float:
        """Time the embedding of `detections` in frames that have already been read."""
        kept = detections.filter_by_score(self._min_score)
        return self._time_frames(
            lambda frame: predictor.encode_image(self._images[frame]).embed(
                kept.people.boxes[kept.get_rows(frame)]
            )
        )

    def time_predictor(self, predictor: Predictor) -> float:
        """Time reading, detection and embedding."""
        return self._time_frames(
            lambda frame: predictor.encode_image(
                read_image(self._paths[frame]), self._paths[frame]
            ).detect(self._min_score)
        )

    def _time_frames(self, process_frame: Callable[[int], object]) -> float:
        process_frame(next(iter(self._paths)))  # warm-up
        start = perf_counter()
        list(map_in_threads(process_frame, self._paths))
        return (perf_counter() - start) / len(self._paths)


def find_pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Return for each point whether no other is as high on both axes and higher on one."""
    return [
        not any(other != point and min(np.subtract(other, point)) >= 0 for other in points)
        for point in points
    ]
