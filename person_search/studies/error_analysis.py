"""Decomposition of the lost mAP by error type, and sensitivity to box misalignment."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.random import Generator

from person_search.evaluation.matching import (
    MATCH_IOU,
    argmax_by_group,
    drop_ignored_detections,
    find_overlapping_pairs,
    get_required_iou,
    match_mutual_best,
)
from person_search.evaluation.results import Results
from person_search.structures import (
    BoolArray,
    FloatArray,
    ImageArray,
    Scene,
    box_iou,
    clip_boxes,
)
from person_search.studies import bootstrap
from person_search.studies.bootstrap import estimate_mean
from person_search.studies.runner import EvaluationRunner, ModelEntry, PerQueryMetrics
from person_search.visualization.drawing import draw_query_ranking, make_grid
from person_search.visualization.plots import plot_intervals
from person_search.visualization.reports import Study

MIN_LOCALIZATION_IOU = 0.1  # below this a detection is background, not a localisation error
JITTER_IOUS = 0.9, 0.8, 0.7, 0.6, 0.5
WORST_QUERY_COUNT = 8
TOP_K = 10
# The values of the table's "error" column.
ERROR_TYPES = "badly placed boxes", "missed people", "false alarms", "wrong identities"
METHOD = (
    "The loss of each error type is the mAP gained by correcting it, in this order. Mislocalised "
    "boxes are replaced by their ground truth. Missed people are assumed to rank as the detected "
    "ones do. False positives and duplicates are removed. The remainder is identity confusion. "
    "Then the gallery's ground-truth boxes are jittered to a given IoU and embedded again, and "
    f"each still counts as a detection of its person. {bootstrap.METHOD}"
)


def analyze_errors(runner: EvaluationRunner, entry: ModelEntry) -> Study:
    """Attribute the lost mAP to error types, and draw the rankings of the worst queries."""
    results, embedded = runner.run_inference(entry)
    results = results.filter_by_score(runner.protocol.min_score)
    metrics = runner.score_queries(results)
    rows: list[dict[str, Any]] = [
        {"error": error_type, **estimate_mean("lost_map", lost_ap, metrics.identities)}
        for error_type, lost_ap in decompose_lost_ap(runner, results, metrics).items()
    ]
    jitter_rows = _sweep_jitter(runner, entry, embedded[0]) if embedded else []
    images = {}
    if all(scene.path.is_file() for scene in runner.dataset.test):
        images["worst-queries"] = _draw_worst_queries(runner, results, metrics)
    figure = _plot_errors(rows, jitter_rows)
    return Study("Lost mAP by error type", METHOD, rows + jitter_rows, figure, images)


def decompose_lost_ap(
    runner: EvaluationRunner, results: Results, metrics: PerQueryMetrics
) -> dict[str, FloatArray]:
    """Return each query's lost AP (Q,) by error type. The terms sum to 1 - AP."""
    corrected, is_true_positive = _correct_localization(
        results, runner.dataset.test, runner.protocol.strict_iou
    )
    localized = runner.score_queries(corrected)
    without_false_positives = runner.score_queries(corrected.select(is_true_positive))
    stages = (
        metrics.ap,
        localized.ap,
        _get_ap_at_full_recall(localized),
        _get_ap_at_full_recall(without_false_positives),
    )
    return dict(zip(ERROR_TYPES, np.diff(stages, axis=0, append=1), strict=True))


def jitter_boxes(boxes: FloatArray, iou: float, rng: Generator) -> FloatArray:
    """Move the sides of `boxes` (N, 4) in a random direction until each has the given `iou`."""
    direction = rng.normal(size=boxes.shape)
    direction *= np.tile(boxes[:, 2:] - boxes[:, :2], 2) / abs(direction).max(1, keepdims=True)
    candidates = clip_boxes(boxes + np.linspace(0, 1, 200)[:, None, None] * direction, 2**16, 2**16)
    best = abs(box_iou(candidates, boxes) - iou).argmin(0)
    return np.asarray(candidates[best, np.arange(len(boxes))], np.float32)


