import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_hooks import (
    assert_same_weights,
    call_before_step,
    load_checkpoint,
    read_csv,
    train_until_step,
)

import person_search
from person_search import TrainingError
from person_search.config.loader import load_recipe
from person_search.engine.trainer import Trainer
from person_search.models.weights import load_weights


def read_events(directory, tag):
    events = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars(tag)
    return [event.value for event in events]


def test_trained_model_retrieves_unseen_identities(model, scenes):
    metrics = model.evaluate(scenes)
    assert metrics.recall > 0.85
    assert metrics.map > 0.75


def test_train_writes_config_images_and_curves(run_directory, scratch_config):
    assert load_recipe(run_directory / "config.yaml") == load_recipe(scratch_config)
    assert (run_directory / "batch.png").is_file()
    assert (run_directory / "curves.png").is_file()
    losses = [row["loss"] for row in read_csv(run_directory / "curves.csv")]
    assert read_events(run_directory, "train/loss") == pytest.approx(losses)


def test_resume_is_bit_identical(tiny_config, scenes, tmp_path, monkeypatch):
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    person_search.train(tiny_config, scenes, uninterrupted, device="cpu")
    train_until_step(3, tiny_config, scenes, resumed)
    assert not person_search.inspect(resumed)["trained"]["finished"]
    assert person_search.inspect(resumed)["problems"]

    call_before_step(monkeypatch, 1, lambda _: pytest.fail("the run restarted"))
    person_search.train(tiny_config, scenes, resumed, device="cpu")

    assert_same_weights(resumed, uninterrupted)
    assert [row["step"] for row in read_csv(resumed / "curves.csv")] == [1, 2, 3]


def test_time_limit_compresses_the_schedule(tiny_config, scenes, tmp_path):
    overrides = {"train.steps": 10**6}
    person_search.train(tiny_config, scenes, tmp_path, max_minutes=0.2, overrides=overrides)
    lrs = [row["lr"] for row in read_csv(tmp_path / "curves.csv")]
    assert person_search.inspect(tmp_path)["trained"]["finished"]
    assert lrs[-1] < max(lrs) / 4


def test_nan_loss_keeps_last_checkpoint(tiny_config, scenes, tmp_path, monkeypatch):
    call_before_step(
        monkeypatch, 3, lambda trainer: trainer.network.criterion[0].lookup_table.fill_(torch.nan)
    )

    with pytest.raises(TrainingError, match=r"after step 2.*loss_oim=nan.*train\.lr"):
        person_search.train(tiny_config, scenes, tmp_path)

    checkpoint = load_checkpoint(tmp_path)
    assert checkpoint["state"]["step"] == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint["network"].values())


def test_train_raises_training_error_on_divergence(tiny_config, scenes, tmp_path):
    overrides = {"train": {"lr": 1e20, "steps": 9}}
    with pytest.raises(TrainingError, match="not finite"):
        person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)


def test_holdout_is_excluded_from_training_and_scored(tiny_config, scenes, tmp_path):
    overrides = {"data": {"collage": None, "holdout": 0.3}, "train.optimizer": "sgd"}
    person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)
    assert json.loads((tmp_path / "holdout.json").read_text())["queries"] > 0
    assert person_search.inspect(tmp_path)["trained"]["data"]["frames"] < 32


def test_finished_run_rewrites_weights_only_if_missing(tiny_config, scenes, tmp_path):
    weights_path = tmp_path / "model.safetensors"
    person_search.train(tiny_config, scenes, tmp_path)
    mtime, content = weights_path.stat().st_mtime_ns, weights_path.read_bytes()
    person_search.train(tiny_config, scenes, tmp_path)
    assert weights_path.stat().st_mtime_ns == mtime
    weights_path.unlink()
    person_search.train(tiny_config, scenes, tmp_path)
    assert weights_path.read_bytes() == content


def test_validation_resumes_keeps_best_weights_and_does_not_affect_training(
    small_crops, crops, tmp_path
):
    overrides = small_crops | {"train.steps": 4, "data.holdout": 0.3}
    options = {"device": "cpu", "precision": "fp32"}
    person_search.train("bnneck", crops, tmp_path / "plain", overrides=overrides, **options)
    directory, overrides = tmp_path / "validated", overrides | {"train.validation_count": 2}
    train_until_step(4, "bnneck", crops, directory, overrides)
    person_search.train("bnneck", crops, directory, overrides=overrides, **options)

    assert_same_weights(directory, tmp_path / "plain")
    rows = read_csv(directory / "validation.csv")
    assert [row["step"] for row in rows] == [2, 4]
    holdout_metrics = json.loads((tmp_path / "plain/holdout.json").read_text())
    assert rows[-1] == pytest.approx({"step": 4, **holdout_metrics})
    assert read_events(directory, "validation/map") == pytest.approx([row["map"] for row in rows])
    best_row = max(rows, key=lambda row: (row["map"], row["step"]))
    best_weights = person_search.inspect(directory / "best.safetensors")
    assert best_weights["trained"]["steps"] == best_row["step"]


def test_validation_without_holdout_holds_out_training_identities(tiny_config, scenes, tmp_path):
    overrides = {"train": {"steps": 1, "validation_count": 1}}
    person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)

    [row] = read_csv(tmp_path / "validation.csv")
    assert {"step", "map", "top1", "recall", "detection_ap"} <= set(row)
    frame_count = person_search.inspect(tmp_path)["trained"]["data"]["frames"]
    assert frame_count < person_search.inspect(scenes)["train"]["frames"]


def test_epochs_follow_the_dataset_size(small_crops, crops, tmp_path):
    overrides = small_crops | {"train.epochs": 0.4}
    person_search.train("pcb", crops, tmp_path, overrides=overrides)
    crop_count = len(list(crops.glob("bounding_box_train/[0-9]*")))  # -1 is unlabelled
    step_count = len(read_csv(tmp_path / "curves.csv"))
    assert step_count == math.ceil(0.4 * crop_count / 8) != small_crops["train"]["steps"]


def test_ema_is_saved_and_survives_a_resume(small_crops, crops, tmp_path, monkeypatch):
    trajectory, run_step = [], Trainer.run_step

    def run_and_record_step(trainer, micro_batches):
        metrics = run_step(trainer, micro_batches)
        trajectory.append(trainer.network.backbone.body.conv1.weight.detach().clone())
        return metrics

    def load_saved_weight():
        return load_weights(tmp_path).network.backbone.body.conv1.weight

    monkeypatch.setattr(Trainer, "run_step", run_and_record_step)
    overrides = small_crops | {"train.ema_decay": 0.2}
    train_until_step(3, "pcb", crops, tmp_path, overrides)
    expected = trajectory[1].lerp(trajectory[0], 2 / 11)  # the decay is still warming up
    torch.testing.assert_close(load_saved_weight(), expected, rtol=0, atol=1e-7)
    assert load_checkpoint(tmp_path)["network"]["backbone.body.conv1.weight"].equal(trajectory[1])

    person_search.train("pcb", crops, tmp_path, overrides=overrides, device="cpu")
    expected = trajectory[2].lerp(expected, 0.2)
    torch.testing.assert_close(load_saved_weight(), expected, rtol=0, atol=1e-7)
    assert not expected.allclose(trajectory[2], atol=1e-5)
