"""Each study on constructed results, with a known expected value."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import person_search
from person_search import InputError, People
from person_search.data.datasets.registry import load_dataset
from person_search.evaluation.results import Results
from person_search.structures import box_iou
from person_search.studies.bootstrap import estimate_gain, estimate_mean
from person_search.studies.error_analysis import jitter_boxes
from person_search.visualization.tables import format_latex, format_markdown, format_table

UNLABELLED_AXIS = 63


@pytest.fixture(scope="module")
def dataset(scenes):
    return load_dataset(scenes)


def one_hot(identities):
    return np.eye(64, dtype=np.float32)[np.where(identities < 0, UNLABELLED_AXIS, identities)]


@pytest.fixture
def write_results(dataset, tmp_path):
    """A function that saves perfect results, after applying `corrupt` to each frame's people."""

    def write(corrupt=lambda frame, people: people, name="results"):
        detections = [
            corrupt(
                frame, People(scene.boxes, np.ones(len(scene.boxes)), one_hot(scene.identities))
            )
            for frame, scene in enumerate(dataset.test)
        ]
        queries = one_hot(np.array([query.identity for query in dataset.queries]))
        path = tmp_path / f"{name}.npz"
        Results.gather([scene.name for scene in dataset.test], detections, queries).save(path)
        return path

    return write


def drop_people(frame, people):
    return people[: len(people) * (frame % 2)]


def shift_boxes(frame, people):
    lower = (people.boxes[:, 3:] - people.boxes[:, 1:2]) * np.array([0, 0.5, 0, 0.5])
    return replace(people, boxes=people.boxes + lower * (frame % 2))


def add_false_positive(frame, people):
    boxes = np.vstack([people.boxes, [0, 0, 20, 40]])
    return People(boxes, np.ones(len(boxes)), np.vstack([people.embeddings, np.full(64, 2)]))


def swap_identities(frame, people):
    return replace(people, embeddings=np.roll(people.embeddings, frame % 2, axis=0))


@pytest.mark.parametrize(
    ("corrupt", "error_type"),
    [
        (drop_people, "missed people"),
        (shift_boxes, "badly placed boxes"),
        (add_false_positive, "false alarms"),
        (swap_identities, "wrong identities"),
    ],
)
def test_error_analysis_attributes_loss_to_the_injected_error(
    write_results, scenes, tmp_path, corrupt, error_type
):
    path = write_results(corrupt)
    rows = person_search.study("errors", scenes, tmp_path, path)

    lost = {row["error"]: row["lost_map"] for row in rows}
    total = 1 - person_search.score(path, scenes).map
    assert total > 0.2
    assert lost == pytest.approx(dict.fromkeys(lost, 0) | {error_type: total})
    assert (tmp_path / "errors-worst-queries.jpg").exists()


def test_jitter_boxes_reaches_target_iou(dataset):
    boxes = np.concatenate([scene.boxes for scene in dataset.test])
    for iou in (0.9, 0.5):
        overlaps = box_iou(jitter_boxes(boxes, iou, np.random.default_rng(0)), boxes)
        assert np.median(abs(overlaps - iou)) < 0.005


def test_jitter_lowers_histogram_map(scenes, tmp_path):
    rows = person_search.study("errors", scenes, tmp_path, "histogram", detectors=["ground-truth"])

    scores = {row["iou"]: row["map"] for row in rows if "iou" in row}
    assert scores[1] == pytest.approx(1 - sum(row.get("lost_map", 0) for row in rows))
    assert scores[1] >= scores[0.7] > scores[0.5]


def test_compare_gives_zero_interval_for_identical_results(cli, write_results, scenes, tmp_path):
    paths = write_results(drop_people), write_results(drop_people), write_results(name="perfect")
    models = [word for path in paths for word in ("--model", path)]
    first, same, best = cli(
        "study", "compare", "--data", scenes, "--out", tmp_path, *models, "--json"
    ).json

    assert first["map_low"] < first["map"] < first["map_high"]
    assert [same[f"map_gain{end}"] for end in ("", "_low", "_high")] == [0, 0, 0]
    assert best["map_gain"] == pytest.approx(1 - first["map"])
    assert best["map_gain_low"] > 0
    for suffix in ("csv", "md", "tex", "png", "pdf", "html"):
        assert (tmp_path / f"compare.{suffix}").stat().st_size


def test_duplicated_queries_do_not_narrow_interval():
    values, people = np.random.default_rng(0).random(30), np.arange(30)
    expected = estimate_mean("x", values, people)

    assert estimate_mean("x", values.repeat(10), people.repeat(10)) == pytest.approx(expected)
    assert expected["x_high"] - expected["x_low"] == pytest.approx(
        3.92 * values.std() / 30**0.5, rel=0.1
    )


def test_seed_variance_widens_interval():
    estimate = estimate_mean("x", np.array([[0.2] * 5, [0.6] * 5]), np.arange(5))
    assert estimate == pytest.approx({"x": 0.4, "x_low": 0.2, "x_high": 0.6})


def test_subsets_report_recall_by_height(write_results, dataset, scenes, tmp_path):
    path = write_results(lambda _, people: people[people.boxes[:, 3] - people.boxes[:, 1] >= 100])
    rows = person_search.study("subsets", scenes, tmp_path, path)

    heights = {row["group"]: row for row in rows if row["by"] == "height"}
    assert [row["recall"] for row in heights.values()] == [0, 1, 1]
    assert sum(row["queries"] for row in heights.values()) == len(dataset.queries)
    mean = sum(row["queries"] * row["map"] for row in heights.values()) / len(dataset.queries)
    assert mean == pytest.approx(rows[0]["map"]) == person_search.score(path, scenes).map


