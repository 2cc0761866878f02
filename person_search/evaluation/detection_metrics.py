"""Detection recall and average precision."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from person_search.evaluation.matching import (
    MATCH_IOU,
    compute_crowd_overlap,
    find_overlapping_pairs,
    match_distractors,
    match_mutual_best,
)
from person_search.evaluation.results import Results
from person_search.evaluation.search_metrics import score_ranking
from person_search.structures import UNLABELLED, BoolArray, IntArray, Scene

COCO_MAX_DETECTIONS = 100  # per frame


class DetectionEvaluator:
    """Detection metrics of `results` on `scenes`.

    A detection of a distractor, or an unmatched one in a crowd, is neither a true nor a false
    positive.
    """

    def __init__(self, results: Results, scenes: Sequence[Scene]) -> None:
        if (is_distractor := match_distractors(results, scenes)).any():
            results = results.select(~is_distractor)
        self.results = results
        self.identities = np.concatenate([scene.identities for scene in scenes])
        self.crowd_overlap = compute_crowd_overlap(results, scenes)
        self.pairs = find_overlapping_pairs(results, scenes)
        self.matches = match_mutual_best(self.pairs)

    def get_detected_mask(self) -> BoolArray:
        """Return which of the scenes' concatenated ground-truth boxes are matched."""
        return np.isin(np.arange(len(self.identities)), self.matches.gt_indices)

    def compute_recall(self) -> float:
        return len(self.matches.gt_indices) / max(1, len(self.identities))

    def compute_labelled_recall(self) -> float:
        is_labelled = self.identities != UNLABELLED
        return float(is_labelled[self.matches.gt_indices].sum() / max(1, is_labelled.sum()))

    def compute_ap(self) -> float:
        """Return the AP at IoU 0.5, multiplied by recall."""
        scores, true_positives = self.results.people.scores, self.matches.detection_indices
        is_counted = self.crowd_overlap < MATCH_IOU
        is_counted[true_positives] = True
        return score_ranking(scores[is_counted], scores[true_positives], len(self.identities)).ap

    def compute_coco_ap(self) -> float:
        """Return COCO's AP over IoU 0.5 to 0.95, for people of any size."""
        if not len(self.pairs.iou):
            return 0.0
        evaluation = _CocoEvaluation(self)
        with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            evaluation.evaluate()
            evaluation.accumulate()
        return float(evaluation.eval["precision"].mean())


class _CocoEvaluation(COCOeval):  # type: ignore[misc]  # pycocotools has no type stubs
    """`COCOeval` with vectorised matching.

    pycocotools matches boxes one at a time, which would dominate the time of `score`. This matches
    all frames at once and presents them as a single image.
    """

    def __init__(self, evaluator: DetectionEvaluator) -> None:
        empty = COCO()
        empty.dataset = {"categories": [], "annotations": []}
        super().__init__(empty, empty, "bbox")
        self.evaluator = evaluator
        self.params.imgIds = [0]
        self.params.catIds = [0]
        self.params.areaRng = [[0, np.inf]]
        self.params.maxDets = [len(evaluator.results.people)]

    def evaluateImg(self, *_: object) -> dict[str, Any]:  # noqa: N802
        evaluator = self.evaluator
        frames, scores = evaluator.results.frame, evaluator.results.people.scores
        order = np.lexsort((-scores, frames))
        counted = order[_get_rank_in_group(frames) < COCO_MAX_DETECTIONS]
        is_matched = self._match_greedily(ranks=order.argsort())[:, counted]
        is_in_crowd = evaluator.crowd_overlap[counted] >= self.params.iouThrs[:, None]
        return {
            "dtScores": scores[counted],
            "dtMatches": is_matched,
            "dtIgnore": is_in_crowd & ~is_matched,
            "gtIgnore": np.zeros(len(evaluator.identities)),
        }

    def _match_greedily(self, ranks: IntArray) -> BoolArray:
        """Match detections in the order of `ranks` (N,) to their best unmatched ground truth.

        Returns:
            Whether each detection is matched at each IoU threshold, of shape (T, N).
        """
        gt_indices, detection_indices, iou = self.evaluator.pairs
        thresholds = self.params.iouThrs[:, None]
        order = np.lexsort((-gt_indices, -iou, ranks[detection_indices]))
        gt_matched = np.zeros((len(thresholds), len(self.evaluator.identities)), np.bool_)
        detection_matched = np.zeros((len(thresholds), len(ranks)), np.bool_)
        steps = _get_rank_in_group(self.evaluator.results.frame[detection_indices[order]])
        for step in range(steps.max() + 1):
            rows = order[steps == step]  # at most one pair per frame
            gts, detections = gt_indices[rows], detection_indices[rows]
            is_available = ~gt_matched[:, gts] & ~detection_matched[:, detections]
            is_match = is_available & (iou[rows] >= thresholds)
            gt_matched[:, gts] |= is_match
            detection_matched[:, detections] |= is_match
        return detection_matched


def _get_rank_in_group(groups: IntArray) -> IntArray:
    """Return each item's zero-based index within its group, for sorted `groups`."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
