from pathlib import Path

import numpy as np
import pytest
from synthetic_video import RED_BOX

from person_search import People
from person_search.retrieval.tracker import Tracker


def create_detection(left, height, embedding):
    return People(np.array([[left, 0.0, left + 20, height]]), np.ones(1), np.array([embedding]))


@pytest.mark.parametrize(
    ("time", "left", "height", "embedding", "is_same_track"),
    [
        (0.5, 30, 50, [1, 0], True),
        (2, 110, 50, [1, 0], True),
        (2.5, 0, 50, [1, 0], False),
        (0.5, 150, 50, [1, 0], False),
        (0.5, 0, 100, [1, 0], False),
        (0.5, 0, 50, [0, 1], False),
    ],
)
def test_tracker_gates_by_age_motion_size_and_appearance(
    time, left, height, embedding, is_same_track
):
    tracker = Tracker(rate=2)
    first = tracker.update(create_detection(0, 50, [1.0, 0]), 0)
    second = tracker.update(create_detection(left, height, embedding), time)
    assert (second == first) == is_same_track


def test_search_returns_the_best_frame_of_each_tracklet(blocks_model, footage):
    videos = footage / "hall.mp4", footage / "yard.mkv"

    matches = blocks_model.search(footage / "still.png", videos, box=RED_BOX)

    spans = [(Path(match.source).name, match.start, match.end) for match in matches]
    assert sorted(spans[:3]) == [("hall.mp4", 0, 2.5), ("hall.mp4", 8, 9.5), ("yard.mkv", 2, 3.5)]
    assert sorted(spans[3:]) == [("hall.mp4", 1, 10.5), ("yard.mkv", 0, 3.5)]
    assert (matches[0].time, matches[0].box) == (0, RED_BOX)
