"""Functions that observe and interrupt training runs."""

import csv

import pytest
import torch
from safetensors.torch import load_file

import person_search
from person_search.engine.trainer import Trainer


def read_csv(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def load_checkpoint(directory):
    return torch.load(directory / "checkpoint.pt")


def call_before_step(monkeypatch, step, callback):
    """Checkpoint after every step, and call `callback` with the trainer before `step`."""
    run_step = Trainer.run_step

    def patched_run_step(trainer, micro_batches):
        if trainer.state.step + 1 == step:
            callback(trainer)
        return run_step(trainer, micro_batches)

    monkeypatch.setattr(Trainer, "run_step", patched_run_step)
    monkeypatch.setattr("person_search.engine.train_loop.CHECKPOINT_INTERVAL_SECONDS", 0)


def train_until_step(step, config, data, directory, overrides=None):
    """Start a run, and interrupt it before `step`."""

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        call_before_step(monkeypatch, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            person_search.train(config, data, directory, overrides=overrides, device="cpu")


def assert_same_weights(actual_directory, expected_directory):
    actual = load_file(actual_directory / "model.safetensors")
    expected = load_file(expected_directory / "model.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_resume_is_exact(step, config, data, directory, overrides=None):
    """Train `directory`/uninterrupted, and `directory`/resumed with an interruption at `step`."""
    train_until_step(step, config, data, directory / "resumed", overrides)
    for name in ("uninterrupted", "resumed"):
        torch.rand(1)  # the result must not depend on the global RNG
        person_search.train(config, data, directory / name, overrides=overrides, device="cpu")
    assert_same_weights(directory / "resumed", directory / "uninterrupted")