def _get_ap_at_full_recall(metrics: PerQueryMetrics) -> FloatArray:
    ap = np.divide(metrics.ap, metrics.recall, np.ones_like(metrics.ap), where=metrics.recall > 0)
    return np.asarray(ap)


def _correct_localization(
    results: Results, scenes: Sequence[Scene], strict_iou: bool
) -> tuple[Results, BoolArray]:
    """Replace mislocalised boxes by their ground truth.

    Returns:
        The corrected results, and which detections (N,) are then some person's best.
    """
    gt_boxes = np.concatenate([scene.boxes for scene in scenes])
    pairs = find_overlapping_pairs(results, scenes, MIN_LOCALIZATION_IOU)
    min_iou = MATCH_IOU if strict_iou else get_required_iou(gt_boxes)[pairs.gt_indices]
    hits = pairs.select(pairs.iou >= min_iou)
    is_true_positive = np.zeros(len(results.people), np.bool_)
    is_true_positive[hits.detection_indices[argmax_by_group(hits.gt_indices, hits.iou)]] = True
    is_matched = np.isin(pairs.gt_indices, hits.gt_indices)
    is_matched |= np.isin(pairs.detection_indices, hits.detection_indices)
    mislocalized = match_mutual_best(pairs.select(~is_matched))
    boxes = results.people.boxes.copy()
    boxes[mislocalized.detection_indices] = gt_boxes[mislocalized.gt_indices]
    is_true_positive[mislocalized.detection_indices] = True
    return replace(results, people=replace(results.people, boxes=boxes)), is_true_positive


def _sweep_jitter(
    runner: EvaluationRunner, entry: ModelEntry, gt_results: Results
) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    box_sets = [
        [jitter_boxes(scene.boxes, iou, rng) for scene in runner.dataset.test]
        for iou in JITTER_IOUS
    ]
    jittered = gt_results, *runner.embed_boxes(entry, box_sets)
    rows = []
    for iou, results in zip((1.0, *JITTER_IOUS), jittered, strict=True):
        people = replace(gt_results.people, embeddings=results.people.embeddings)
        metrics = runner.score_queries(replace(gt_results, people=people))
        estimate = estimate_mean("map", metrics.ap, metrics.identities)
        rows.append({"error": "jitter", "iou": iou, **estimate})
    return rows


def _draw_worst_queries(
    runner: EvaluationRunner, results: Results, metrics: PerQueryMetrics
) -> ImageArray:
    """Draw the top matches of the lowest-AP queries, with at most one query per identity."""
    dataset, trials = runner.dataset, {trial.query: trial for trial in runner.trials}
    results = drop_ignored_detections(results, dataset.test)
    worst_queries: dict[int, int] = {}
    for index in metrics.queries[metrics.ap.argsort(kind="stable")].tolist():
        worst_queries.setdefault(dataset.queries[index].identity, index)
    images = []
    for index in list(worst_queries.values())[:WORST_QUERY_COUNT]:
        _, rows = results.find_detections(trials[index].gallery)
        rows = rows[np.argsort(-results.people.embeddings[rows] @ results.queries[index])[:TOP_K]]
        targets = [trials[index].targets.get(frame) for frame in results.frame[rows].tolist()]
        is_positive = [
            target is not None and bool(box_iou(box, target) >= get_required_iou(target))
            for box, target in zip(results.people.boxes[rows], targets, strict=True)
        ]
        images.append(draw_query_ranking(dataset, index, results, rows, is_positive))
    return make_grid(images, columns=1)


def _plot_errors(rows: list[dict[str, Any]], jitter_rows: list[dict[str, Any]]) -> Figure:
    labels = [row["error"] for row in rows]
    figure, extra_panels = plot_intervals(
        labels, rows, {"lost_map": "lost mAP"}, extra_panel=bool(jitter_rows)
    )
    for panel in extra_panels:
        keys = "iou", "map", "map_low", "map_high"
        iou, mean, low, high = np.array([[row[key] for key in keys] for row in jitter_rows]).T
        panel.plot(iou, 100 * mean, ".-")
        panel.fill_between(iou, 100 * low, 100 * high, alpha=0.15)
        panel.set(xlabel="IoU of jittered ground-truth boxes", ylabel="mAP (%)")
    return figure
