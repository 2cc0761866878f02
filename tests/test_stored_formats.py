"""Files in every stored format version still open."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import person_search

ARCHIVES = sorted((Path(__file__).parent / "fixtures").glob("format-*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def archive(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    with tarfile.open(request.param) as file:
        file.extractall(directory, filter="data")
    return directory


@pytest.fixture
def expected(archive):
    return json.loads((archive / "expected.json").read_bytes())


def test_stored_results_give_same_metrics(archive, expected):
    metrics = person_search.score(archive / "results.npz", archive / "data")
    assert asdict(metrics) == pytest.approx(expected["metrics"])


def test_stored_weights_and_index_give_same_embeddings_and_matches(archive, expected):
    model = person_search.load(
        archive / "index", detector=archive / "data", device="cpu", precision="fp32"
    )
    model.evaluate(archive / "data", save_results=archive / "recomputed.npz")
    with (
        np.load(archive / "results.npz") as stored,
        np.load(archive / "recomputed.npz") as recomputed,
    ):
        np.testing.assert_allclose(recomputed["embeddings"], stored["embeddings"], atol=1e-4)

    matches = model.search(
        archive / "data/images/test/00000.jpg", archive / "index", person=1, top=99
    )
    assert (len(matches), model.threshold) == (expected["people"], 0.9)
    similarities = {(match.source, *match.box): match.similarity for match in matches}
    expected_similarities = {
        (row["source"], *row["box"]): row["similarity"] for row in expected["matches"]
    }
    assert similarities == pytest.approx(expected_similarities, abs=1e-3)
    assert b"data:image/jpeg" in matches.report("html")


def test_stored_checkpoint_resumes(archive):
    first_row = (archive / "run/curves.csv").read_text().splitlines()[1]
    person_search.train(
        archive / "run/config.yaml", archive / "data", archive / "run", precision="fp32"
    )

    assert person_search.inspect(archive / "run")["trained"]["steps"] == 3
    assert (archive / "run/curves.csv").read_text().splitlines()[1] == first_row
