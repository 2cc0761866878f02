"""Per-query average precision and rank in a gallery of detections."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from person_search.evaluation.cbgm import Context
from person_search.evaluation.matching import MATCH_IOU, get_required_iou
from person_search.evaluation.results import Results
from person_search.structures import FloatArray, Trial, box_iou

QUERY_CHUNK_SIZE = 256  # bounds the size of the similarity matrix


class QueryMetrics(NamedTuple):
    ap: float
    rank: float  # one-based rank of the first hit, or infinity
    recall: float  # fraction of the positives that were hit


def score_trials(
    results: Results, trials: Sequence[Trial], strict_iou: bool, context: Context | None = None
) -> list[QueryMetrics]:
    """Rank each trial's gallery by dot product, after context matching if `context` is given."""
    metrics = []
    queries = results.queries[[trial.query for trial in trials]]
    products = iter_dot_products(queries, results.people.embeddings)
    for trial, similarities in zip(trials, products, strict=True):
        in_gallery = np.zeros(len(results.frames), np.bool_)
        in_gallery[trial.gallery] = True
        if context:
            gallery_rows = np.flatnonzero(in_gallery[results.frame])
            context.rescore(similarities, trial.query, results, gallery_rows)
        hits = _find_hit_similarities(results, trial, similarities, strict_iou)
        # Detections below the last hit, which are most of the gallery, do not affect AP.
        rows = np.flatnonzero(similarities >= hits.min(initial=np.inf))
        candidates = similarities[rows[in_gallery[results.frame[rows]]]]
        metrics.append(score_ranking(candidates, hits, trial.positives))
    return metrics


def score_ranking(similarities: FloatArray, hits: FloatArray, positive_count: int) -> QueryMetrics:
    """Score one ranking from all its `similarities` (N,) and those of its `hits` (H,).

    AP equals scikit-learn's, ties included, times H / `positive_count`. It is computed by counting
    the detections at or above each hit. A miss that ties with the first hit ranks before it, so
    the result is independent of the detections' order.
    """
    if not len(hits):
        return QueryMetrics(0.0, np.inf, 0.0)
    hits = np.sort(hits)
    ranked = np.sort(similarities[similarities >= hits[0]])
    detections_above = len(ranked) - ranked.searchsorted(hits)
    hits_above = len(hits) - hits.searchsorted(hits)
    ap = (hits_above / detections_above).sum() / positive_count
    rank = detections_above[-1] - hits_above[-1] + 1
    return QueryMetrics(float(ap), float(rank), len(hits) / positive_count)


def iter_dot_products(queries: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """Yield the dot products (N,) of each of `queries` (Q, D) with `gallery` (N, D)."""
    for start in range(0, len(queries), QUERY_CHUNK_SIZE):
        yield from queries[start : start + QUERY_CHUNK_SIZE] @ gallery.T


def _find_hit_similarities(
    results: Results, trial: Trial, similarities: FloatArray, strict_iou: bool
) -> FloatArray:
    """Return, for each detected positive, the highest similarity among its detections."""
    gt_boxes = np.array(list(trial.targets.values()))
    gt_indices, rows = results.find_detections(np.array(list(trial.targets)))
    min_iou = MATCH_IOU if strict_iou else get_required_iou(gt_boxes)[gt_indices]
    is_hit = box_iou(results.people.boxes[rows], gt_boxes[gt_indices]) >= min_iou
    best = np.full(len(gt_boxes), -np.inf, similarities.dtype)
    np.maximum.at(best, gt_indices[is_hit], similarities[rows[is_hit]])
    return best[best > -np.inf]
