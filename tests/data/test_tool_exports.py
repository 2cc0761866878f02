"""Annotations as CVAT, Roboflow, GFN and MOTChallenge write them."""

import json

import numpy as np
import pytest
from PIL import Image

import person_search
from person_search import InputError, load_dataset
from person_search.data.datasets import mot, registry
from person_search.data.datasets.base import concat_datasets, hash_annotations
from person_search.data.datasets.coco import AnnotatedImage, write_coco
from person_search.structures import IgnoreKind

WIDTH, HEIGHT = 200, 100
BOX = [10, 20, 30, 60]


def save_image(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (WIDTH, HEIGHT)).save(path, **options)


def save_coco(path, annotations, categories=("person",), image_directory=".", **image_fields):
    """Write two images, each with all the `annotations`."""
    images = [{"id": id_, "file_name": f"{path.stem}{id_}.jpg", **image_fields} for id_ in (0, 1)]
    for image in images:
        save_image(path.parent / image_directory / image["file_name"])
    document = {
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(categories)],
        "images": images,
        "annotations": [
            {"image_id": image["id"], "category_id": 0, "bbox": BOX} | annotation
            for image in images
            for annotation in annotations
        ],
    }
    path.write_text(json.dumps(document))
    return path


def save_mot(root, rows, names=("000001.jpg", "000002.jpg"), labels=None):
    for name in names:
        save_image(root / "img1" / name)
    (root / "gt").mkdir()
    (root / "gt/gt.txt").write_text("\n".join(",".join(map(str, row)) for row in rows))
    if labels:
        (root / "gt/labels.txt").write_text(labels)
    return root


def load_scenes(path):
    dataset = load_dataset(path)
    return sorted(dataset.train + dataset.test, key=lambda scene: scene.name)


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([{"attributes": {"person_id": id_}} for id_ in ("7", "", "8", "7")], [0, -1, 1, 0]),
        ([{"attributes": {"Person ID": id_}} for id_ in ("a", "b")], [0, 1]),
        ([{"id": 5, "attributes": {"id": id_}} for id_ in ("a", "b")], [0, 1]),
        ([{"attributes": {"track_id": 0}}, {"attributes": {"occluded": False}}], [0, -1]),
        ([{"attributes": {"track_id": n, "person_id": "a"}} for n in (0, 1)], [0, 0]),
        ([{"person_id": "p1", "is_known": False}, {"person_id": "p2", "is_known": True}], [-1, 0]),
    ],
)
def test_coco_reads_identity_fields(tmp_path, annotations, expected):
    for scene in load_scenes(save_coco(tmp_path / "a.json", annotations)):
        assert scene.identities.tolist() == expected


def test_coco_track_ids_are_local_to_each_cvat_subset(tmp_path):
    for subset in ("Train", "Validation"):
        path = tmp_path / f"annotations/instances_{subset}.json"
        path.parent.mkdir(exist_ok=True)
        save_coco(path, [{"attributes": {"track_id": 0}}], image_directory=f"../images/{subset}")
        path.with_name(f"person_keypoints_{subset}.json").write_text("{}")
    properties = person_search.inspect(tmp_path)
    assert (properties["queries"], properties["problems"]) == (2, [])


@pytest.mark.parametrize("splits", [("train", "valid", "test"), ("train", "valid")])
def test_coco_reads_roboflow_splits(tmp_path, splits):
    for split in splits:
        annotations = [{"category_id": 1, "person_id": split}]
        save_coco(tmp_path / split / "_annotations.coco.json", annotations, ("people", "Human"))
    dataset = load_dataset(tmp_path)
    assert {scene.path.parent for scene in dataset.train} == {tmp_path / "train"}
    assert {scene.path.parent for scene in dataset.test} == {tmp_path / splits[-1]}
    assert len(dataset.queries) == 2


