"""CMC and mAP on crops."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from person_search.config.options import Protocol
from person_search.data.datasets.base import (
    PersonSearchDataset,
    get_camera_indices,
    group_boxes_by_identity,
)
from person_search.errors import InputError
from person_search.evaluation.metrics import SearchMetrics, aggregate_metrics
from person_search.evaluation.results import Results
from person_search.evaluation.search_metrics import QueryMetrics, iter_dot_products, score_ranking
from person_search.structures import BoolArray, FloatArray


class Ranking(NamedTuple):
    """One query against G gallery crops. Excluded crops have a similarity of -inf."""

    similarities: FloatArray  # (G,)
    is_positive: BoolArray  # (G,)


def check_crop_protocol(dataset: PersonSearchDataset, protocol: Protocol) -> None:
    """Raise `InputError` unless `dataset` can be scored on crops under `protocol`."""
    defaults = asdict(Protocol(crops=protocol.crops, rerank=protocol.rerank))
    for name, value in asdict(protocol).items():
        if value != defaults[name]:
            raise InputError(f"`{name}={value!r}` does not apply to crops. Only `rerank` does.")
    if not dataset.queries or not get_gallery_frames(dataset):
        raise InputError(f"{dataset.root} has no queries or no gallery. Scoring requires both.")


def get_gallery_frames(dataset: PersonSearchDataset) -> list[int]:
    """Return the indices of the test scenes whose ground-truth boxes are the gallery crops."""
    query_frames = {query.frame for query in dataset.queries} if dataset.is_crop_dataset else set()
    return [
        frame
        for frame, scene in enumerate(dataset.test)
        if len(scene.boxes) and frame not in query_frames
    ]


def select_gallery(results: Results, dataset: PersonSearchDataset) -> Results:
    """Remove the embeddings of junk and query crops, which another program may have stored."""
    frames = get_gallery_frames(dataset)
    for frame in frames:
        scene, rows = dataset.test[frame], results.get_rows(frame)
        if (row_count := rows.stop - rows.start) != len(scene.boxes):
            raise InputError(
                f"The results have {row_count} embeddings for {scene.name}, which has "
                f"{len(scene.boxes)} ground-truth boxes. Scoring crops requires one per box, in "
                "the annotations' order."
            )
    return results.select(np.isin(results.frame, frames))


def iter_rankings(
    gallery: Results, dataset: PersonSearchDataset, *, rerank: bool
) -> Iterator[Ranking]:
    """Yield each query's ranking, excluding crops with both its identity and its camera.

    If no identity appears in two cameras, only the crops from the query's frame are excluded.
    """
    identities = np.concatenate(
        [dataset.test[frame].identities for frame in get_gallery_frames(dataset)]
    )
    cameras = get_camera_indices(dataset.test)
    gallery_cameras = cameras[gallery.frame]
    is_multi_camera = any(
        len(set(cameras[list(frames)])) > 1
        for frames in group_boxes_by_identity(dataset.test).values()
    )
    from person_search.evaluation.reranking import iter_reranked_similarities  # slow to import

    iter_similarities = iter_reranked_similarities if rerank else iter_dot_products
    rows = iter_similarities(gallery.queries, gallery.people.embeddings)
    for query, similarities in zip(dataset.queries, rows, strict=True):
        is_same_identity = identities == query.identity
        if is_multi_camera:
            is_excluded = is_same_identity & (gallery_cameras == cameras[query.frame])
        else:
            is_excluded = gallery.frame == query.frame
        similarities[is_excluded] = -np.inf
        yield Ranking(similarities, is_same_identity & ~is_excluded)


def score_rankings(rankings: Iterable[Ranking]) -> dict[int, QueryMetrics]:
    """Return the metrics of each query that has a positive, by its index in the dataset."""
    return {
        index: score_ranking(similarities, similarities[is_positive], int(is_positive.sum()))
        for index, (similarities, is_positive) in enumerate(rankings)
        if is_positive.any()
    }


def compute_reid_metrics(
    results: Results, dataset: PersonSearchDataset, protocol: Protocol
) -> SearchMetrics:
    """Return mAP and CMC from one embedding per ground-truth box."""
    rankings = iter_rankings(select_gallery(results, dataset), dataset, rerank=protocol.rerank)
    return aggregate_metrics(score_rankings(rankings).values(), len(dataset.queries))