def test_subsets_match_reference_on_cuhk_mini(cuhk_mini, tmp_path):
    rows = person_search.study("subsets", cuhk_mini, tmp_path, cuhk_mini / "results.npz")

    scores = {row["group"]: row["map"] for row in rows if row["by"] == "subset"}
    assert scores == pytest.approx({"occlusion": 0.498565, "resolution": 0.722172}, abs=1e-5)


def test_sweeps_on_results_with_only_missed_detections(write_results, scenes, tmp_path):
    def lower_scores(frame, people):
        return replace(people, scores=people.scores * (0.45 if frame % 2 else 1))

    recall_rows = person_search.study("recall", scenes, tmp_path, write_results(lower_scores))
    size_rows = person_search.study("gallery-size", scenes, tmp_path, write_results(lower_scores))

    assert all(
        (row["map"] == row["recall"] == 1) == (row["min_score"] < 0.45) for row in recall_rows
    )
    assert {row["map"] for row in size_rows} == {
        recall_rows[-1]["map"]
    }  # impostors never rank higher


def test_detectors_study_scores_every_pair(run_directory, model, dataset, scenes, tmp_path):
    half = [
        {"image_id": scene.image_id, "category_id": 1, "bbox": [x, y, u - x, v - y], "score": 0.9}
        for scene in dataset.test[::2]
        for x, y, u, v in scene.boxes.tolist()
    ]
    (tmp_path / "half.json").write_text(json.dumps(half))
    detectors = tmp_path / "half.json", "ground-truth"
    rows = person_search.study(
        "detectors", scenes, tmp_path, ["histogram", model], detectors=detectors
    )

    table = {(row["detector"], row["embedder"]): row for row in rows}
    assert len(table) == 7
    assert table["its own", run_directory.name]["map"] == pytest.approx(model.evaluate(scenes).map)
    paired = person_search.load("histogram", detector=detectors[0]).evaluate(scenes)
    assert table["half.json", "histogram"]["map"] == pytest.approx(paired.map)
    for embedder in ("histogram", run_directory.name):
        assert table["half.json", embedder]["recall"] == len(half) / sum(
            len(s.boxes) for s in dataset.test
        )
        assert table["ground-truth", embedder]["map"] == table["ground truth", embedder]["map"]
        assert table["half.json", embedder]["frames_per_second"] > 0


def test_model_names_are_escaped_in_tables_and_plots(write_results, scenes, tmp_path):
    table = format_table(
        [{"model": r"\input{x}|<b>_%", "map": 0.5, "map_low": 0.4, "map_high": 0.6}]
    )

    assert r"\textbackslash{}input\{x\}\textbar{}" in format_latex(table)
    assert r"| \\input{x}\|\<b\>\_% | 50.0 (40.0 to 60.0) |" in format_markdown(table)
    person_search.study(
        "compare", scenes, tmp_path, [write_results(name=r"$\nope$<i>"), write_results()]
    )
    assert "<i>" not in (tmp_path / "compare.html").read_text()


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("compare", 1, "two or more"), ("errors", 2, "one `model`"), ("erors", 1, "errors")],
)
def test_study_rejects_invalid_arguments(write_results, scenes, tmp_path, name, count, message):
    with pytest.raises(InputError, match=message):
        person_search.study(name, scenes, tmp_path, [write_results()] * count)


def test_single_identity_interval_spans_whole_range():
    values, identities = np.array([0.4, 0.6]), np.zeros(2, int)
    assert [*estimate_mean("map", values, identities).values()] == [0.5, 0, 1]
    gain = estimate_gain("map_gain", values, identities, is_same_model=False)
    assert [*gain.values()] == [0.5, -1, 1]


def test_compare_gives_zero_interval_for_identical_results_on_one_identity(tmp_path):
    annotations = [{"image_id": i, "bbox": [0, 0, 40, 90], "person_id": i // 2} for i in range(4)]
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(4)]
    data = tmp_path / "annotations.json"
    data.write_text(json.dumps({"images": images, "annotations": annotations}))
    dataset = load_dataset(data)
    assert len({query.identity for query in dataset.queries}) == 1
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for path, score in zip(paths, (1.0, 0.9), strict=True):
        people = [People(scene.boxes, [score], [[1.0]]) for scene in dataset.test]
        Results.gather([scene.name for scene in dataset.test], people, np.ones((2, 1))).save(path)

    rows = person_search.study("compare", data, tmp_path, [paths[0], *paths])

    for name in ("map_gain", "top1_gain"):
        assert [(row[f"{name}_low"], row[f"{name}_high"]) for row in rows] == [
            (0, 0),
            (0, 0),
            (-1, 1),
        ]


def test_second_study_is_numbered_and_rerun_replaces_its_own_files(write_results, scenes, tmp_path):
    first, second, out = write_results(name="a"), write_results(drop_people, "b"), tmp_path / "out"
    person_search.study("subsets", scenes, out, first)
    contents = {path: path.read_bytes() for path in out.iterdir()}

    for _ in range(2):
        person_search.study("subsets", scenes, out, second)

    assert {path: path.read_bytes() for path in contents} == contents
    assert {path.stem for path in out.iterdir()} == {"subsets", "subsets-2"}
    shutil.copy(second, first)  # the same name, with other contents
    person_search.study("subsets", scenes, out, first)
    assert (out / "subsets-3.csv").read_bytes() == (out / "subsets-2.csv").read_bytes()


@pytest.mark.parametrize("name", ["errors.csv", "errors.html", "errors-worst-queries.jpg"])
def test_study_keeps_foreign_files(write_results, scenes, tmp_path, name):
    (tmp_path / name).write_text("notes")
    person_search.study("errors", scenes, tmp_path, write_results())
    assert (tmp_path / name).read_text() == "notes"
    assert (tmp_path / "errors-2.csv").exists()