@pytest.mark.parametrize(
    ("categories", "used_ids", "listing"),
    [
        (["car"], [0], "0 'car'"),
        (["people", "worker", "helmet"], [1, 2], "0 'people', 1 'worker', 2 'helmet'"),
        ([], [1, 3], "1 unnamed, 3 unnamed"),
    ],
)
def test_coco_lists_categories_if_none_is_a_person(tmp_path, categories, used_ids, listing):
    path = save_coco(tmp_path / "a.json", [{"category_id": id_} for id_ in used_ids], categories)
    with pytest.raises(InputError, match=listing):
        load_dataset(path)


@pytest.mark.parametrize(
    ("box", "size", "cause"),
    [
        (BOX, (2 * WIDTH, 2 * HEIGHT), "gives 400x200 for a0.jpg, which is 200x100"),
        (BOX, (HEIGHT, WIDTH), "EXIF orientation"),
        ([0.1, 0.2, 0.3, 0.6], (WIDTH, HEIGHT), "normalised"),
    ],
)
def test_coco_reports_wrong_coordinate_system(tmp_path, box, size, cause):
    path = save_coco(tmp_path / "a.json", [{"bbox": box}], width=size[0], height=size[1])
    assert cause in person_search.inspect(path)["problems"][0]
    with pytest.raises(InputError, match=cause):
        load_dataset(path)


def test_coco_size_is_compared_after_exif_rotation(tmp_path):
    path = save_coco(tmp_path / "a.json", [{}], width=HEIGHT, height=WIDTH)
    exif = Image.Exif()
    exif[0x0112] = 6
    for image_path in tmp_path.glob("*.jpg"):
        save_image(image_path, exif=exif)
    assert len(load_scenes(path)) == 2


def test_write_coco_round_trips_ignore_regions_and_background_weight(tmp_path):
    boxes = np.float32([[1, 2, 11, 22], [50, 0, 90, 40]])
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    write_coco(tmp_path, "a", [AnnotatedImage(pixels, boxes[:1], np.array([4]), boxes[1:], 0.25)])
    dataset = load_dataset(tmp_path)

    first, second = concat_datasets([dataset, dataset]).train

    assert (first.boxes.tolist(), first.ignore_boxes.tolist()) == (
        [[1, 2, 11, 22]],
        [[50, 0, 90, 40]],
    )
    assert (first.ignore_kinds.tolist(), first.background_weight) == ([IgnoreKind.CROWD], 0.25)
    assert (first.dataset_index, second.dataset_index) == (0, 1)


def test_mot_reads_classes_from_labels_file(tmp_path):
    rows = [[1, id_, 10 * id_ + 1, 1, 9, 50, 1, id_, 1] for id_ in (1, 2, 3)]
    rows.append([1, 4, 41, 1, 9, 50, 0, 2, 1])  # CVAT's "ignored"
    scene, _ = load_scenes(save_mot(tmp_path, rows, labels="\ufeffcar\r\nPerson\r\nreflection"))
    assert scene.boxes.tolist() == [[20, 0, 29, 50]]
    assert scene.ignore_boxes[:, 0].tolist() == [30, 40]

    (tmp_path / "gt/labels.txt").write_text("car\nworker\n")
    with pytest.raises(InputError, match="1 'car', 2 'worker'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("first_number", [0, 1])
def test_mot_reads_prefixed_frame_names(tmp_path, first_number):
    names = [f"frame_{first_number + offset:06}.PNG" for offset in range(3)]
    scenes = load_scenes(save_mot(tmp_path, [[1, 1, *BOX]], names))
    assert [len(scene.boxes) for scene in scenes] == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "expected"), [("MOT17-02", [2, 7, 8, 12]), ("MOT20-01", [2, 6, 7, 8, 12])]
)
def test_mot_distractor_classes_are_ignore_regions(tmp_path, name, expected):
    rows = [
        [1, class_, class_ + 1, 1, 9, 50, int(class_ == 1), class_, 1] for class_ in range(1, 14)
    ]
    scene, _ = load_scenes(save_mot(tmp_path / name, rows))
    assert scene.boxes[:, 0].tolist() == [1]
    assert scene.ignore_boxes[:, 0].tolist() == expected
    assert set(scene.ignore_kinds) == {IgnoreKind.DISTRACTOR}


