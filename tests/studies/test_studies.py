import csv
import shutil

import pytest

import person_search
from person_search import Protocol
from person_search.inference.predictor import JointPredictor


@pytest.fixture
def encode_calls(monkeypatch):
    """A list that gains an item for each frame that a network encodes."""
    calls, encode_image = [], JointPredictor.encode_image
    monkeypatch.setattr(
        JointPredictor, "encode_image", lambda *args: calls.append(1) or encode_image(*args)
    )
    return calls


def test_evaluate_encodes_each_frame_once(model, encode_calls, scenes):
    assert model.evaluate(scenes).queries > 16
    assert len(encode_calls) == 16


def test_studies_reuse_inference_until_model_or_frame_changes(
    run_directory, encode_calls, scenes, tmp_path
):
    model = person_search.load(run_directory)
    data, out = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "out"
    for name in ("recall", "gallery-size"):
        person_search.study(name, data, out, model)
    assert len(encode_calls) == 16

    model.info = model.info._replace(fingerprint="other weights")
    person_search.study("recall", data, out, model)
    assert len(encode_calls) == 32

    shutil.copy(data / "images/test/00001.jpg", data / "images/test/00000.jpg")
    person_search.study("recall", data, out, model)
    assert len(encode_calls) == 48


def test_recall_study_sweeps_score_threshold(model, scenes, tmp_path):
    *sweep_rows, gt_row = person_search.study("recall", scenes, tmp_path, model)

    recalls = [row["recall"] for row in sweep_rows]
    assert recalls == sorted(recalls, reverse=True)
    assert recalls[0] > recalls[-1]
    assert (gt_row["boxes"], gt_row["recall"]) == ("ground truth", 1)
    [row] = [row for row in sweep_rows if row["min_score"] == 0.9]
    assert row["map"] == model.evaluate(scenes, Protocol(min_score=0.9)).map


def test_gallery_size_study_writes_table_plot_and_page(cli, run_directory, model, scenes, tmp_path):
    assert (
        cli(
            "study", "gallery-size", "--data", scenes, "--out", tmp_path, "--model", run_directory
        ).code
        == 0
    )

    with (tmp_path / "gallery-size.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["boxes"] == "detected"]
    scores = [float(row["map"]) for row in rows]
    assert [row["gallery_size"] for row in rows] == ["5", "10", "all"]
    assert scores == sorted(scores, reverse=True)
    assert scores[-1] == model.evaluate(scenes).map
    assert (tmp_path / "gallery-size.png").read_bytes().startswith(b"\x89PNG")
    assert f"<td>{100 * scores[-1]:.1f}</td>" in (tmp_path / "gallery-size.html").read_text()
