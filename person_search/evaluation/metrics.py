"""The aggregate metrics that `evaluate` and `score` report."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from person_search.config.options import Protocol
from person_search.data.datasets.base import PersonSearchDataset
from person_search.errors import InputError
from person_search.evaluation.cbgm import Context
from person_search.evaluation.detection_metrics import DetectionEvaluator
from person_search.evaluation.matching import drop_ignored_detections
from person_search.evaluation.results import Results
from person_search.evaluation.search_metrics import QueryMetrics, score_trials
from person_search.structures import Trial


@dataclass(frozen=True)
class SearchMetrics:
    """Retrieval metrics, as fractions.

    Attributes:
        map: Mean average precision.
        top1: The fraction of queries with a hit at rank 1.
        top5: The fraction with a hit in the top 5.
        top10: The fraction with a hit in the top 10.
        queries: The number of queries scored.
        skipped_queries: The number of queries with no positive in their gallery.
    """

    map: float
    top1: float
    top5: float
    top10: float
    queries: int
    skipped_queries: int


@dataclass(frozen=True)
class Metrics(SearchMetrics):
    """Retrieval metrics, and detection metrics over the whole test set.

    Attributes:
        recall: The fraction of ground-truth people detected at IoU 0.5.
        labelled_recall: The recall of people who have an identity.
        detection_ap: Detection AP at IoU 0.5, multiplied by recall.
        coco_ap: COCO AP over IoU 0.5 to 0.95.
    """

    recall: float
    labelled_recall: float
    detection_ap: float
    coco_ap: float


def compute_query_metrics(
    results: Results, dataset: PersonSearchDataset, trials: Sequence[Trial], protocol: Protocol
) -> dict[int, QueryMetrics]:
    """Return the metrics of each query that has a positive, by its index in the dataset."""
    valid_trials = [trial for trial in trials if trial.positives]
    results = drop_ignored_detections(results, dataset.test)
    context = Context.from_test_set(results, dataset) if protocol.context else None
    metrics = score_trials(results, valid_trials, protocol.strict_iou, context)
    return dict(zip((trial.query for trial in valid_trials), metrics, strict=True))


def compute_search_metrics(
    results: Results, dataset: PersonSearchDataset, trials: Sequence[Trial], protocol: Protocol
) -> SearchMetrics:
    """Return mAP and top-k over all detections in `results`, whatever their scores."""
    query_metrics = compute_query_metrics(results, dataset, trials, protocol)
    return aggregate_metrics(query_metrics.values(), len(trials))


def aggregate_metrics(query_metrics: Collection[QueryMetrics], query_count: int) -> SearchMetrics:
    """Average `query_metrics`, which omits those of the `query_count` queries with no positive."""
    if not query_metrics:
        raise InputError(f"None of the {query_count} queries has a positive in its gallery.")
    ap, rank, _ = np.array(list(query_metrics)).T
    top1, top5, top10 = (float((rank <= k).mean()) for k in (1, 5, 10))
    return SearchMetrics(float(ap.mean()), top1, top5, top10, len(ap), query_count - len(ap))


def compute_metrics(
    results: Results, dataset: PersonSearchDataset, trials: Sequence[Trial], protocol: Protocol
) -> Metrics:
    """Return search and detection metrics of the detections that reach `protocol.min_score`."""
    results = results.filter_by_score(protocol.min_score)
    detection = DetectionEvaluator(results, dataset.test)
    return Metrics(
        **asdict(compute_search_metrics(results, dataset, trials, protocol)),
        recall=detection.compute_recall(),
        labelled_recall=detection.compute_labelled_recall(),
        detection_ap=detection.compute_ap(),
        coco_ap=detection.compute_coco_ap(),
    )