@pytest.fixture
def occluded_sequence(tmp_path):
    """Four people in 10 frames each, visible only in every third frame."""
    rows = [[n + 1, n // 10, *BOX, 1, 1, 0.5 * (n % 3 == 0)] for n in range(40)]
    return save_mot(tmp_path / "sequence", rows, [f"{n + 1:06}.jpg" for n in range(40)])


def test_mot_hidden_boxes_are_neither_queries_nor_targets(occluded_sequence):
    dataset = load_dataset(occluded_sequence)
    for index, scene in enumerate(load_scenes(occluded_sequence)):
        assert len(scene.boxes) == (index % 3 == 0)
        assert scene.ignore_kinds.tolist() == ([IgnoreKind.HIDDEN] if index % 3 else [])
    assert len({query.frame for query in dataset.queries}) == 3
    for query in dataset.queries:
        assert dataset.test[query.frame].identities.tolist() == [query.identity]


def test_mot_v1_annotations_keep_their_hash_and_split(occluded_sequence):
    v1_dataset, dataset = mot.load_v1_dataset(occluded_sequence), load_dataset(occluded_sequence)
    assert hash_annotations(v1_dataset.train)[:16] == "626ab2a81450b4ec"  # from release 0.1.0
    assert [scene.name for scene in v1_dataset.test] == [scene.name for scene in dataset.test]


def test_mot_v1_run_is_accepted_by_train(occluded_sequence, tiny_config, tmp_path, monkeypatch):
    overrides, out = {"train.steps": 1}, tmp_path / "run"
    with monkeypatch.context() as patch:
        formats = {"v1": registry._Format(mot.matches_layout, mot.load_v1_dataset)}
        patch.setattr(registry, "_REGISTERED_FORMATS", formats)
        person_search.train(tiny_config, occluded_sequence, out, overrides=overrides)
    weights = (out / "model.safetensors").read_bytes()

    person_search.train(tiny_config, occluded_sequence, out, overrides=overrides)

    assert (out / "model.safetensors").read_bytes() == weights


def test_mot17_detector_copies_are_read_once(tmp_path):
    for name in ("MOT17-02-DPM", "MOT17-02-FRCNN", "MOT17-02-SDP", "MOT17-04-SDP"):
        save_mot(tmp_path / "train" / name, [[1, 1, *BOX]])
    assert {scene.camera for scene in load_scenes(tmp_path)} == {"MOT17-02-DPM", "MOT17-04-SDP"}


def test_mot_ignores_visibility_column_of_zeros(tmp_path):
    scene, _ = load_scenes(save_mot(tmp_path, [[1, 1, *BOX, 1, 1, 0]]))
    assert (len(scene.boxes), len(scene.ignore_boxes)) == (1, 0)


def test_mot_reports_wrong_coordinate_system(tmp_path):
    with pytest.raises(InputError, match="normalised"):
        load_dataset(save_mot(tmp_path / "a", [[1, 1, 0.1, 0.2, 0.3, 0.6]]))
    root = save_mot(tmp_path / "b", [[1, 1, *BOX]])
    (root / "seqinfo.ini").write_text("[Sequence]\nimWidth=1920\nimHeight=1080\n")
    with pytest.raises(InputError, match="gives 1920x1080 for 000001"):
        load_dataset(root)


def test_mot16_09_has_984_hidden_boxes(real_data):
    scenes = load_scenes(real_data("mot/MOT16-09"))
    hidden_count = sum((scene.ignore_kinds == IgnoreKind.HIDDEN).sum() for scene in scenes)
    assert (sum(len(scene.boxes) for scene in scenes), hidden_count) == (5257 - 984, 984)
