"""Metrics from SeqNet's published evaluator, on the same results files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import person_search
from person_search import InputError

KEYS = ("map", "top1", "top5", "top10", "recall", "detection_ap")
MAIN = (0.711981, 0.833333, 0.933333, 0.950000, 0.785937, 0.676548)


def assert_row(metrics, row):
    assert [metrics[key] for key in KEYS[: len(row)]] == pytest.approx(row, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ("", MAIN),
        ("--gallery-size 50", (0.743538, 0.850000, 0.950000, 0.950000)),
        ("--min-score 0.7", (0.488470, 0.700000, 0.800000, 0.816667)),
        ("--strict-iou", (0.701981, 0.816667, 0.933333, 0.950000)),
        ("--context", (0.692907, 0.800000, 0.933333, 0.950000)),
        ("--subset occlusion", (0.498565, 0.500000, 0.800000, 0.800000)),
        ("--subset resolution", (0.722172, 0.800000, 0.866667, 0.933333)),
    ],
)
def test_score_matches_reference_on_cuhk_mini(cli, cuhk_mini, options, row):
    results = cuhk_mini / "results.npz"
    assert_row(cli("score", results, "--data", cuhk_mini, "--json", *options.split()).json, row)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("prw-c6", (0.582182, 0.851852, 0.968254, 0.978836, 0.817724, 0.694414)),
        ("prw-labels", (0.403495, 0.867913, 0.972586, 0.981931, 0.807797, 0.718400)),
    ],
)
def test_score_matches_reference_on_prw(cli, real_data, name, row):
    results = real_data(f"{name}.npz")
    assert_row(cli("score", results, "--data", real_data(name), "--json").json, row)


@pytest.fixture
def arrays(cuhk_mini):
    with np.load(cuhk_mini / "results.npz") as file:
        return dict(file)


def test_score_is_independent_of_frame_and_detection_order(arrays, cuhk_mini, tmp_path):
    order = np.random.default_rng(0).permutation(len(arrays["frame"]))
    arrays |= {name: arrays[name][order] for name in ("frame", "boxes", "scores", "embeddings")}
    arrays |= {"frames": arrays["frames"][::-1], "frame": 219 - arrays["frame"]}
    np.savez(tmp_path / "shuffled.npz", **arrays)
    assert_row(vars(person_search.score(tmp_path / "shuffled.npz", cuhk_mini)), MAIN)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("queries", lambda queries: queries[1:], r"'queries' to have shape .* got \(59, 32\)"),
        ("boxes", lambda boxes: boxes[:, :3], "'boxes' to have shape"),
        ("boxes", lambda boxes: boxes / 1000, "normalised"),
        ("frame", lambda frame: frame - 1, "must index the 220"),
        ("embeddings", lambda vectors: vectors * np.nan, "contains NaN"),
        ("frames", lambda names: np.char.add("x", names), "are not test frames"),
        ("frames", lambda names: names.astype(object), "plain arrays"),
        ("version", lambda _: 2, "format version 2"),
    ],
)
def test_score_rejects_invalid_results_file(arrays, cuhk_mini, tmp_path, name, change, message):
    np.savez(tmp_path / "invalid.npz", **arrays | {name: change(arrays.get(name))})
    with pytest.raises(InputError, match=message):
        person_search.score(tmp_path / "invalid.npz", cuhk_mini)


def test_score_does_not_import_torch(cuhk_mini):
    code = "import sys, person_search; person_search.score(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, Path(cuhk_mini, "results.npz"), cuhk_mini]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in modules
    assert "torch" not in modules
