import numpy as np
import pytest
from synthetic_video import create_model

from person_search import Filter, People
from person_search.retrieval import search
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.search import SearchRequest, search_frames
from person_search.retrieval.tracker import Track


def create_frame(similarities):
    count = len(similarities)
    people = People(np.zeros((count, 4)), np.ones(count), np.array(similarities)[:, None])
    return FrameDetections("", None, people, [Track(row, None, None) for row in range(count)], [])


def get_likely(frames, threshold=0.56, top_k=1):
    request = SearchRequest(np.ones(1), top_k, weighted=False, threshold=threshold)
    return [match.likely for match, _, _ in search_frames(request, map(create_frame, frames))]


def test_likely_is_none_without_model_threshold():
    assert get_likely([(0.9,), (0.7,)], threshold=None, top_k=2) == [None, None]


@pytest.mark.parametrize("people_per_frame", [1, 5])
def test_match_threshold_increases_with_impostor_mean(people_per_frame):
    frames = [[(0.6, *[mean] * 4)] + [[mean] * people_per_frame] * 20 for mean in (0.0, 0.3)]
    assert [get_likely(gallery) for gallery in frames] == [[True], [False]]


def test_match_threshold_increases_with_gallery_size():
    galleries = [[(0.6,)] + [(0.1,)] * count for count in (10, 3000)]
    assert [get_likely(gallery) for gallery in galleries] == [[True], [False]]


def test_match_is_likely_in_gallery_of_only_that_person():
    assert get_likely([(0.8,), (0.75,), (0.5,)] * 10) == [True]


def test_small_gallery_keeps_threshold_of_model_with_high_impostor_mean():
    assert get_likely([(0.7,)], threshold=0.9) == [False]
    assert get_likely([(0.95,)], threshold=0.9) == [True]


@pytest.mark.parametrize("mean", [0, 0.25])
@pytest.mark.parametrize("shape", [(10, 1), (300, 1), (3, 6), (50, 6)])
def test_false_positive_rate_is_independent_of_gallery(mean, shape):
    rng = np.random.default_rng(0)
    # The threshold is 4.3 standard deviations, where 3.7 would give 10% with an exact mean.
    likely = [get_likely(rng.normal(mean, 0.13, shape))[0] for _ in range(200)]
    assert 0 < np.mean(likely) <= 0.1


@pytest.mark.parametrize("options", [{}, {"min_score": 0.8}, {"where": Filter(after=2, before=9)}])
def test_gallery_statistics_are_equal_for_footage_and_its_index(
    footage, index_directory, monkeypatch, options
):
    observed = []
    monkeypatch.setattr(
        search, "compute_likely_threshold", lambda _, gallery, *__: observed.append(gallery) or 0
    )
    for gallery in (footage, index_directory):
        create_model(threshold=0.5).search(footage / "still.png", gallery, **options)
    streamed, indexed = observed
    assert streamed.detection_count == indexed.detection_count > 10
    assert streamed.sample_similarities == pytest.approx(indexed.sample_similarities, abs=1e-3)
