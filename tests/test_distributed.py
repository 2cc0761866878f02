"""Two ranks under torchrun produce the results of one process."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from training_hooks import load_checkpoint, read_csv

import person_search
from person_search import InputError
from person_search.config.loader import parse_overrides

# No batch statistics, and an optimiser that does not amplify rounding errors. Each image's one RoI
# is a ground-truth box, because rounding can reorder proposals with nearly equal scores.
BATCH_INDEPENDENT = [
    "model.head.rois=1",
    "model.embedder={kind: projection, batch_norm: false}",
    "model.backbone.frozen_norm=all",
    "model.whitening=false",
    "train={optimizer: sgd, lr: 0.002, warmup: 0, steps: 8}",
]


def format_assignments(*assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def write_half_labelled_dataset(source, destination):
    """Copy `source` with two training frames, of which only the first has identities."""
    shutil.copytree(source, destination)
    document = json.loads((destination / "train.json").read_bytes())
    document["images"] = document["images"][:2]
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] < 2]
    for annotation in document["annotations"]:
        if annotation["image_id"] == 1:
            annotation["person_id"] = -1
    (destination / "train.json").write_text(json.dumps(document))
    return destination


@pytest.fixture(scope="module")
def two_ranks(tiny_config, run_directory, scenes, crops, footage, tmp_path_factory):
    """The output directory, printed JSON and standard error of commands run on two ranks."""
    root = tmp_path_factory.mktemp("two-ranks")
    half_labelled = write_half_labelled_dataset(scenes, root / "half-labelled")
    shutil.copytree(footage, root / "footage")
    shutil.copytree(scenes / "images/test", root / "footage/stills")
    (root / "footage/broken.jpg").write_bytes(b"not an image")
    model_options = "--model", run_directory, "--precision", "fp32", "--json"

    def build_train_command(data, name, *assignments):
        options = format_assignments("train.batch=1", *assignments)
        return ["train", tiny_config, "--data", data, "--out", root / name, *options]

    commands = [
        build_train_command(scenes, "batch-independent", *BATCH_INDEPENDENT),
        build_train_command(half_labelled, "rpp", "data.collage=null", "model.embedder.kind=rpp"),
        build_train_command(
            scenes,
            "distilled",
            "model={embed_crops: true, embedder.dim: 8}",
            "data.crops_per_picture=4",
            f"train={{teacher: {run_directory}, steps: 2, full_batch: 4, validation_count: 1}}",
        ),
        ["evaluate", "--data", scenes, "--save-results", root / "results.npz", *model_options],
        ["evaluate", "--data", crops, "--model", "histogram", "--json"],
        ["index", root / "footage", "--out", root / "index", *model_options],
        ["inspect", root / "index", "--json"],
        build_train_command(scenes, "footage"),
    ]
    script = Path(__file__).parent / "helpers" / "run_distributed_commands.py"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    process = subprocess.run(
        [*torchrun, "--local-addr", "127.0.0.1", script, json.dumps(commands, default=str)],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # two ranks would need two GPUs
    )
    assert process.returncode == 0, process.stderr
    outputs = [json.loads(line) for line in process.stdout.splitlines()]
    return SimpleNamespace(root=root, outputs=outputs, stderr=process.stderr)


def test_two_ranks_at_batch_1_match_one_at_batch_2(two_ranks, tiny_config, scenes, tmp_path):
    overrides = parse_overrides(BATCH_INDEPENDENT)
    person_search.train(tiny_config, scenes, tmp_path, overrides=overrides, device="cpu")

    expected = load_checkpoint(tmp_path)
    actual = load_checkpoint(two_ranks.root / "batch-independent")
    assert expected["network"]["criterion.0.lookup_table"].any()
    assert expected["network"]["criterion.0.queue"].any()
    # Gradients agree to 1e-5, until rounding changes the sign of some ReLU's input.
    for key, tensor in expected["network"].items():
        tolerance = 2e-3 if key.startswith("criterion.") else 2e-4
        torch.testing.assert_close(actual["network"][key], tensor, rtol=0, atol=tolerance)
    actual_losses, expected_losses = (
        [row["loss"] for row in checkpoint["history"]] for checkpoint in (actual, expected)
    )
    assert actual_losses[:2] == pytest.approx(expected_losses[:2], rel=1e-5)
    assert actual_losses == pytest.approx(expected_losses, rel=1e-3)


def test_rank_without_labels_completes_every_stage(two_ranks):
    assert person_search.inspect(two_ranks.root / "rpp")["trained"]["finished"]


def test_distillation_with_gradient_accumulation_and_validation(two_ranks):
    directory = two_ranks.root / "distilled"
    assert "distillation.projection.weight" in load_checkpoint(directory)["optimizer"]
    assert [row["step"] for row in read_csv(directory / "validation.csv")] == [2]
    assert (directory / "best.safetensors").is_file()


def test_evaluation_counts_each_frame_once(two_ranks, cli, run_directory, scenes, crops, tmp_path):
    options = "--model", run_directory, "--device", "cpu", "--precision", "fp32", "--json"
    frame_metrics = cli(
        "evaluate", "--data", scenes, "--save-results", tmp_path / "r.npz", *options
    )
    crop_metrics = cli("evaluate", "--data", crops, "--model", "histogram", "--json")

    assert two_ranks.outputs[0] == pytest.approx(frame_metrics.json)
    assert two_ranks.outputs[1] == crop_metrics.json
    with np.load(two_ranks.root / "results.npz") as actual, np.load(tmp_path / "r.npz") as expected:
        for name in ("frame", "boxes", "embeddings", "queries"):
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)


def test_indexing_produces_the_same_index(two_ranks, run_directory, tmp_path):
    def read_detections(index_directory):
        with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection:
            return connection.execute(
                "SELECT path, finished, time, track, x1, y2, score FROM people JOIN sources "
                "ON source = sources.id ORDER BY path, time, people.id"
            ).fetchall()

    model = person_search.load(run_directory, device="cpu", precision="fp32")
    totals = person_search.index(two_ranks.root / "footage", tmp_path / "index", model)

    assert two_ranks.outputs[2] == totals
    assert len(totals["skipped"]) == 1
    actual, expected = (read_detections(root / "index") for root in (two_ranks.root, tmp_path))
    assert len(expected) > 30
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row == pytest.approx(expected_row, abs=1e-2)


def test_only_rank_0_prints_and_input_errors_reach_every_rank(two_ranks):
    stderr = two_ranks.stderr
    assert len(two_ranks.outputs) == 4
    assert stderr.count("is not a run directory") == stderr.count("exit 1") == 2
    assert "Traceback" not in stderr


def test_resume_requires_the_same_global_batch_size(two_ranks, tiny_config, scenes, tmp_path):
    overrides = parse_overrides([*BATCH_INDEPENDENT, "train.batch=1"])
    directory = shutil.copytree(two_ranks.root / "batch-independent", tmp_path / "run")
    person_search.train(tiny_config, scenes, directory, overrides=overrides)  # accumulates to 2

    torch.save(load_checkpoint(directory) | {"global_batch_size": 3}, directory / "checkpoint.pt")
    with pytest.raises(InputError, match="global_batch_size=3, but world_size=1 gives 2"):
        person_search.train(tiny_config, scenes, directory, overrides=overrides)
