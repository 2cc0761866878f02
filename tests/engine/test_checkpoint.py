import tarfile
from itertools import takewhile
from pathlib import Path

import pytest
from filelock import FileLock
from training_hooks import call_before_step, load_checkpoint, read_csv

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_run_directory_rejects_a_different_run(run_directory, scratch_config, scenes, more_scenes):
    def train(data=more_scenes, **options):
        person_search.train(scratch_config, data, run_directory, **options)

    expected = read_files(run_directory)

    with pytest.raises(InputError, match=r"its train\.steps is 130, not 3"):
        train(overrides={"train.steps": 3})
    with pytest.raises(InputError, match="different data"):
        train(scenes)
    with pytest.raises(InputError, match="different `max_minutes`"):
        train(max_minutes=5)
    with FileLock(run_directory / ".lock"), pytest.raises(InputError, match="Another process"):
        train()
    train()

    assert read_files(run_directory) == expected


def test_directory_with_other_files_is_rejected(tiny_config, scenes, tmp_path):
    (tmp_path / "config.yaml").write_text("unrelated")
    with pytest.raises(InputError, match="not a run directory"):
        person_search.train(tiny_config, scenes, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "unrelated"


def test_run_without_checkpoint_accepts_a_corrected_recipe(tiny_config, scenes, tmp_path):
    overrides = {"model.backbone.pretrained": "absent.pth"}
    with pytest.raises(InputError, match=r"absent\.pth"):
        person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)
    person_search.train(tiny_config, scenes, tmp_path)
    assert load_recipe(tmp_path / "config.yaml") == load_recipe(tiny_config)


def test_version_1_checkpoint_resumes_with_aligned_optimizer_state(tmp_path, monkeypatch):
    """The archive is an SGD run after one step, with three res5 heads and softmax classifiers.

    Its parameters all differ, and each momentum buffer is a copy of its parameter.
    expected-curves.csv is from resuming it with the release that wrote it.
    """
    with tarfile.open(FIXTURES / "run-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:  # starts with the run's data set
        members = takewhile(lambda member: member.name.startswith("data"), archive)
        archive.extractall(tmp_path, members, filter="data")
    checked_names = []

    def check_momentum_buffers(trainer):
        for name, parameter in trainer.network.named_parameters():
            if parameter.requires_grad:
                assert trainer.optimizer.state[parameter]["momentum_buffer"].equal(parameter), name
                checked_names.append(name)

    directory = tmp_path / "run"
    [_, new_group] = load_checkpoint(directory)["optimizer"]["param_groups"]
    call_before_step(monkeypatch, 2, check_momentum_buffers)
    person_search.train(directory / "config.yaml", tmp_path / "data", directory, device="cpu")

    assert len(checked_names) == 1 + new_group["params"][-1]
    assert load_checkpoint(directory)["version"] == 2
    actual, expected = map(read_csv, (directory / "curves.csv", tmp_path / "expected-curves.csv"))
    # After an update, rounding decides among the untrained RPN's tied proposals, so in every
    # release the last step's RoI losses vary with the thread count.
    last_keys = {"step", "lr", "loss_softmax", "loss_objectness", "loss_rpn_box_reg"}
    for row, expected_row in zip(actual, expected, strict=True):
        values = dict(zip(row, expected_row.values(), strict=True))  # the losses had other names
        for key in last_keys if row is actual[-1] else row.keys() - {"seconds"}:
            assert row[key] == pytest.approx(values[key], rel=1e-3, abs=1e-5), key
