import numpy as np
import pytest

from person_search import People
from person_search.evaluation.cbgm import CBGMParams, Context
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.search import SearchRequest, search_frames
from person_search.retrieval.tracker import Tracker

QUERY, COMPANION, IMPOSTOR, OTHER = np.eye(4)
QUERY_BOX = np.array([0.0, 0, 10, 30])


def make_people(*embeddings, scores=None):
    boxes = QUERY_BOX + 20 * np.arange(len(embeddings))[:, None] * [1, 0, 1, 0]
    return People(boxes, np.array(scores or [1.0] * len(embeddings)), np.array(embeddings))


def make_similar(vector, cosine):
    return cosine * vector + np.sqrt(1 - cosine**2) * OTHER


def search(frames, params=None, top=9, weighted=False):
    context = params and Context.from_queries([(QUERY_BOX, make_people(QUERY, COMPANION))], params)
    detections = [
        FrameDetections(name, None, people, Tracker(1).update(people, 0), [])
        for name, people in frames.items()
    ]
    ranked = search_frames(SearchRequest(QUERY, top, weighted, context), detections)
    return [(match.source, round(match.similarity, 6)) for match, *_ in ranked]


FRAMES = {
    "alone": make_people(make_similar(QUERY, 0.7)),
    "pair": make_people(make_similar(COMPANION, 0.9), make_similar(QUERY, 0.6)),
}


def test_context_raises_similarity_of_assigned_detection():
    assert search(FRAMES) == [("alone", 0.7), ("pair", 0.6), ("pair", 0)]
    assert search(FRAMES, CBGMParams(2, 2)) == [("pair", 0.9), ("alone", 0.7), ("pair", 0)]
    assert search(FRAMES, CBGMParams(2, 2), top=1) == [("pair", 0.9)]


def test_context_rescores_only_top_k1_frames():
    assert search(FRAMES, CBGMParams(1, 2)) == search(FRAMES)


def test_context_ignores_frame_where_query_is_unassigned():
    assert search({"a": make_people(0.6 * QUERY + 0.8 * COMPANION)}, CBGMParams(2, 2)) == [
        ("a", 0.6)
    ]


def test_context_selects_top_scoring_people_at_unit_length():
    detections = make_people(QUERY, IMPOSTOR, COMPANION, scores=[1, 0.6, 0.8]).weighted()
    [embeddings] = Context.from_queries([(QUERY_BOX, detections)], CBGMParams(9, 2)).embeddings
    assert embeddings == pytest.approx(COMPANION[None])


def test_weighting_ranks_low_score_detection_lower():
    frames = {
        "doubtful": make_people(QUERY, scores=[0.5]),
        "sure": make_people(make_similar(QUERY, 0.8)),
    }
    assert search(frames, top=1) == [("doubtful", 1)]
    assert search(frames, top=1, weighted=True) == [("sure", 0.8)]
