"""Comparing indexes and search results."""

from dataclasses import replace

import pytest

from person_search import Index


def read_index_contents(path):
    """Return every stored frame and detection, without their ids."""
    with Index(path) as index:
        frames = index.execute(
            "SELECT path, finished, time FROM frames JOIN sources ON id = source"
        )
        detections = index.execute(
            "SELECT path, time, track, x1, y2, score, vector, jpeg FROM people "
            "JOIN embeddings USING (id) JOIN thumbnails USING (id) "
            "JOIN sources ON sources.id = source"
        )
    return sorted(frames), sorted(detections)


def assert_same_matches(actual, expected):
    """Similarities may differ by the rounding of embeddings to half precision."""
    assert len(expected) > 0
    assert list(actual) == [
        replace(match, similarity=pytest.approx(match.similarity, abs=1e-3)) for match in expected
    ]
