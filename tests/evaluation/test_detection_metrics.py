"""The vectorised detection metrics against reference implementations, on dense random frames."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import average_precision_score

from person_search import People, Protocol, Query, Scene
from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.evaluation.detection_metrics import DetectionEvaluator
from person_search.evaluation.matching import match_distractors
from person_search.evaluation.metrics import compute_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import Results
from person_search.structures import IgnoreKind, box_iou

PERSON, REGION, BACKGROUND = [0, 0, 40, 100], [100, 0, 140, 100], [300, 0, 340, 100]


def sample_boxes(rng, count):
    corners = 3.0 * rng.integers(7, size=(count, 2))
    return np.hstack([corners, corners + 20 + 3 * rng.integers(3, size=(count, 2))])


@pytest.fixture(params=range(3))
def frames(request):
    """Scenes and their detections, with tied scores, equal boxes and over 100 in one frame."""
    rng = np.random.default_rng(request.param)
    gt_boxes = [sample_boxes(rng, count) for count in (0, 5, 30, *rng.integers(8, size=20))]
    detections = [sample_boxes(rng, count) for count in (4, 0, 130, *rng.integers(12, size=20))]
    return (
        [make_scene("", Path(), boxes, [1] * len(boxes)) for boxes in gt_boxes],
        [People(boxes, rng.random(len(boxes)).round(1), boxes) for boxes in detections],
    )


def make_results(detections):
    return Results.gather([""] * len(detections), detections, np.zeros((0, 4)))


def make_annotations(frame, boxes, **fields):
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    return [{"image_id": frame, "category_id": 1, "bbox": box, **fields} for box in xywh]


def run_pycocotools(scenes, detections):
    annotations = []
    for frame, scene in enumerate(scenes):
        annotations += make_annotations(frame, scene.boxes, area=1, iscrowd=0)
        annotations += make_annotations(frame, scene.ignore_boxes, area=1, iscrowd=1)
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": frame} for frame in range(len(scenes))],
        "categories": [{"id": 1}],
        "annotations": [item | {"id": id_} for id_, item in enumerate(annotations, start=1)],
    }
    ground_truth.createIndex()
    results = [
        item | {"score": score}
        for frame, people in enumerate(detections)
        for item, score in zip(make_annotations(frame, people.boxes), people.scores, strict=True)
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def test_coco_ap_matches_pycocotools_with_and_without_crowds(frames):
    scenes, detections = frames
    rng = np.random.default_rng(0)
    with_crowds = [
        replace(scene, ignore_boxes=sample_boxes(rng, rng.integers(3))) for scene in scenes
    ]

    expected = [run_pycocotools(variant, detections) for variant in (scenes, with_crowds)]
    actual = [
        DetectionEvaluator(make_results(detections), variant).compute_coco_ap()
        for variant in (scenes, with_crowds)
    ]

    assert actual == pytest.approx(expected, abs=1e-9)
    assert 0 < expected[0] < expected[1]


def test_recall_and_ap_match_reference_loop(frames):
    scenes, detections = frames
    is_hit = []
    for scene, people in zip(scenes, detections, strict=True):
        iou = box_iou(scene.boxes[:, None], people.boxes)
        for index, column in enumerate(iou.T):
            is_hit.append(column.max(initial=0) >= 0.5 and iou[column.argmax()].argmax() == index)
    recall = sum(is_hit) / sum(len(scene.boxes) for scene in scenes)
    ap = average_precision_score(is_hit, np.concatenate([people.scores for people in detections]))

    evaluator = DetectionEvaluator(make_results(detections), scenes)

    assert evaluator.compute_recall() == pytest.approx(recall)
    assert evaluator.compute_ap() == pytest.approx(ap * recall)


@pytest.mark.parametrize("seed", range(20))
def test_distractor_matching_maximizes_total_iou(seed):
    rng = np.random.default_rng(seed)
    gt_boxes, boxes = np.array(PERSON) + rng.uniform(-12, 12, (2, 5, 4))
    kinds = [IgnoreKind.DISTRACTOR] * 2
    scene = Scene(
        "", Path(), gt_boxes[:3], [1, 2, 3], ignore_boxes=gt_boxes[3:], ignore_kinds=kinds
    )
    iou = box_iou(gt_boxes[:, None], boxes)
    iou[iou < 0.5] = 0
    best = max(permutations(range(5)), key=lambda columns: iou[range(5), columns].sum())

    is_matched = match_distractors(make_results([People(boxes, np.ones(5), boxes)]), [scene])

    assert set(np.flatnonzero(is_matched)) == {best[row] for row in (3, 4) if iou[row, best[row]]}


def score_frames(kind, region, boxes):
    """Score two frames with one person and one region. Earlier `boxes` rank higher."""
    scenes = [
        Scene(name, Path(), [PERSON], [7], ignore_boxes=[region], ignore_kinds=[kind])
        for name in "ab"
    ]
    dataset = PersonSearchDataset(Path(), "", [], scenes, [Query(0, PERSON, 7)])
    scores = np.linspace(1, 0.6, len(boxes))
    results = Results.gather(
        ["a", "b"], [People(boxes, scores, scores[:, None])] * 2, np.ones((1, 1))
    )
    return compute_metrics(results, dataset, build_trials(dataset, Protocol()), Protocol())


@pytest.mark.parametrize("kind", IgnoreKind)
def test_detection_of_ignore_region_is_not_a_false_positive(kind):
    ignored = score_frames(kind, REGION, [REGION, PERSON])
    counted = score_frames(kind, REGION, [BACKGROUND, PERSON])
    assert (ignored.map, ignored.detection_ap, ignored.coco_ap) == pytest.approx((1, 1, 1))
    assert (counted.map, counted.detection_ap, counted.coco_ap) == pytest.approx((0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(IgnoreKind.CROWD, 1), (IgnoreKind.DISTRACTOR, 0.5), (IgnoreKind.HIDDEN, 0.5)],
)
def test_only_crowds_absorb_several_detections(kind, expected):
    assert score_frames(kind, REGION, [REGION, REGION, PERSON]).detection_ap == expected


@pytest.mark.parametrize(
    ("kind", "recall"), [(IgnoreKind.CROWD, 1), (IgnoreKind.DISTRACTOR, 0), (IgnoreKind.HIDDEN, 1)]
)
def test_only_distractors_compete_with_people_for_a_detection(kind, recall):
    overlapping = [5, 0, 45, 100]
    metrics = score_frames(kind, overlapping, [overlapping])
    assert (metrics.recall, metrics.map) == (recall, 1)
