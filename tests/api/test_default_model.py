"""The shipped default model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe
from person_search.data.datasets.base import group_boxes_by_identity
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import crop_image, read_image, resize_image, write_image
from person_search.models.weights import SHIPPED_MODELS, load_weights
from person_search.structures import box_iou


@pytest.fixture(scope="module")
def default():
    return person_search.load()


@pytest.fixture(scope="module")
def query_case(scenes):
    """A query's frame and box, and the other frames with and without its person."""
    dataset = load_dataset(scenes)
    query = dataset.queries[0]
    gt_boxes = group_boxes_by_identity(dataset.test)[query.identity]
    present = [dataset.test[index].path for index in gt_boxes if index != query.frame]
    absent = [scene.path for index, scene in enumerate(dataset.test) if index not in gt_boxes]
    return dataset.test[query.frame].path, query.box, present, absent


def get_identity(dataset, source, box):
    [scene] = [scene for scene in dataset.test if scene.path == Path(source)]
    overlaps = box_iou(scene.boxes, np.array(box))
    return scene.identities[overlaps.argmax()] if overlaps.max() > 0.5 else None


def test_shipped_weights_fit_in_70_mb():
    assert sum(path.stat().st_size for path in SHIPPED_MODELS.values()) <= 70_000_000


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_weights_match_their_recipe(name):
    assert load_weights(name).network.config == load_recipe(name).model


def test_default_and_small_detect_the_same_boxes(query_case):
    models = (person_search.load(name, precision="fp32") for name in SHIPPED_MODELS)
    [actual], [expected] = (model.find([query_case[0]]) for model in models)
    assert len(expected)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-2)


def test_demo_ranks_query_identity_first_on_generated_scenes(cli, default, tmp_path):
    output = cli("demo", "--out", tmp_path)
    assert (output.code, "generated" in output.err) == (0, True)
    assert "generated" in (tmp_path / "matches.html").read_text()

    matches, dataset = (
        person_search.demo(out=tmp_path, model=default),
        load_dataset(tmp_path / "generated"),
    )
    [frame] = [s.path for s in dataset.test if np.array_equal(read_image(s.path), matches.query)]
    expected = get_identity(dataset, frame, matches.query_box)
    assert get_identity(dataset, matches[0].source, matches[0].box) == expected >= 0
    assert matches[0].likely
    assert matches[0].source != str(frame)


def test_demo_raises_input_error_without_people(default, tmp_path):
    write_image(tmp_path / "empty.png", np.full((200, 300, 3), 128, np.uint8))
    with pytest.raises(InputError, match="Found nobody"):
        person_search.demo(tmp_path, tmp_path / "out", default)


def test_search_marks_only_present_person_as_likely(cli, default, query_case):
    frame, box, present, absent = query_case
    with_person = default.search(frame, present + absent, box=box, top=30)
    without_person = default.search(frame, absent, box=box)

    assert {Path(match.source) for match in with_person if match.likely} == set(present)
    assert not any(match.likely for match in without_person)
    assert "No match is likely" in without_person.report("html").decode()
    corners = ",".join(map(str, box))
    assert cli("search", frame, *present, "--box", corners, "--json").json["matches"][0]["likely"]


@pytest.mark.parametrize("size", [None, (128, 64), (700, 330)])
def test_search_uses_tight_crop_as_query(default, query_case, size):
    frame, box, present, absent = query_case
    crop = crop_image(read_image(frame), box)
    crop = resize_image(crop, *size) if size else crop
    full_box = [0, 0, *crop.shape[1::-1]]

    assert default.embed(crop, [full_box])[0] @ default.embed(frame, [box])[0] > 0.95
    matches = default.search(crop, present + absent[:3])
    assert list(matches.query_box) == full_box
    assert Path(matches[0].source) in present


def test_one_step_model_accepts_tight_crop(model, query_case):
    frame, box, present, absent = query_case
    assert (
        Path(model.search(crop_image(read_image(frame), box), present + absent)[0].source)
        in present
    )


def test_several_people_are_listed_and_can_be_drawn(cli, query_case, tmp_path):
    assert "--person" in cli("search", query_case[0], *query_case[2]).err
    assert cli("detect", query_case[0], "--draw", tmp_path / "people.jpg").code == 0
    image = read_image(tmp_path / "people.jpg")
    assert image.shape[1] / len(image) == pytest.approx(512 / 384)


def test_exported_example_matches_package_similarities(query_case, tmp_path):
    frame, box, present, absent = query_case
    person_search.export("default", tmp_path)
    gallery = present + absent[:2]
    command = sys.executable, tmp_path / "search.py", frame, ",".join(map(str, box)), *gallery
    exported = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    expected = person_search.load(precision="fp32").search(frame, gallery, box=box)
    assert [match["similarity"] for match in exported] == pytest.approx(
        [m.similarity for m in expected], abs=2e-3
    )
