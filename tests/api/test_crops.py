import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

import person_search
from person_search import InputError, Protocol
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import read_image, resize_image


@pytest.fixture(scope="module")
def crop_run_directory(small_crops, more_scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("crop-run")
    changes = {"train": {"steps": 40, "batch": 16, "full_batch": 16}, "model.distance": "euclidean"}
    person_search.train("bnneck-quick", more_scenes, out, overrides=small_crops | changes)
    return out


def test_evaluate_and_score_on_crop_dataset(cli, crop_run_directory, crops, tmp_path):
    options = "--save-results", tmp_path / "r.npz", "--rankings", tmp_path / "top", "--json"
    metrics = cli("evaluate", "--data", crops, "--model", crop_run_directory, *options).json

    assert metrics["map"] > 0.5
    assert not {"recall", "detection_ap"} & set(metrics)
    assert cli("score", tmp_path / "r.npz", "--data", crops, "--json").json == metrics
    assert len(list(tmp_path.glob("top/*.jpg"))) == len(list(crops.glob("query/*.jpg")))


def test_saved_embeddings_rank_by_euclidean_distance(crop_run_directory, crops, tmp_path):
    model, dataset = person_search.load(crop_run_directory), load_dataset(crops)
    model.evaluate(dataset, save_results=tmp_path / "r.npz")
    with np.load(tmp_path / "r.npz") as results:
        images = [read_image(dataset.test[frame].path) for frame in (0, *results["frame"])]
        products = results["embeddings"] @ results["queries"][0]

    query, *gallery = model.build_predictor([])[0].embed_crops(images)

    distances = np.linalg.norm(gallery - query, axis=1)
    assert query @ query - 2 * products == pytest.approx(distances**2, rel=1e-3)


@pytest.mark.parametrize("rerank", [False, True])
def test_joint_model_scores_on_ground_truth_crops(model, scenes, rerank):
    assert model.evaluate(scenes, Protocol(crops=True, rerank=rerank)).map > 0.6


@pytest.mark.parametrize(
    ("recipe", "changes"), [("mspn", {}), ("pcb", {"model.embedder.oim": {"queue": 0}})]
)
def test_crop_recipes_train_with_holdout(small_crops, crops, tmp_path, recipe, changes):
    overrides = small_crops | changes | {"data.holdout": 0.3}
    person_search.train(recipe, crops, tmp_path, overrides=overrides)
    assert ("oim" if changes else "softmax") in (tmp_path / "curves.csv").read_text()
    assert "top1" in (tmp_path / "holdout.json").read_text()


def test_joint_model_initializes_from_crop_weights(
    crop_run_directory, tiny_config, scenes, tmp_path, caplog
):
    changes = {"model.embedder.kind": "bnneck", "train": {"steps": 1, "lr": 1e-9}}
    person_search.train(
        tiny_config, scenes, tmp_path, start_from=crop_run_directory, overrides=changes
    )
    before, after = (
        load_file(directory / "model.safetensors") for directory in (crop_run_directory, tmp_path)
    )
    for key in ("embedder.neck.weight", "backbone.res5.layer4.1.conv2.weight"):
        assert after[key].allclose(before[key], atol=1e-6)
    assert "rpn" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate --data {scenes} --model {run}", "Pass --detector"),
        ("detect {scenes}/images/test --model histogram", "Pass --detector"),
        ("evaluate --data {crops} --model {run} --detector hog", "Leave out --detector"),
        ("evaluate --data {crops} --model {run} --context", "Only --rerank"),
        ("evaluate --data {scenes} --model {run} --detector hog --rerank", "Add --crops"),
        ("evaluate --data {scenes} --model histogram --detector {run}", "Pass it as --model"),
        ("train fast --data {crops} --out {empty}", "Use a crop recipe"),
        ("study recall --data {crops} --model {run} --out {empty}", "needs whole frames"),
    ],
)
def test_invalid_crop_arguments_print_one_error_line(
    cli, crop_run_directory, scenes, crops, tmp_path, command, message
):
    paths = {"run": crop_run_directory, "scenes": scenes, "crops": crops, "empty": tmp_path}
    output = cli(*(word.format(**paths) for word in command.split()))
    assert (output.code, len(output.err.splitlines())) == (1, 1)
    assert message in output.err


def test_inspect_reports_unparsable_crop_name(crops, tmp_path):
    copy = shutil.copytree(crops, tmp_path / "copy")
    (copy / "query/anna.jpg").touch()
    with pytest.raises(InputError, match=r"anna\.jpg"):
        person_search.inspect(copy)


def test_crop_model_fits_whitening_and_is_flip_invariant(small_crops, crops, tmp_path):
    person_search.train("bnneck-cpu", crops, tmp_path, overrides=small_crops)
    assert load_file(tmp_path / "model.safetensors")["whitening.directions"].any()

    first, second = (read_image(scene.path) for scene in load_dataset(crops).train[:2])
    first, second = resize_image(first, 64, 32), resize_image(second, 64, 32)
    predictor = person_search.load(tmp_path, precision="fp32").build_predictor([])[0]
    embedding, flipped, other = predictor.embed_crops([first, first[:, ::-1].copy(), second])
    np.testing.assert_allclose(embedding, flipped, atol=1e-4)
    assert embedding @ other < 0.99
