"""Matching detections to ground-truth boxes and to ignore regions, over a whole test set."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from person_search.evaluation.results import Results
from person_search.structures import (
    BoolArray,
    FloatArray,
    IgnoreKind,
    IntArray,
    Scene,
    box_area,
    box_intersection,
    box_iou,
)

MATCH_IOU = 0.5
# Assignment weight of a hidden person, so that they never take a visible person's detection.
HIDDEN_WEIGHT = 1e-6


class Pairs(NamedTuple):
    """P overlapping pairs of a ground-truth box and a detection, sorted by both indices."""

    gt_indices: IntArray  # into the concatenation of the frames' boxes
    detection_indices: IntArray
    iou: FloatArray

    def select(self, rows: IntArray | BoolArray) -> Pairs:
        return Pairs(self.gt_indices[rows], self.detection_indices[rows], self.iou[rows])


def find_overlapping_pairs(
    results: Results, scenes: Sequence[Scene], min_iou: float = MATCH_IOU
) -> Pairs:
    """Return the pairs of a ground-truth person and a detection with at least `min_iou`."""
    pairs = _pair_boxes(results, [scene.boxes for scene in scenes], box_iou)
    return pairs.select(pairs.iou >= min_iou)


def match_mutual_best(pairs: Pairs) -> Pairs:
    """Return the pairs whose members are each other's highest-IoU partner."""
    gt_indices, detection_indices, iou = pairs
    return pairs.select(
        np.intersect1d(argmax_by_group(gt_indices, iou), argmax_by_group(detection_indices, iou))
    )


def argmax_by_group(groups: IntArray, values: FloatArray) -> IntArray:
    """Return the index of the first maximum of `values` (P,) within each of the `groups` (P,)."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


def get_required_iou(gt_boxes: FloatArray) -> FloatArray:
    """Return the IoU threshold min(0.5, wh / ((w + 10)(h + 10))) of a search hit on each box."""
    padded = gt_boxes + np.array([0, 0, 10, 10])
    return np.minimum(MATCH_IOU, box_area(gt_boxes) / box_area(padded))


def compute_crowd_overlap(results: Results, scenes: Sequence[Scene]) -> FloatArray:
    """Return the largest fraction (N,) of each detection's area that lies in one crowd region."""
    overlap = np.zeros(len(results.people))
    if any(len(scene.ignore_boxes) for scene in scenes):
        crowds = [scene.ignore_boxes[scene.ignore_kinds == IgnoreKind.CROWD] for scene in scenes]
        pairs = _pair_boxes(results, crowds, _compute_covered_fraction)
        np.maximum.at(overlap, pairs.detection_indices, pairs.iou)
    return overlap


def match_distractors(results: Results, scenes: Sequence[Scene]) -> BoolArray:
    """Return which detections (N,) are assigned to a distractor or a hidden person.

    This is MOTChallenge's rule: in each frame, detections are assigned one to one to people and
    distractors together, maximising the total IoU over pairs with an IoU of at least 0.5.
    """
    is_matched = np.zeros(len(results.people), np.bool_)
    for frame, scene in enumerate(scenes):
        if len(scene.ignore_boxes) and (scene.ignore_kinds != IgnoreKind.CROWD).any():
            rows = results.get_rows(frame)
            is_matched[rows.start + _assign_distractors(results.people.boxes[rows], scene)] = True
    return is_matched


def drop_ignored_detections(results: Results, scenes: Sequence[Scene]) -> Results:
    """Remove the detections that match an ignore region and cannot be a search hit on anyone."""
    is_ignored = match_distractors(results, scenes)
    is_ignored |= compute_crowd_overlap(results, scenes) >= MATCH_IOU
    if not is_ignored.any():
        return results
    gt_boxes = [scene.boxes for scene in scenes]
    pairs = _pair_boxes(results, gt_boxes, box_iou)
    is_hit = pairs.iou >= get_required_iou(np.concatenate(gt_boxes))[pairs.gt_indices]
    is_ignored[pairs.detection_indices[is_hit]] = False
    return results.select(~is_ignored)


def _pair_boxes(
    results: Results,
    frame_boxes: Sequence[FloatArray],
    compute_overlap: Callable[[FloatArray, FloatArray], FloatArray],
) -> Pairs:
    """Pair each of a frame's boxes with each of its detections."""
    frames = np.repeat(np.arange(len(frame_boxes)), [len(boxes) for boxes in frame_boxes])
    gt_indices, detection_indices = results.find_detections(frames)
    gt_boxes = np.concatenate(frame_boxes, dtype=np.float64)[gt_indices]
    detections = results.people.boxes[detection_indices].astype(np.float64)
    return Pairs(gt_indices, detection_indices, compute_overlap(gt_boxes, detections))


def _compute_covered_fraction(regions: FloatArray, detections: FloatArray) -> FloatArray:
    return np.asarray(box_intersection(regions, detections) / box_area(detections).clip(min=1e-9))


def _assign_distractors(detections: FloatArray, scene: Scene) -> IntArray:
    """Return the indices of the `detections` (N, 4) that are assigned to the scene's regions."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    is_single = scene.ignore_kinds != IgnoreKind.CROWD
    gt_boxes = np.concatenate([scene.boxes, scene.ignore_boxes[is_single]], dtype=np.float64)
    weights = box_iou(gt_boxes[:, None], detections.astype(np.float64))
    weights[weights < MATCH_IOU] = 0
    weights[len(scene.boxes) :][scene.ignore_kinds[is_single] == IgnoreKind.HIDDEN] *= HIDDEN_WEIGHT
    rows, columns = linear_sum_assignment(weights, maximize=True)
    return np.asarray(columns[(rows >= len(scene.boxes)) & (weights[rows, columns] > 0)])
