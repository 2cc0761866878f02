"""k-reciprocal re-ranking (Zhong et al., 2017), on sparse matrices for linear memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array

from person_search.evaluation.search_metrics import iter_dot_products
from person_search.structures import FloatArray, IntArray, l2_normalize

# The paper's k1, k2 and lambda for Market-1501.
K1 = 20
K2 = 6
ORIGINAL_WEIGHT = 0.3

type Sparse = Any  # scipy has no type stubs


def iter_reranked_similarities(queries: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """Yield 1 - re-ranked distance (G,) from each of `queries` (Q, D) to `gallery` (G, D)."""
    embeddings = l2_normalize(np.concatenate([queries, gallery]))
    nearest, max_distances = _find_neighbours(embeddings)
    features = _encode_sets(embeddings, _expand_reciprocal_sets(nearest), max_distances)
    features = (_build_adjacency(nearest[:, :K2]) @ features / min(K2, len(embeddings))).tocsr()
    by_neighbour = features[len(queries) :].tocsc()
    cosines = iter_dot_products(embeddings[: len(queries)], embeddings[len(queries) :])
    for query, cosine in enumerate(cosines):
        span = slice(*features.indptr[query : query + 2])
        shared = by_neighbour[:, features.indices[span]].tocoo()
        overlap = np.bincount(
            shared.row, np.minimum(shared.data, features.data[span][shared.col]), len(gallery)
        )
        jaccard = 1 - overlap / (2 - overlap)
        yield (
            1
            - (1 - ORIGINAL_WEIGHT) * jaccard
            - ORIGINAL_WEIGHT * (1 - cosine) / max_distances[query]
        )


def _find_neighbours(embeddings: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return each vector's neighbours (N, K1 + 1), itself first, and largest distance (N,)."""
    count = min(K1 + 1, len(embeddings))
    nearest, max_distances = np.empty((len(embeddings), count), np.int64), np.empty(len(embeddings))
    for row, cosines in enumerate(iter_dot_products(embeddings, embeddings)):
        max_distances[row], cosines[row] = max(1 - float(cosines.min()), 1e-12), np.inf
        best = np.argpartition(cosines, -count)[-count:]
        nearest[row] = best[np.argsort(-cosines[best], kind="stable")]
    return nearest, max_distances


def _build_adjacency(lists: IntArray) -> Sparse:
    """Return the adjacency matrix (N, N) of the neighbour `lists` (N, K)."""
    starts = np.arange(0, lists.size + 1, lists.shape[1])
    return csr_array((np.ones(lists.size), lists.ravel(), starts), shape=(len(lists),) * 2)


def _expand_reciprocal_sets(nearest: IntArray) -> Sparse:
    """Return the k1-reciprocal sets, expanded by the k1/2 sets that overlap them by over 2/3."""
    full, half = (
        (adjacency * adjacency.T).tocsr()
        for adjacency in map(_build_adjacency, (nearest, nearest[:, : K1 // 2 + 1]))
    )
    accepted = ((full @ half.T) * full).tocsr()
    accepted.data = (3 * accepted.data > 2 * half.sum(1)[accepted.indices]).astype(float)
    return ((full + accepted @ half) > 0).tocsr()


def _encode_sets(embeddings: FloatArray, sets: Sparse, max_distances: FloatArray) -> Sparse:
    """Return the k-reciprocal features: Gaussian weights over each set, which sum to 1."""
    features = sets.astype(float)
    for row, vector in enumerate(embeddings):
        span = slice(*features.indptr[row : row + 2])
        features.data[span] = np.exp(
            (embeddings[features.indices[span]] @ vector - 1) / max_distances[row]
        )
    return diags_array(1 / features.sum(1)) @ features
