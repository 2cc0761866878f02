"""Studies that compare several models, or several detectors in front of each embedder."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from person_search.errors import InputError
from person_search.evaluation.detection_metrics import DetectionEvaluator
from person_search.evaluation.metrics import compute_metrics
from person_search.evaluation.results import Results
from person_search.inference.detectors import PrecomputedDetector
from person_search.inference.predictor import Detector, JointPredictor, TwoStepPredictor
from person_search.studies import bootstrap
from person_search.studies.bootstrap import estimate_gain, estimate_mean
from person_search.studies.runner import EvaluationRunner, ModelEntry
from person_search.studies.sweeps import GROUND_TRUTH, SCORE_THRESHOLDS
from person_search.studies.throughput import TIMED_FRAME_COUNT, FrameTimer, find_pareto_front
from person_search.visualization.plots import create_panels, plot_intervals
from person_search.visualization.reports import Study

OWN_DETECTOR = "its own"
LINE_STYLES = "-", "--", "-.", ":"
MARKERS = "osD^vP*"
COMPARE_METHOD = f"Each gain is over the first row, on the same queries. {bootstrap.METHOD}"
DETECTORS_METHOD = (
    "Each detector runs once, and each embedder runs on its boxes. The curves sweep the score "
    "threshold; the table and the dots use the protocol's. Frames per second are for reading, "
    f"detection and embedding at the protocol's threshold, on up to {TIMED_FRAME_COUNT} frames. A "
    "pair is on the Pareto front if no other is both as fast and as accurate. Precomputed boxes "
    f"take no detection time, so they are not eligible. {bootstrap.METHOD}"
)

type Curve = list[tuple[float, float]]  # recall and mAP, in percent


def compare_models(runner: EvaluationRunner, entries: Sequence[ModelEntry]) -> Study:
    """Estimate each model's mAP and top-1, and their paired gains over the first model."""
    if len(entries) < 2:
        raise InputError(
            f"The compare study needs two or more models or results files as `model`, got "
            f"{len(entries)}."
        )
    baseline_results = runner.run_inference(entries[0]).detected
    baseline = runner.score_queries(baseline_results)
    rows: list[dict[str, Any]] = []
    for entry in entries:
        results = runner.run_inference(entry).detected if rows else baseline_results
        is_same_model = _are_results_equal(results, baseline_results)
        metrics = baseline if is_same_model else runner.score_queries(results)
        rows.append({"model": entry.name})
        for name, values, baseline_values in (
            ("map", metrics.ap, baseline.ap),
            ("top1", 1.0 * (metrics.rank == 1), 1.0 * (baseline.rank == 1)),
        ):
            rows[-1] |= estimate_mean(name, values, metrics.identities)
            rows[-1] |= estimate_gain(
                f"{name}_gain",
                values - baseline_values,
                metrics.identities,
                is_same_model=is_same_model,
            )
    x_labels = {"map": "mAP (%)", "map_gain": "gain in mAP", "top1_gain": "gain in top-1"}
    figure, _ = plot_intervals([entry.name for entry in entries], rows, x_labels)
    return Study("Models compared", COMPARE_METHOD, rows, figure)


def compare_detectors(
    runner: EvaluationRunner, embedders: Sequence[ModelEntry], detectors: Sequence[ModelEntry]
) -> Study:
    """Score every embedder on every detector's boxes, on its own and on the ground truth.

    Each of `detectors` is a `TwoStepPredictor`, whose own embeddings are not used.
    """
    rows: list[dict[str, Any]] = []
    curves, eligible_rows = [], []
    timer = FrameTimer(runner.dataset.test, runner.protocol.min_score)

    def add_row(detector: str, embedder: str, results: Results, seconds: float) -> dict[str, Any]:
        rows.append({"detector": detector, "embedder": embedder})
        rows[-1] |= _compute_row(runner, results, seconds)
        curves.append([] if detector == GROUND_TRUTH else _compute_curve(runner, results))
        return rows[-1]

    detections = [runner.run_inference(entry, embed_gt=False).detected for entry in detectors]
    detection_times = [timer.time_detector(_get_detector(entry)) for entry in detectors]
    for embedder in embedders:
        for detector, boxes, seconds in zip(detectors, detections, detection_times, strict=True):
            pair = _pair_with_detector(runner, embedder, detector, boxes)
            results = runner.run_inference(pair, embed_gt=False).detected
            seconds += timer.time_embedder(embedder.predictor, boxes)
            row = add_row(detector.name, embedder.name, results, seconds)
            if not isinstance(_get_detector(detector), PrecomputedDetector):
                eligible_rows.append(row)
        if isinstance(embedder.source, JointPredictor):
            results, [gt_results] = runner.run_inference(embedder)
            seconds = timer.time_predictor(embedder.predictor)
            eligible_rows.append(add_row(OWN_DETECTOR, embedder.name, results, seconds))
        else:
            gt_boxes = [scene.boxes for scene in runner.dataset.test]
            [gt_results] = runner.embed_boxes(embedder, [gt_boxes])
        add_row(GROUND_TRUTH, embedder.name, gt_results, 0)
    points = [(row["frames_per_second"], row["map"]) for row in eligible_rows]
    for row, is_on_front in zip(eligible_rows, find_pareto_front(points), strict=True):
        row["pareto_front"] = is_on_front
    return Study("Detectors against embedders", DETECTORS_METHOD, rows, _plot_curves(rows, curves))


