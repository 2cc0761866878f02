"""Studies of one model against the score threshold, the gallery size and query subsets."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from person_search.config.options import SUBSETS, GallerySize
from person_search.errors import InputError
from person_search.evaluation.detection_metrics import DetectionEvaluator
from person_search.evaluation.metrics import compute_search_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import Results
from person_search.structures import BoolArray, FloatArray, Scene, box_iou
from person_search.studies import bootstrap
from person_search.studies.bootstrap import estimate_mean
from person_search.studies.runner import EvaluationRunner, ModelEntry, PerQueryMetrics
from person_search.utils.logging import logger
from person_search.visualization.plots import SEARCH_CURVES, create_search_panels, plot_intervals
from person_search.visualization.reports import Study

type Row = dict[str, Any]

DETECTED = "detected"
GROUND_TRUTH = "ground truth"
SCORE_THRESHOLDS = (
    *(0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7),
    *(0.8, 0.85, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995),
)
SAMPLED_GALLERY_SIZES = (5, 10, 20, 50, 100, 200, 500, 1000, 2000, 4000)
BIN_EDGES = {"height": (0, 50, 100, 150, 250, np.inf), "overlap": (0, 0.01, 0.2, np.inf)}
SAME_BOX_IOU = 0.9  # a query box may be rounded differently from its annotation

RECALL_METHOD = (
    "Each row keeps the detections that score at least min_score. For a model, the last row "
    "embeds the ground-truth boxes instead, which gives the accuracy with a perfect detector."
)
SAMPLED_GALLERY_METHOD = (
    "Each query's gallery keeps every positive frame and is filled with a seeded sample of the "
    "others, so a small gallery can exceed its size: mean_frames is the number searched."
)
FIXED_GALLERY_METHOD = "The galleries are those that the benchmark defines."
SUBSETS_METHOD = (
    "Queries are grouped by their box: its height in pixels, its largest IoU with another person, "
    f"and its camera. Recall is over all test people in the same group. {bootstrap.METHOD}"
)


def sweep_score_threshold(runner: EvaluationRunner, entry: ModelEntry) -> Study:
    """Measure search accuracy against detector recall, by varying `min_score`."""
    dataset, protocol = runner.dataset, runner.protocol
    detected, embedded = runner.run_inference(entry)

    def compute_row(boxes: str, min_score: float | None, results: Results) -> Row:
        detection = DetectionEvaluator(results, dataset.test)
        return {
            "boxes": boxes,
            "min_score": min_score,
            "detections": len(results.people),
            "recall": detection.compute_recall(),
            "detection_ap": detection.compute_ap(),
            **asdict(compute_search_metrics(results, dataset, runner.trials, protocol)),
        }

    thresholds = sorted({*SCORE_THRESHOLDS, protocol.min_score})
    rows = [compute_row(DETECTED, score, detected.filter_by_score(score)) for score in thresholds]
    gt_rows = [compute_row(GROUND_TRUTH, None, results) for results in embedded]
    figure = _plot_recall(rows, gt_rows, rows[thresholds.index(protocol.min_score)])
    return Study("Search accuracy against detector recall", RECALL_METHOD, rows + gt_rows, figure)


def sweep_gallery_size(runner: EvaluationRunner, entry: ModelEntry) -> Study:
    """Measure search accuracy against the number of gallery frames."""
    dataset, protocol = runner.dataset, runner.protocol
    detected, embedded = runner.run_inference(entry)
    sizes: list[GallerySize]
    if dataset.galleries:
        sizes = [*dataset.galleries.available_sizes, "all"]
    else:
        sizes = [*(size for size in SAMPLED_GALLERY_SIZES if size < len(dataset.test) - 1), "all"]
    sources = {DETECTED: detected.filter_by_score(protocol.min_score)}
    if embedded:
        sources[GROUND_TRUTH] = embedded[0]
    rows: list[Row] = []
    for size in sizes:
        trials = build_trials(dataset, replace(protocol, gallery_size=size))
        frames = fmean(len(trial.gallery) for trial in trials if trial.positives)
        for boxes, results in sources.items():
            metrics = asdict(compute_search_metrics(results, dataset, trials, protocol))
            rows.append({"boxes": boxes, "gallery_size": size, "mean_frames": frames, **metrics})
    rows.sort(key=lambda row: row["boxes"])
    method = FIXED_GALLERY_METHOD if dataset.galleries else SAMPLED_GALLERY_METHOD
    return Study("Search accuracy against gallery size", method, rows, _plot_gallery_size(rows))


def evaluate_subsets(runner: EvaluationRunner, entry: ModelEntry) -> Study:
    """Measure mAP and recall by box height, overlap, camera and the benchmark's subsets."""
    dataset, protocol = runner.dataset, runner.protocol
    results = runner.run_inference(entry).detected.filter_by_score(protocol.min_score)
    metrics = runner.score_queries(results)
    is_detected = DetectionEvaluator(results, dataset.test).get_detected_mask()
    queries = [dataset.queries[index] for index in metrics.queries]
    query_groups = _group_boxes([(dataset.test[query.frame], query.box) for query in queries])
    gt_groups = _group_boxes([(scene, box) for scene in dataset.test for box in scene.boxes])
    rows = [_compute_subset_row("all", "", metrics, is_detected)]
    for key, mask in query_groups.items():
        if mask.any():
            group_metrics = PerQueryMetrics._make(column[mask] for column in metrics)
            group_detected = is_detected[gt_groups[key]] if key in gt_groups else is_detected[:0]
            rows.append(_compute_subset_row(*key, group_metrics, group_detected))
    for subset in SUBSETS if dataset.galleries else ():
        try:
            trials = build_trials(dataset, replace(protocol, gallery_size=None, subset=subset))
        except InputError as error:
            logger.warning("%s Skipped the %s subset.", error, subset)
            continue
        subset_metrics = runner.score_queries(results, trials)
        rows.append(_compute_subset_row("subset", subset, subset_metrics, is_detected[:0]))
    labels = [f"{row['by']} {row['group']} ({row['queries']})" for row in rows]
    figure, _ = plot_intervals(labels, rows, {"map": "mAP (%)", "recall": "detector recall (%)"})
    return Study("Search accuracy by query subset", SUBSETS_METHOD, rows, figure)


