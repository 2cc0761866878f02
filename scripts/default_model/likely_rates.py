"""How often `search` marks a match as likely, with the person absent and present."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.search import SearchRequest, search_frames
from person_search.retrieval.tracker import Track
from person_search.structures import BoolArray, FloatArray, People


class Search(NamedTuple):
    embedding: FloatArray
    impostors: Sequence[FrameDetections]  # frames without the person
    positives: Sequence[tuple[FrameDetections, BoolArray]]  # frames, and the person's rows in them


class LikelyRates(NamedTuple):
    absent: float  # of searches without the person that give a likely match
    present: float  # of searches with the person that give a correct likely match

    def __str__(self) -> str:
        return f"absent {self.absent:.1%}, present {self.present:.1%}"


def make_frame(embeddings: FloatArray) -> FrameDetections:
    """Return a still image whose people have these `embeddings` (N, D)."""
    count = len(embeddings)
    people = People(np.zeros((count, 4), np.float32), np.ones(count, np.float32), embeddings)
    return FrameDetections("", None, people, [Track(row, None, None) for row in range(count)], [])


def compute_likely_rates(searches: Sequence[Search], threshold: float | None) -> LikelyRates:
    absent, present = [], []
    for embedding, impostors, positives in searches:
        request = SearchRequest(embedding, 10, weighted=False, threshold=threshold)
        absent.append(any(match.likely for match, _, _ in search_frames(request, impostors)))
        correct = {frame.tracks[row] for frame, mask in positives for row in np.flatnonzero(mask)}
        ranked = search_frames(request, [*impostors, *(frame for frame, _ in positives)])
        present.append(any(m.likely and frame.tracks[row] in correct for m, frame, row in ranked))
    return LikelyRates(float(np.mean(absent)), float(np.mean(present)))
