import shutil
import subprocess
import sys

import numpy as np
import pytest


@pytest.fixture
def frames(scenes):
    return scenes / "images/test"


def test_search_json(cli, run_directory, frames, tmp_path):
    page = tmp_path / "new/matches.html"
    options = "--box", "-2,100,60,220", "--top", 4, "--html", page, "--json"
    matches = cli("search", frames / "00000.jpg", frames, "--model", run_directory, *options).json[
        "matches"
    ]

    similarities = [match["similarity"] for match in matches]
    assert [set(match) for match in matches] == 4 * [
        {"source", "time", "box", "similarity", "score", "likely"}
    ]
    assert similarities == sorted(similarities, reverse=True)
    assert matches[0]["time"] is None
    assert matches[0]["source"] in page.read_text()


def test_detect_json_and_table(cli, run_directory, frames):
    [image] = cli("detect", frames / "00000.jpg", "--model", run_directory, "--json").json
    table = cli("detect", frames / "00000.jpg", "--model", run_directory).out

    scores = [person["score"] for person in image["people"]]
    assert (image["source"], image["time"]) == (str(frames / "00000.jpg"), None)
    assert scores == sorted(scores, reverse=True)
    assert min(scores) >= 0.5
    assert np.linalg.norm(image["people"][0]["embedding"]) == pytest.approx(1)
    assert len(table.splitlines()) == 1 + len(scores)


def test_search_reports_and_skips_unreadable_image(cli, run_directory, frames, tmp_path):
    good = shutil.copy(frames / "00000.jpg", tmp_path / "good.jpg")
    (tmp_path / "bad.jpg").write_text("not an image")

    output = cli("search", good, tmp_path, "--person", 1, "--model", run_directory, "--json")

    assert "bad.jpg" in output.err
    assert {match["source"] for match in output.json["matches"]} == {str(good)}


def test_train_reports_progress_on_stderr(cli, tiny_config, scenes, tmp_path):
    output = cli(
        "train", tiny_config, "--data", scenes, "--out", tmp_path, "--set", "train.steps=2"
    )
    assert (output.code, output.out) == (0, "")
    assert "100%  step 2" in output.err
    assert "left" in output.err


def test_inspect_model_and_datasets(cli, run_directory, scenes, cuhk_mini):
    assert "backbone: resnet18" in cli("inspect", run_directory).out
    assert "Found no problems" in cli("inspect", scenes).out
    assert "260 of 260 annotated frames are missing" in cli("inspect", cuhk_mini).out


SEARCH_COMMAND = "search {frames}/00000.jpg {frames} --model {run}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SEARCH_COMMAND} --box 200,100,40,90", "is empty"),
        (f"{SEARCH_COMMAND} --box 600,10,640,90", "outside the frame, which is 512 wide"),
        (f"{SEARCH_COMMAND} --box 1,2,3", "Expected four numbers"),
        (f"{SEARCH_COMMAND} --box left", "Expected four numbers"),
        (f"{SEARCH_COMMAND} --person 99", "no --person 99"),
        (f"{SEARCH_COMMAND} --person 1 --top 0", "got --top 0"),
        (f"{SEARCH_COMMAND} --person 1 --html {{frames}}/00001.jpg", "--html to end in .html"),
        (f"{SEARCH_COMMAND} --after 5 --before 1", "got --after 5 and --before 1"),
        (f"{SEARCH_COMMAND} --device tpu", "no device 'tpu'"),
        (SEARCH_COMMAND, "with --person or --box"),
        ("search {frames}/00000.jpg {empty} --person 1 --model {run}", "no images or videos in"),
        ("search {frames}/00000.jpg {empty}/x --person 1 --model {run}", "does not exist"),
        ("search {empty}/x.jpg {frames} --person 1 --model {run}", "Cannot read the image"),
        ("detect {frames} --model {empty}", "no model at"),
        ("detect {frames} --model {run}/checkpoint.pt", "model.safetensors"),
        ("train fast --data {cuhk} --out {empty}", "frames are missing"),
        ("train fast --data {scenes} --out {empty} --set train.bach=1", "'train.batch'"),
        ("train fast --data {scenes} --out {empty} --max-minutes 0", "got --max-minutes 0"),
        (
            "evaluate --data {scenes} --model {run} --subset occlusion",
            "--subset occlusion requires CUHK-SYSU",
        ),
        ("evaluate --data {scenes} --model {run} --save-results {empty}", "Cannot write"),
        ("score {cuhk}/results.npz --data {cuhk} --gallery-size 70", "50, 100, all"),
        ("score {cuhk}/results.npz --data {cuhk} --gallery-size 0", "got --gallery-size 0"),
        ("score {cuhk}/results.npz --data {cuhk} --cross-camera", "two cameras"),
        ("study recal --data {scenes} --out {empty} --model {run}", "mean 'recall'"),
    ],
)
def test_invalid_arguments_print_one_error_line(
    cli, run_directory, scenes, frames, cuhk_mini, tmp_path, command, message
):
    paths = {
        "run": run_directory,
        "scenes": scenes,
        "frames": frames,
        "cuhk": cuhk_mini,
        "empty": tmp_path,
    }
    output = cli(*(word.format(**paths) for word in command.split()))
    assert (output.code, output.out) == (1, "")
    assert message in output.err
    assert len(output.err.splitlines()) == 1


def test_help_imports_neither_torch_nor_numpy():
    code = (
        "import sys; from person_search.cli.main import main; main(['--help']); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "evaluate" in words
    assert not {"torch", "numpy"} & set(words)


def test_search_with_context_never_lowers_similarities(cli, run_directory, frames):
    command = (
        "search",
        frames / "00000.jpg",
        frames,
        "--person",
        1,
        "--model",
        run_directory,
        "--json",
    )
    plain, with_context = (
        np.array([match["similarity"] for match in cli(*command, *options).json["matches"]])
        for options in (["--top", 99, "--no-weighting"], ["--top", 99, "--context"])
    )
    assert (with_context >= plain - 1e-6).all()
    assert (with_context > plain + 1e-3).any()
