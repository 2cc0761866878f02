import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_hooks import assert_same_weights, load_checkpoint

import person_search
from person_search import TrainingError
from person_search.engine.trainer import Trainer

LONG_RUN = {"train.steps": 100}


def call_during_step(monkeypatch, step, callback):
    update_parameters = Trainer._update_parameters

    def patched_update_parameters(trainer, losses):
        if trainer.state.step + 1 == step:
            callback()
        return update_parameters(trainer, losses)

    monkeypatch.setattr(Trainer, "_update_parameters", patched_update_parameters)


def get_saved_step(directory):
    return load_checkpoint(directory)["state"]["step"]


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
def test_resume_after_repeated_sigkill_is_bit_identical(thorough, tiny_config, scenes, tmp_path):
    script = Path(__file__).parents[1] / "helpers" / "kill_training.py"
    kill_count = "20" if thorough else "2"
    subprocess.run([sys.executable, script, tiny_config, scenes, tmp_path, kill_count], check=True)

    assert_same_weights(tmp_path / "killed", tmp_path / "uninterrupted")
    assert not list(tmp_path.rglob("*.partial"))


def test_sigint_saves_checkpoint_before_exit(cli, tiny_config, scenes, tmp_path, monkeypatch):
    call_during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    # Background jobs inherit an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        output = cli(
            "train", tiny_config, "--data", scenes, "--out", tmp_path, "--set", "train.steps=100"
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)

    assert (output.code, get_saved_step(tmp_path)) == (130, 2)
    assert "Saved a checkpoint" in output.err


def test_sigterm_saves_checkpoint_before_user_handler(tiny_config, scenes, tmp_path, monkeypatch):
    call_during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(get_saved_step(tmp_path)))
    try:
        with pytest.raises(SystemExit, match="2"):
            person_search.train(tiny_config, scenes, tmp_path, overrides=LONG_RUN)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_out_of_memory_error_names_batch_size(tiny_config, scenes, tmp_path, monkeypatch):
    call_during_step(monkeypatch, 2, lambda: torch.empty(2**58))
    with pytest.raises(TrainingError, match=r"'train\.batch': 1.*checkpoint is intact"):
        person_search.train(tiny_config, scenes, tmp_path, overrides=LONG_RUN)
    assert get_saved_step(tmp_path) == 1


def test_full_disk_keeps_last_checkpoint(tiny_config, scenes, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    call_during_step(
        monkeypatch, 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    )
    try:
        with pytest.raises(TrainingError, match=r"disk is full.*`out`"):
            person_search.train(tiny_config, scenes, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert get_saved_step(tmp_path) == 1
    assert not list(tmp_path.glob(".*.partial"))
