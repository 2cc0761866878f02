"""A greedy appearance tracker, which groups a video's detections into tracklets.

Tracks do not depend on a query, so an index can store them.
"""

from dataclasses import dataclass

import numpy as np

from person_search.structures import FloatArray, People

# A track ends when it has had no detection for the longer of these.
MAX_AGE_SECONDS = 2
MAX_AGE_FRAMES = 2.5
# Strict, because an identity switch hides one of the two people from a search.
MIN_COSINE_SIMILARITY = 0.6
# The motion gate, in box heights: BASE_DISPLACEMENT + MAX_SPEED * seconds since the last update.
BASE_DISPLACEMENT = 0.3
MAX_SPEED = 1.0
MAX_HEIGHT_RATIO = 1.6


@dataclass(eq=False)
class Track:
    """One person's tracklet.

    Attributes:
        track_id: Unique within its source.
        start: The time of its first detection, or None in a single image.
        end: The time of its last detection, or None in a single image.
    """

    track_id: int
    start: float | None
    end: float | None


class Tracker:
    """Associates the detections of one source's successive frames.

    Args:
        rate: Sampled frames per second.
        next_track_id: The id of the first new track.
    """

    def __init__(self, rate: float, next_track_id: int = 0) -> None:
        self.max_age = max(MAX_AGE_SECONDS, MAX_AGE_FRAMES / rate)
        self._next_track_id = next_track_id
        self._last_detections: dict[Track, People] = {}

    def update(self, people: People, time: float) -> list[Track]:
        """Return the track of each of `people`, matching the most similar pairs first."""
        self._last_detections = {
            track: detection
            for track, detection in self._last_detections.items()
            if _get_age(track, time) <= self.max_age
        }
        active = list(self._last_detections)
        affinity = np.array([self._compute_affinity(track, people, time) for track in active])
        matched: dict[int, Track] = {}
        while affinity.size and affinity.max() >= MIN_COSINE_SIMILARITY:
            track_index, row = np.unravel_index(affinity.argmax(), affinity.shape)
            matched[int(row)] = active[track_index]
            affinity[track_index] = affinity[:, row] = -1
        tracks = [matched.get(row) or self.create_track(time) for row in range(len(people))]
        self.set_track_states(people, time, tracks)
        return tracks

    def set_track_states(self, people: People, time: float, tracks: list[Track]) -> None:
        """Record `people` as the last detections of `tracks`."""
        for row, track in enumerate(tracks):
            track.end = time
            self._last_detections[track] = people[row : row + 1]

    def create_track(self, time: float | None) -> Track:
        """Return a new track that starts and ends at `time`."""
        self._next_track_id += 1
        return Track(self._next_track_id - 1, time, time)

    def _compute_affinity(self, track: Track, people: People, time: float) -> FloatArray:
        """Return cosine similarities (N,) with the track's last detection, or -1 if gated out."""
        last = self._last_detections[track]
        [box] = last.boxes
        height = box[3] - box[1]
        displacements = np.hypot(*(people.boxes - box).reshape(-1, 2, 2).mean(1).T)
        is_near = displacements <= height * (BASE_DISPLACEMENT + MAX_SPEED * _get_age(track, time))
        heights = people.boxes[:, 3] - people.boxes[:, 1]
        is_same_size = np.maximum(heights, height) <= MAX_HEIGHT_RATIO * np.minimum(heights, height)
        cosines: FloatArray = people.embeddings @ last.embeddings[0]
        return np.where(is_near & is_same_size, cosines, -1.0)


def _get_age(track: Track, time: float) -> float:
    return time - (track.end or 0)
