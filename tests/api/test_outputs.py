"""Results files, conversions and exports replace nothing but their own earlier output."""

import shutil

import numpy as np
import pytest

import person_search
from person_search import InputError, Protocol
from person_search.models import convert_seqnet
from person_search.models.weights import load_weights


@pytest.fixture(scope="module")
def histogram():
    return person_search.load("histogram", detector="ground-truth")


@pytest.mark.parametrize("name", ["test.json", "images/test/00000.jpg", "link.npz", "other.npz"])
def test_save_results_keeps_inputs_and_foreign_files(histogram, scenes, cuhk_mini, tmp_path, name):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "link.npz").symlink_to(root / "train.json")
    shutil.copy(cuhk_mini / "results.npz", root / "other.npz")  # another program's results
    content = (root / name).read_bytes()
    with pytest.raises(InputError, match="Refusing to overwrite"):
        histogram.evaluate(root, save_results=root / name)
    assert (root / name).read_bytes() == content


def test_save_results_replaces_earlier_results(histogram, scenes, tmp_path):
    path = tmp_path / "results.npz"
    histogram.evaluate(scenes, save_results=path)
    with np.load(path) as file:
        np.savez(path, **dict(file) | {"scores": 0 * file["scores"]})
    assert histogram.evaluate(scenes, save_results=path) == person_search.score(path, scenes)


def test_rankings_replace_only_earlier_rankings(scenes, tmp_path):
    model = person_search.load("histogram")
    for _ in range(2):
        model.evaluate(scenes, Protocol(crops=True), rankings=tmp_path)
    path = shutil.copy(scenes / "images/test/00000.jpg", min(tmp_path.iterdir()))
    with pytest.raises(InputError, match="Refusing to overwrite"):
        model.evaluate(scenes, Protocol(crops=True), rankings=tmp_path)
    assert path.read_bytes() == (scenes / "images/test/00000.jpg").read_bytes()


def test_convert_replaces_only_an_earlier_conversion(tmp_path, monkeypatch):
    weights = load_weights("default")
    monkeypatch.setattr(convert_seqnet, "read_seqnet", lambda _: weights.network)
    checkpoint, out = tmp_path / "seqnet.pth", tmp_path / "out.safetensors"
    checkpoint.touch()
    for _ in range(2):
        person_search.convert(checkpoint, out)
    shutil.copy(weights.path, out)
    for path in (out, checkpoint):
        with pytest.raises(InputError, match="Refusing to overwrite"):
            person_search.convert(checkpoint, path)


def test_export_replaces_only_an_earlier_export(tmp_path):
    for _ in range(2):
        person_search.export("default", tmp_path)
    for name in ("search.py", "crop.onnx", "model.onnx"):
        (tmp_path / name).write_text("edited")
        with pytest.raises(InputError, match=f"Refusing to overwrite .*{name}"):
            person_search.export("default", tmp_path)
        assert (tmp_path / name).read_text() == "edited"
        (tmp_path / name).unlink()
