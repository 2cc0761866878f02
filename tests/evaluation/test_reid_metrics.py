from pathlib import Path

import numpy as np
import pytest
from scipy.io import loadmat
from sklearn.metrics import average_precision_score

from person_search import People, Protocol
from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.data.datasets.registry import load_dataset
from person_search.evaluation.reid_metrics import (
    compute_reid_metrics,
    iter_rankings,
    select_gallery,
)
from person_search.evaluation.reranking import iter_reranked_similarities
from person_search.evaluation.results import Results
from person_search.structures import Query, l2_normalize

BOX = np.float32([[0, 0, 9, 9]])


def make_results(dataset, vectors):
    """Return results with one embedding per test image, including junk and queries."""
    people = People(BOX.repeat(len(vectors), 0), np.ones(len(vectors)), vectors)
    queries = vectors[[query.frame for query in dataset.queries]]
    return Results([scene.name for scene in dataset.test], np.arange(len(vectors)), people, queries)


@pytest.mark.parametrize("cameras", [3, 1])
def test_reid_metrics_match_reference_loop(cameras):
    rng = np.random.default_rng(0)
    ids, cams = rng.integers(-1, 25, 120), rng.integers(cameras, size=120)
    ids[:20] = range(1, 21)
    vectors = (rng.normal(size=(26, 6))[ids] + rng.normal(size=(120, 6))).round()  # with ties
    test = [
        make_scene(f"{index}", Path(), BOX[: int(id_ >= 0)], [id_] * int(id_ >= 0), str(camera))
        for index, (id_, camera) in enumerate(zip(ids, cams, strict=True))
    ]
    dataset = PersonSearchDataset(
        Path(), "", [], test, [Query(index, BOX[0], ids[index]) for index in range(20)], None, True
    )
    aps, ranks = [], []
    for query in range(20):
        is_excluded = (ids == ids[query]) & (cams == cams[query]) & (cameras > 1)
        kept = [index for index in range(20, 120) if ids[index] != -1 and not is_excluded[index]]
        is_positive, similarity = ids[kept] == ids[query], vectors[kept] @ vectors[query]
        if is_positive.any():
            aps.append(average_precision_score(is_positive, similarity))
            ranks.append(1 + (similarity[~is_positive] >= similarity[is_positive].max()).sum())

    actual = compute_reid_metrics(make_results(dataset, vectors), dataset, Protocol())

    assert (actual.queries, actual.skipped_queries) == (len(aps), 20 - len(aps))
    expected = np.mean(aps), *(np.mean(np.array(ranks) <= k) for k in (1, 5, 10))
    assert (actual.map, actual.top1, actual.top5, actual.top10) == pytest.approx(expected)


def test_rankings_match_market1501_good_and_junk_lists(real_data):
    root = real_data("Market-1501-v15.09.15")
    dataset = load_dataset(root)
    gallery = select_gallery(make_results(dataset, np.zeros((len(dataset.test), 1))), dataset)
    numbers = gallery.frame - len(dataset.queries) + 1  # the lists count the gallery's files from 1
    mismatch_count = 0
    for query, ranking in zip(
        dataset.queries, iter_rankings(gallery, dataset, rerank=False), strict=True
    ):
        stem = dataset.test[query.frame].path.name.split(".")[0]
        good, junk = (
            set(loadmat(root / f"gt_query/{stem}_{kind}.mat")[f"{kind}_index"].flat)
            for kind in ("good", "junk")
        )
        assert set(numbers[ranking.is_positive]) == good
        mismatch_count += set(numbers[np.isinf(ranking.similarities)]) != junk
    assert (len(dataset.train), len(dataset.queries), len(numbers), mismatch_count) == (
        12936,
        3368,
        15913,
        13,
    )


@pytest.mark.parametrize("count", [90, 5])
def test_reranking_matches_dense_reference(count):
    rng = np.random.default_rng(0)
    vectors = l2_normalize(
        rng.normal(size=(9, 8))[np.arange(count) % 9] + rng.normal(size=(count, 8))
    )
    distance = 2 - 2 * vectors @ vectors.T
    distance /= distance.max(1, keepdims=True)
    order = distance.argsort(1)

    def get_reciprocal_set(point, k):
        return {other for other in order[point, : k + 1] if point in order[other, : k + 1]}

    features = np.zeros((count, count))
    for point in range(count):
        members = get_reciprocal_set(point, 20)
        half_sets = [get_reciprocal_set(other, 10) for other in members]
        expanded = list(
            members.union(
                *(subset for subset in half_sets if 3 * len(subset & members) > 2 * len(subset))
            )
        )
        features[point, expanded] = np.exp(-distance[point, expanded])
    features = (features / features.sum(1, keepdims=True))[order[:, :6]].mean(1)
    pairs = features[:3, None], features[None, 3:]
    jaccard = 1 - np.minimum(*pairs).sum(2) / np.maximum(*pairs).sum(2)

    actual = list(iter_reranked_similarities(vectors[:3], vectors[3:]))

    np.testing.assert_allclose(actual, 1 - 0.7 * jaccard - 0.3 * distance[:3, 3:], atol=1e-9)