def _get_detector(entry: ModelEntry) -> Detector:
    assert isinstance(entry.source, TwoStepPredictor)
    return entry.source.detector


def _are_results_equal(first: Results, second: Results) -> bool:
    first_arrays, second_arrays = (
        (results.frame, results.queries, *vars(results.people).values())
        for results in (first, second)
    )
    return all(map(np.array_equal, first_arrays, second_arrays, strict=True))


def _pair_with_detector(
    runner: EvaluationRunner, embedder: ModelEntry, detector: ModelEntry, detections: Results
) -> ModelEntry:
    """Return a model that embeds the `detections` which `detector` has already made."""
    frames = {}
    for frame, scene in enumerate(runner.dataset.test):
        people = detections.people[detections.get_rows(frame)]
        frames[scene.path.resolve()] = people.boxes, people.scores
    pair = TwoStepPredictor(PrecomputedDetector(detector.fingerprint, frames), embedder.predictor)
    pair.weighted &= _get_detector(detector).probabilities
    name = f"{embedder.name} on the boxes of {detector.name}"
    return ModelEntry(name, pair, f"{embedder.fingerprint} at {detector.fingerprint}")


def _compute_row(runner: EvaluationRunner, results: Results, seconds: float) -> dict[str, Any]:
    metrics = asdict(compute_metrics(results, runner.dataset, runner.trials, runner.protocol))
    per_query = runner.score_queries(results)
    return {
        **{key: metrics[key] for key in ("detection_ap", "recall")},
        **estimate_mean("map", per_query.ap, per_query.identities),
        **{key: metrics[key] for key in ("top1", "top5", "top10")},
        "frames_per_second": 1 / seconds if seconds else None,
        "pareto_front": None,
    }


def _compute_curve(runner: EvaluationRunner, results: Results) -> Curve:
    curve = []
    for min_score in SCORE_THRESHOLDS:
        kept = results.filter_by_score(min_score)
        recall = DetectionEvaluator(kept, runner.dataset.test).compute_recall()
        mean_ap = float(runner.score_queries(kept, min_score=min_score).ap.mean())
        curve.append((100 * recall, 100 * mean_ap))
    return curve


def _plot_curves(rows: list[dict[str, Any]], curves: list[Curve]) -> Figure:
    """Draw one panel per embedder, with its ground-truth mAP as a line, and the Pareto front."""
    embedders = list(dict.fromkeys(row["embedder"] for row in rows))
    detectors = list(dict.fromkeys(row["detector"] for row in rows))
    front_rows = [row for row in rows if row["pareto_front"] is not None]
    panel_count = len(embedders) + bool(front_rows)
    figure, axes = create_panels(
        panel_count, columns=2 if panel_count == 4 else min(3, panel_count)
    )
    if front_rows:
        _plot_pareto_front(axes.pop(), front_rows, detectors, embedders)
    for row, curve in zip(rows, curves, strict=True):
        panel, index = axes[embedders.index(row["embedder"])], detectors.index(row["detector"])
        if row["detector"] == GROUND_TRUTH:
            panel.axhline(100 * row["map"], color="grey", linestyle="--", label=GROUND_TRUTH)
            continue
        color, line_style = f"C{index}", LINE_STYLES[index % len(LINE_STYLES)]
        panel.plot(*np.transpose(curve), color=color, linestyle=line_style, label=row["detector"])
        panel.plot(100 * row["recall"], 100 * row["map"], "o", color=color)
    for panel, embedder in zip(axes, embedders, strict=True):
        panel.set(title=embedder, xlabel="detector recall (%)", ylabel="mAP (%)")
        panel.set(xlim=(0, 102), ylim=(0, 102))
        panel.legend(loc="best")
    return figure


def _plot_pareto_front(
    panel: Axes, rows: list[dict[str, Any]], detectors: list[str], embedders: list[str]
) -> None:
    """Plot mAP against speed. A pair's colour is its detector's, and its marker its embedder's."""
    markers = dict(zip(embedders, cycle(MARKERS), strict=False))
    for row in rows:
        color, marker = f"C{detectors.index(row['detector'])}", markers[row["embedder"]]
        panel.plot(row["frames_per_second"], 100 * row["map"], marker, color=color)
    for embedder, marker in markers.items():
        panel.plot([], [], marker, color="grey", label=embedder)
    front = sorted(
        (row["frames_per_second"], 100 * row["map"]) for row in rows if row["pareto_front"]
    )
    panel.step(*np.transpose(front), where="pre", color="black", zorder=1, label="Pareto front")
    panel.set(xlabel="frames per second", ylabel="mAP (%)", xscale="log", ylim=(0, 102))
    panel.set_title("accuracy against speed")
    # The default labels of a logarithmic axis are mathtext, which `encode_figure` turns off.
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.xaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.legend(loc="best")
