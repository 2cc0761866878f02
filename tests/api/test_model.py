import json
import shutil

import numpy as np
import pytest
from PIL import Image

import person_search
from person_search import InputError
from person_search.data.datasets.base import group_boxes_by_identity
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import read_image, resize_image
from person_search.structures import box_iou


@pytest.fixture(scope="module")
def dataset(scenes):
    return load_dataset(scenes)


def test_search_ranks_the_correct_person_first(model, dataset):
    hit_count = 0
    for query in dataset.queries[::6]:
        frame = dataset.test[query.frame].path
        gallery = [scene.path for scene in dataset.test if scene.path != frame]
        gt_boxes = {
            str(dataset.test[index].path): box
            for index, box in group_boxes_by_identity(dataset.test)[query.identity].items()
        }
        [best] = model.search(frame, gallery, box=query.box, top=1)
        hit_count += (
            best.source in gt_boxes and box_iou(np.array(best.box), gt_boxes[best.source]) > 0.5
        )
    assert hit_count / len(dataset.queries[::6]) >= 0.75


def test_find_returns_boxes_in_source_pixels_at_any_size(model, dataset):
    pixels = read_image(dataset.test[0].path)
    small, large = model.find([pixels, resize_image(pixels, 3 * 384, 3 * 512)])
    assert box_iou(3 * small.boxes[:1], large.boxes).max() > 0.8


def test_search_gives_the_same_match_for_files_and_arrays(model, dataset):
    path = dataset.test[0].path
    [from_file] = model.search(path, path, person=1, top=1)
    [in_memory] = model.search(Image.open(path), read_image(path), person=1, top=1)
    assert (in_memory.source, in_memory.box) == ("<image 0>", from_file.box)
    assert from_file.similarity == pytest.approx(1, abs=1e-4)


def test_search_handles_frames_without_people(model, dataset, tmp_path):
    empty = np.full((384, 512, 3), 145, np.uint8)
    matches = model.search(dataset.test[0].path, empty, person=1)
    matches.save(tmp_path / "none.html")
    assert len(matches) == 0
    assert "Nobody was found" in (tmp_path / "none.html").read_text()
    with pytest.raises(InputError, match="nobody in the query"):
        model.search(empty, empty)


def test_bfloat16_agrees_with_float32(run_directory, dataset):
    scene = dataset.test[0]
    bf16, fp32 = (
        person_search.load(run_directory, device="cpu", precision=name) for name in ("bf16", "fp32")
    )
    cosines = (bf16.embed(scene.path, scene.boxes) * fp32.embed(scene.path, scene.boxes)).sum(1)
    [actual], [expected] = bf16.find([scene.path]), fp32.find([scene.path])
    assert 0.98 < cosines.min() < 1
    assert box_iou(expected.boxes[0], actual.boxes).max() > 0.8


def test_save_writes_each_format_and_escapes_file_names(model, dataset, tmp_path):
    frame = shutil.copy(dataset.test[0].path, tmp_path / "<b>a&b.jpg")
    matches = model.search(frame, frame, person=1, top=2)
    for name in ("m.html", "m.json", "m.png"):
        matches.save(tmp_path / name)

    page = (tmp_path / "m.html").read_text()
    assert "&lt;b&gt;a&amp;b.jpg" in page
    assert page.count("data:image/jpeg") == 6
    assert json.loads((tmp_path / "m.json").read_text())["matches"][0]["source"] == str(frame)
    assert read_image(tmp_path / "m.png").std() > 10


def test_weighting_applies_to_search_and_results_but_not_detect(
    run_directory, model, dataset, tmp_path
):
    weighted, frame = person_search.load(run_directory, weighting=True), dataset.test[0].path
    unweighted, actual = (
        variant.search(frame, frame, person=1, top=99) for variant in (model, weighted)
    )
    metrics = weighted.evaluate(dataset, save_results=tmp_path / "r.npz")

    expected = {match.box: match.similarity * match.score for match in unweighted}
    assert {match.box: match.similarity for match in actual} == pytest.approx(expected, abs=1e-6)
    assert np.linalg.norm(weighted.find([frame])[0].embeddings, axis=1) == pytest.approx(1)
    with np.load(tmp_path / "r.npz") as results:
        assert np.linalg.norm(results["embeddings"], axis=1) == pytest.approx(
            results["scores"], 1e-5
        )
    assert person_search.score(tmp_path / "r.npz", dataset.root) == metrics
    assert weighted.build_predictor([])[1] != model.build_predictor([])[1]
