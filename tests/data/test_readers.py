import json

import numpy as np
import pytest
from scipy.io import savemat

from person_search import InputError
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import write_image


def index_by_name(dataset):
    return {scene.name: scene for scene in dataset.train + dataset.test}


@pytest.fixture
def prw(tmp_path):
    frames = {
        "c1s1_000001": {"box_new": [[932, -2.5, 10, 20, 40]]},
        "c2s1_000002": {"anno_file": [[5, 1.5, 2, 10, 30], [-2, 50, 2, 10, 30]]},
        "c3s1_000003": {"anno_previous": [[5, 3, 4, 10, 30], [6, 9, 9, 0, 30]]},
    }
    (tmp_path / "annotations").mkdir()
    for stem, variables in frames.items():
        savemat(tmp_path / "annotations" / f"{stem}.jpg.mat", variables)
    stems = np.array(list(frames), object)[:, None]
    savemat(tmp_path / "frame_train.mat", {"img_index_train": stems[:1]})
    savemat(tmp_path / "frame_test.mat", {"img_index_test": stems[1:]})
    (tmp_path / "query_info.txt").write_bytes(b"5 1.500000 2 10 30 c2s1_000002\r\n")
    return tmp_path


def test_prw_reads_all_variable_names(prw):
    dataset = load_dataset(prw)
    [query] = dataset.queries
    assert dataset.train[0].boxes.tolist() == [[0, 10, 17.5, 50]]
    assert [scene.identities.tolist() for scene in dataset.test] == [[5, -1], [5]]
    assert [scene.camera for scene in dataset.test] == ["c2", "c3"]
    assert (query.frame, query.identity, query.box.tolist()) == (0, 5, [1.5, 2, 11.5, 32])


def test_prw_reports_missing_file_and_invalid_line(prw):
    (prw / "query_info.txt").write_text("\n5 1 2 10 30 c9s9_000009\n")
    with pytest.raises(InputError, match=r"query_info\.txt: line 2"):
        load_dataset(prw)
    (prw / "annotations/c2s1_000002.jpg.mat").unlink()
    with pytest.raises(InputError, match=r"c2s1_000002\.jpg\.mat is missing"):
        load_dataset(prw)


def write_sequence(directory, rows):
    for number in (1, 2):
        write_image(directory / "img1" / f"{number:06}.jpg", np.zeros((100, 200, 3), np.uint8))
    (directory / "gt").mkdir()
    (directory / "gt/gt.txt").write_text(rows, encoding="utf-8")


def test_mot_reads_mot15_and_mot16_rows(tmp_path):
    flagged, car = "1,2,0,0,9,9,0,1,1", "1,3,0,0,9,9,1,3,1"
    write_sequence(tmp_path / "new", f"\ufeff1,1,190,-5,20,50,1,1,0.4\r\n\r\n{flagged}\n{car}\n")
    write_sequence(tmp_path / "old", '"2";1;10;10;20;50;1;-4.1;-7.3;0\n')

    scenes = index_by_name(load_dataset(tmp_path))
    new, old = scenes["new/img1/000001.jpg"], scenes["old/img1/000002.jpg"]

    assert len(scenes) == 4
    assert new.boxes.tolist() == [[189, 0, 200, 44]]
    assert old.boxes.tolist() == [[9, 9, 29, 59]]
    assert new.identities[0] != old.identities[0]
    assert len(index_by_name(load_dataset(tmp_path / "old"))) == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,1,0,0,9,9,1\n1,2,0,0\n", "line 2"),
        ("1,1,0,,9,9,1,1,1\n", "line 1"),
        ("1;1;0,5;0;9;9;1\n", "line 1"),
        ("3,1,0,0,9,9,1\n", "such as frame 3"),
    ],
)
def test_mot_reports_invalid_rows(tmp_path, rows, message):
    write_sequence(tmp_path, rows)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def write_coco(path, annotations, file_name="a.jpg"):
    base = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 10, 20]}
    document = {
        "categories": [{"id": 1, "name": "Person"}, {"id": 2, "name": "dog"}],
        "images": [{"id": 1, "file_name": file_name}],
        "annotations": [base | annotation for annotation in annotations],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8-sig")


def test_coco_normalizes_identities(tmp_path):
    labelled = [{"person_id": id_} for id_ in (0, "0", 0.0, "Ana")]
    unlabelled = [{}, {"person_id": None}, {"person_id": -1}, {"person_id": "-2"}]
    dropped = [{"category_id": 2}, {"iscrowd": 1}, {"bbox": [1, 2, 0, 20]}]
    write_coco(tmp_path / "annotations.json", labelled + unlabelled + dropped)

    scene = index_by_name(load_dataset(tmp_path))["a.jpg"]

    assert scene.identities.tolist() == [0, 0, 0, 1, -1, -1, -1, -1]
    assert scene.boxes[0].tolist() == [1, 2, 11, 22]


@pytest.mark.parametrize("directory", [".", "images", "train", "images/train"])
def test_coco_finds_image_directory(tmp_path, directory):
    write_coco(tmp_path / "annotations/train.json", [{}])
    write_coco(tmp_path / "annotations/val.json", [{}], "b.jpg")
    write_image(tmp_path / directory / "a.jpg", np.zeros((4, 4, 3), np.uint8))
    dataset = load_dataset(tmp_path)
    assert dataset.train[0].path == tmp_path / directory / "a.jpg"
    assert dataset.test[0].name == "b.jpg"


@pytest.mark.parametrize(
    ("annotation", "file_name", "message"),
    [
        ({"image_id": 9}, "a.jpg", "image_id that no image has"),
        ({"bbox": [1, 2, 3]}, "a.jpg", "bbox that is not"),
        ({"bbox": [1, 2, 3, None]}, "a.jpg", "not a finite number"),
        ({}, "../a.jpg", "not a path within"),
    ],
)
def test_coco_reports_invalid_annotations(tmp_path, annotation, file_name, message):
    write_coco(tmp_path / "people.json", [annotation], file_name)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "people.json")


def test_coco_rejects_ambiguous_splits(tmp_path):
    write_coco(tmp_path / "monday.json", [])
    write_coco(tmp_path / "tuesday.json", [])
    with pytest.raises(InputError, match="Cannot tell which file"):
        load_dataset(tmp_path)


def test_unknown_layout_lists_supported_formats(tmp_path):
    with pytest.raises(InputError, match=r"Images\.mat.*frame_train\.mat.*gt\.txt.*\.json"):
        load_dataset(tmp_path)
