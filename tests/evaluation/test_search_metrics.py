"""Hand-checkable cases. The query person is at GT_BOX in frames 0, 1 and 2, and not in 3."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from person_search import InputError, People, Protocol
from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.evaluation.metrics import compute_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import Results
from person_search.evaluation.search_metrics import score_ranking
from person_search.structures import Query

GT_BOX, OTHER_BOX = (0, 0, 40, 100), (200, 0, 240, 100)


def make_dataset(box=GT_BOX, cameras="aabb", extra_queries=()):
    boxes = np.array([box], np.float32)
    scenes = [
        make_scene(str(frame), Path(), boxes, [identity], camera)
        for frame, (identity, camera) in enumerate(zip([7, 7, 7, -1], cameras, strict=True))
    ]
    return PersonSearchDataset(
        Path(), "synthetic", [], scenes, [Query(0, boxes[0], 7), *extra_queries]
    )


def score(detections, dataset=None, **options):
    """Each detection is a frame, a box, a similarity and a score."""
    dataset, protocol = dataset or make_dataset(), Protocol(**options)
    frame, boxes, similarity, scores = (np.array([row[i] for row in detections]) for i in range(4))
    people = People(boxes.reshape(-1, 4).astype(float), scores, similarity[:, None])
    results = Results(list("0123"), frame.astype(int), people, np.ones((len(dataset.queries), 1)))
    return compute_metrics(results, dataset, build_trials(dataset, protocol), protocol)


def test_perfect_results_score_one():
    metrics = score(
        [(0, GT_BOX, 1, 1), (1, GT_BOX, 0.9, 1), (2, GT_BOX, 0.8, 1), (3, GT_BOX, 0.1, 1)]
    )
    assert (metrics.map, metrics.top1, metrics.recall, metrics.detection_ap) == (1, 1, 1, 1)
    assert metrics.coco_ap == pytest.approx(1)


def test_ap_with_hits_at_ranks_two_and_three():
    metrics = score([(1, GT_BOX, 0.8, 1), (2, GT_BOX, 0.7, 1), (3, GT_BOX, 0.9, 1)])
    assert metrics.map == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert (metrics.top1, metrics.top5) == (0, 1)


def test_missed_positive_halves_ap():
    assert score([(1, GT_BOX, 0.9, 1)]).map == 0.5


def test_query_frame_is_excluded_from_gallery():
    assert score([(0, OTHER_BOX, 1, 1), (1, GT_BOX, 0.9, 1), (2, GT_BOX, 0.8, 1)]).map == 1


def test_duplicate_detection_is_a_miss():
    metrics = score([(1, GT_BOX, 0.8, 1), (1, GT_BOX, 0.9, 1), (2, GT_BOX, 0.7, 1)])
    assert metrics.map == pytest.approx((1 + 2 / 3) / 2)


def test_low_iou_detection_in_positive_frame_is_a_miss():
    metrics = score([(1, OTHER_BOX, 0.9, 1), (2, OTHER_BOX, 0.8, 1)])
    assert (metrics.map, metrics.top10, metrics.recall) == (0, 0, 0)


def test_min_score_is_inclusive():
    detections = [(1, GT_BOX, 0.9, 0.5), (2, GT_BOX, 0.8, 0.49)]
    assert score(detections).map == 0.5
    assert score(detections, min_score=0.4).map == 1


def test_empty_results_score_zero():
    metrics = score([])
    assert (metrics.map, metrics.recall, metrics.detection_ap, metrics.coco_ap) == (0, 0, 0, 0)


def test_tiny_boxes_need_lower_iou_unless_strict():
    # A 10 x 20 box needs IoU 200 / 600; this detection has 0.4.
    dataset, detections = make_dataset(box=(0, 0, 10, 20)), [(1, (0, 0, 10, 8), 1, 1)]
    assert score(detections, dataset).map == 0.5
    assert score(detections, dataset, strict_iou=True).map == 0


def test_cross_camera_excludes_query_camera():
    assert score([(1, OTHER_BOX, 0.9, 1), (2, GT_BOX, 0.8, 1)], cross_camera=True).map == 1
    with pytest.raises(InputError, match="two cameras"):
        score([], make_dataset(cameras="aaab"), cross_camera=True)


def test_query_without_positive_is_skipped_and_counted():
    dataset = make_dataset(extra_queries=[Query(3, np.array(GT_BOX), 8)])
    metrics = score([(1, GT_BOX, 0.9, 1), (2, GT_BOX, 0.8, 1)], dataset)
    assert (metrics.map, metrics.queries, metrics.skipped_queries) == (1, 1, 1)


def test_detection_ap_is_scaled_by_recall():
    metrics = score([(0, OTHER_BOX, 0, 0.9), (1, GT_BOX, 0, 0.8), (3, GT_BOX, 0, 0.7)])
    assert (metrics.recall, metrics.labelled_recall) == pytest.approx((2 / 4, 1 / 3))
    assert metrics.detection_ap == pytest.approx((1 / 2 + 2 / 3) / 2 * 2 / 4)


def test_miss_tied_with_hit_ranks_first():
    assert score([(1, GT_BOX, 0.9, 1), (3, GT_BOX, 0.9, 1)]).top1 == 0


@pytest.mark.parametrize("seed", range(20))
def test_ap_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    similarities, is_hit = rng.random(60).round(1), rng.random(60) < 0.2
    actual = score_ranking(similarities, similarities[is_hit], positive_count=is_hit.sum())
    assert actual.ap == pytest.approx(average_precision_score(is_hit, similarities))
