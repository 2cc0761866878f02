import cv2
import numpy as np
import pytest
from scipy.io import loadmat, savemat

import person_search
from person_search import InputError, Protocol
from person_search.data.datasets import cuhk_sysu
from person_search.data.datasets.registry import load_dataset
from person_search.evaluation.protocol import build_trials
from person_search.media.image import write_image


def test_inspect_counts_cuhk_mini(cuhk_mini):
    properties = person_search.inspect(cuhk_mini)
    train, test = properties["train"], properties["test"]
    assert [train[key] for key in ("frames", "boxes", "labelled", "identities")] == [
        40,
        155,
        73,
        20,
    ]
    assert (test["frames"], test["boxes"], properties["queries"]) == (220, 640, 60)


def test_uint8_boxes_do_not_overflow(cuhk_mini):
    dataset = load_dataset(cuhk_mini)
    [scene] = [scene for scene in dataset.train + dataset.test if scene.name == "s1.jpg"]
    assert scene.boxes[0].tolist() == [23, 237, 54, 320]


def test_inspect_counts_real_protocol_file(real_data):
    properties = person_search.inspect(real_data("cuhk-protocol/TestG100.mat"))
    assert (properties["queries"], properties["frames"], properties["positives"]) == (
        2900,
        6978,
        5447,
    )
    assert properties["queries_listing_a_frame_twice"] == 4
    assert properties["queries_listing_their_own_frame"] == 2


@pytest.mark.parametrize("size", [500, 1000, 2000, 4000])
def test_each_gallery_size_is_read_from_its_file(cuhk_copy, size):
    directory = cuhk_copy / "annotation/test/train_test"
    with pytest.raises(InputError, match=f"TestG{size}.mat is missing"):
        build_trials(load_dataset(cuhk_copy), Protocol(gallery_size=size))

    first_five = loadmat(directory / "TestG100.mat")["TestG100"][:, :5]
    savemat(directory / f"TestG{size}.mat", {f"TestG{size}": first_five})

    assert len(build_trials(load_dataset(cuhk_copy), Protocol(gallery_size=size))) == 5


def test_gallery_all_excludes_only_query_frame(cuhk_mini):
    dataset = load_dataset(cuhk_mini)
    for trial in build_trials(dataset, Protocol(gallery_size="all")):
        assert set(range(220)) - set(trial.gallery) == {dataset.queries[trial.query].frame}
        assert set(trial.targets) <= set(trial.gallery)


def test_protocol_file_is_cached(cuhk_copy, monkeypatch):
    first = build_trials(load_dataset(cuhk_copy), Protocol())
    monkeypatch.setattr(cuhk_sysu, "_parse_protocol", lambda *_: pytest.fail("parsed again"))
    second = build_trials(load_dataset(cuhk_copy), Protocol())
    assert [list(trial.gallery) for trial in first] == [list(trial.gallery) for trial in second]


@pytest.mark.parametrize("name", ["Images.mat", "pool.mat", "test/train_test/Train.mat"])
def test_missing_or_corrupt_file_is_reported_with_path(cuhk_copy, name):
    path = cuhk_copy / "annotation" / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=f"Cannot read .*{path.name}"):
        load_dataset(cuhk_copy)
    path.unlink()
    with pytest.raises(InputError) as error:
        load_dataset(cuhk_copy)
    assert f"Expected it at {path}" in str(error.value)


def test_train_and_evaluate_on_synthetic_frames(cli, tiny_config, cuhk_copy, tmp_path):
    dataset = load_dataset(cuhk_copy)
    for scene in dataset.train + dataset.test:
        canvas = np.full((600, 800, 3), 128, np.uint8)
        for box, identity in zip(scene.boxes.astype(int), scene.identities, strict=True):
            color = np.random.default_rng(identity + 1).integers(256, size=3).tolist()
            cv2.rectangle(canvas, box[:2], box[2:], color, cv2.FILLED)
        write_image(scene.path, canvas)
    run_directory, results = tmp_path / "run", tmp_path / "results.npz"

    trained = cli(
        "train",
        tiny_config,
        "--data",
        cuhk_copy,
        "--out",
        run_directory,
        "--set",
        "train.steps=30",
        "--set",
        "model.proposals.test_count=32",
    )
    protocol = "--data", cuhk_copy, "--min-score", 0.1, "--json"
    metrics = cli("evaluate", "--model", run_directory, "--save-results", results, *protocol).json

    assert trained.code == 0
    assert metrics["queries"] == 60
    assert metrics["recall"] > 0
    assert cli("score", results, *protocol).json == metrics
    # On ground-truth boxes, the colours are separable only if boxes and identities are aligned.
    rows = cli("study", "gallery-size", "--model", run_directory, "--out", tmp_path, *protocol).json
    gt_map = {row["gallery_size"]: row["map"] for row in rows if row["boxes"] == "ground truth"}
    assert list(gt_map) == [50, 100, "all"]
    assert gt_map[100] > 0.3  # chance is about 0.03
