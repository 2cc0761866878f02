from pathlib import Path

import numpy as np
import pytest
from index_contents import assert_same_matches
from synthetic_video import create_model

from person_search import Filter, Index, People
from person_search.retrieval import simhash
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.index import IndexSettings
from person_search.retrieval.indexer import open_for_writing, remove_files
from person_search.retrieval.search import SearchRequest, search_index
from person_search.retrieval.tracker import Track
from person_search.structures import l2_normalize


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(simhash, "SHARD_SIZE", 16)


def write_index(directory, embeddings):
    """Store `embeddings` (sources, people, D), with one image per source."""
    with (
        open_for_writing(directory, IndexSettings("histogram", False, 2, 0.5)) as index,
        index.transaction(),
    ):
        for number, rows in enumerate(embeddings):
            people = People(np.zeros((len(rows), 4)), np.ones(len(rows)), rows.astype(np.float32))
            tracks = [Track(row, None, None) for row in range(len(rows))]
            frame = FrameDetections("", None, people, tracks, [b""] * len(rows))
            index.add_frame(index.add_source(directory / f"{number}.jpg").id, frame)


def get_similarities(index, query, top_k):
    request = SearchRequest(query.astype(np.float32), top_k, weighted=False)
    return [match.similarity for match, _, _ in search_index(request, index, Filter(), 0.5)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top": 2},
        {"context": True},
        {"min_score": 0.8},
        {"where": Filter(source=["*.mkv"])},
        {"where": Filter(after=2.2, before=9)},
    ],
)
@pytest.mark.parametrize("weighting", [False, True])
def test_index_gives_the_same_matches_as_its_footage(index_directory, options, weighting):
    model, footage = create_model(weighting=weighting), index_directory.with_name("footage")
    actual, expected = (
        model.search(footage / "yard.mkv", gallery, time=3, person=2, **options)
        for gallery in (index_directory, footage)
    )
    assert_same_matches(actual, expected)


def test_search_index_finds_the_exact_top_k_from_few_embeddings(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(rng.normal(size=(300, 1, 24)) + rng.normal(0, 0.5, (300, 10, 24)))
    write_index(tmp_path, embeddings)
    batch_sizes, read_embeddings = [], Index.read_embeddings
    monkeypatch.setattr(
        Index,
        "read_embeddings",
        lambda index, ids: batch_sizes.append(len(ids)) or read_embeddings(index, ids),
    )

    with Index(tmp_path) as index:
        actual = get_similarities(index, embeddings[0, 0], 100)

    expected = np.sort((embeddings @ embeddings[0, 0]).ravel())[::-1][:100]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert sum(batch_sizes) < 1000


@pytest.mark.parametrize("seed", range(8))
def test_search_index_equals_brute_force_after_removals(tmp_path, seed):
    rng = np.random.default_rng(seed)
    embeddings = l2_normalize(rng.normal(size=(30, 4, 64)) + rng.normal(size=64)).astype("f2")
    removed = rng.permutation(30)[:8]
    query = embeddings[removed[0], 0].astype(np.float32)
    write_index(tmp_path, embeddings)

    with Index(tmp_path) as reader:
        get_similarities(reader, query, 10)  # caches the shards
        with open_for_writing(tmp_path) as writer:
            remove_files(writer, [Path(tmp_path, f"{number}.jpg") for number in removed])
        actual = get_similarities(reader, query, 10)

    expected = np.delete(embeddings, removed, 0).astype(np.float32).reshape(-1, 64) @ query
    assert actual == pytest.approx(np.sort(expected)[::-1][:10])
