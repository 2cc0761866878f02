import hashlib

import numpy as np
import pytest

from person_search.retrieval.simhash import SimilarityBounds, compute_codes
from person_search.structures import l2_normalize


@pytest.mark.parametrize("dim", [24, 768, 1024, 1536])
@pytest.mark.parametrize("sparse", [False, True])
def test_similarity_bounds_are_tight_and_rarely_violated(dim, sparse):
    noise = np.random.default_rng(0).standard_normal((3001, dim), np.float32)
    query, *others = l2_normalize((noise - 1).clip(min=0) + 1e-3 if sparse else noise)
    embeddings = l2_normalize(others + np.linspace(0, 2, 3000, dtype="f4")[:, None] ** 2 * query)
    bounds, codes, cosines = SimilarityBounds(query), compute_codes(embeddings), embeddings @ query

    for actual, max_mean_excess in (
        (bounds.compute_hamming_bounds(codes.T), 0.15),
        (bounds.compute_asymmetric_bounds(codes), 0.1),
    ):
        assert np.mean(actual < cosines) < 0.005
        assert np.mean(actual - cosines) < max_mean_excess


def test_codes_match_those_in_stored_indexes():
    assert hashlib.sha256(compute_codes(np.eye(256)).tobytes()).hexdigest()[:12] == "2aac9e292e72"