def _compute_subset_row(
    by: str, group: str, metrics: PerQueryMetrics, is_detected: BoolArray
) -> Row:
    return {
        "by": by,
        "group": group,
        "queries": len(metrics.ap),
        **estimate_mean("map", metrics.ap, metrics.identities),
        "top1": float((metrics.rank == 1).mean()),
        "recall": float(is_detected.mean()) if len(is_detected) else None,
    }


def _group_boxes(people: Sequence[tuple[Scene, FloatArray]]) -> dict[tuple[str, str], BoolArray]:
    """Map each (attribute, group name) to a mask over `people`."""
    attributes = {
        "height": np.array([box[3] - box[1] for _, box in people]),
        "overlap": np.array([_compute_max_overlap(box, scene.boxes) for scene, box in people]),
    }
    groups = {}
    for attribute, values in attributes.items():
        for low, high in pairwise(BIN_EDGES[attribute]):
            name = f"{low:g} to {high:g}" if high < np.inf else f"{low:g} and up"
            groups[attribute, name] = (low <= values) & (values < high)
    cameras = np.array([scene.camera or "" for scene, _ in people])
    if len(names := np.unique(cameras).tolist()) > 1:
        groups |= {("camera", name): cameras == name for name in names}
    return groups


def _compute_max_overlap(box: FloatArray, gt_boxes: FloatArray) -> float:
    """Return the largest IoU of `box` with `gt_boxes`, excluding its own annotation."""
    ious = np.sort(box_iou(box, gt_boxes))
    includes_box = ious.max(initial=0) >= SAME_BOX_IOU
    return float((ious[:-1] if includes_box else ious).max(initial=0))


def _plot_recall(rows: list[Row], gt_rows: list[Row], protocol_row: Row) -> Figure:
    figure, axes = create_search_panels("detector recall (%)")
    for key, label, index, color in SEARCH_CURVES:
        points = [(100 * row["recall"], 100 * row[key]) for row in rows]
        axes[index].plot(*np.transpose(points), ".-", color=color, label=label)
        for row in gt_rows:
            axes[index].axhline(100 * row[key], color=color, linestyle="--", linewidth=1)
    for panel in axes:
        label = f"score threshold {protocol_row['min_score']:g}"
        panel.axvline(100 * protocol_row["recall"], color="grey", linestyle=":", label=label)
        if gt_rows:
            panel.plot([], [], "--", color="grey", label=GROUND_TRUTH)
        panel.legend(loc="best")
    return figure


def _plot_gallery_size(rows: list[Row]) -> Figure:
    figure, axes = create_search_panels("frames in the gallery")
    for key, label, index, color in SEARCH_CURVES:
        for boxes, style, name in ((DETECTED, ".-", label), (GROUND_TRUTH, "--", None)):
            points = [(row["mean_frames"], 100 * row[key]) for row in rows if row["boxes"] == boxes]
            axes[index].plot(*np.reshape(points, (-1, 2)).T, style, color=color, label=name)
    for panel in axes:
        panel.set_xscale("log")
        panel.set_xticks(SAMPLED_GALLERY_SIZES, minor=False)
        panel.autoscale(axis="x")
        panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        if rows[-1]["boxes"] == GROUND_TRUTH:
            panel.plot([], [], "--", color="grey", label=GROUND_TRUTH)
        panel.legend(loc="best")
    return figure
