import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import person_search
from person_search import InputError, Scene
from person_search.data.datasets.registry import load_dataset
from person_search.inference.detectors import CocoResults
from person_search.media.image import read_image
from person_search.structures import box_iou

TUD_CAMPUS = Path(__file__).parents[3] / "shared/data/mot/TUD-Campus"
SCORES = (0.2, 139, -0.8)


@pytest.fixture(scope="module")
def dataset(scenes):
    return load_dataset(scenes)


@pytest.fixture
def sequences(dataset, tmp_path):
    """Two MOT sequences of two frames. The second frame has no detections."""
    for name, left in (("a", 10), ("b", 200)):
        for directory in ("img1", "det"):
            (tmp_path / name / directory).mkdir(parents=True)
        for number in (1, 2):
            shutil.copy(dataset.test[number].path, tmp_path / name / f"img1/{number:06}.jpg")
        rows = [
            f"1,-1,{left + 30 * index},5,20,50,{score},-1,-1,-1"
            for index, score in enumerate(SCORES)
        ]
        (tmp_path / name / "det/det.txt").write_text("".join(f"{row},\r\n" for row in rows))
    return tmp_path


def test_ground_truth_detector_has_perfect_recall(dataset):
    named, from_directory = (
        person_search.load("histogram", detector=detector).evaluate(dataset)
        for detector in ("ground-truth", dataset.root)
    )
    assert named == from_directory
    assert (named.recall, named.detection_ap) == (1, 1)
    assert named.map > 0.4


def test_joint_model_detects_for_another_embedder(run_directory, model, dataset):
    frames = [dataset.test[0].path]
    [actual], [joint] = (
        person_search.load("histogram", detector=run_directory).find(frames),
        model.find(frames),
    )
    assert actual.boxes == pytest.approx(joint.boxes)
    assert actual.embeddings.shape == (len(joint), 6 * 8 * 4 * 4)


def test_coco_results_use_dataset_image_ids(run_directory, dataset, tmp_path):
    results = [
        {
            "image_id": scene.image_id,
            "category_id": category_id,
            "bbox": [x, y, r - x, b - y],
            "score": 0.9,
        }
        for scene in dataset.test
        for x, y, r, b in scene.boxes.tolist()
        for category_id in (1, 3)
    ]
    (tmp_path / "detections.json").write_text(json.dumps(results), "utf-8-sig")
    actual, expected = (
        person_search.load(run_directory, detector=detector).evaluate(dataset)
        for detector in (tmp_path / "detections.json", "ground-truth")
    )
    assert vars(actual) == pytest.approx(vars(expected), abs=1e-3)


def test_non_probability_scores_are_neither_thresholded_nor_weights(run_directory, sequences):
    frames, file = sorted(sequences.glob("a/img1/*")), sequences / "a/det/det.txt"

    people, empty = person_search.load(run_directory, detector=file).find(frames)

    assert (people.boxes[:, 0].tolist(), len(empty)) == ([39, 9, 69], 0)
    with pytest.raises(InputError, match="not probabilities"):
        person_search.load(run_directory, detector=file, weighting=True).find(frames)
    model = person_search.load(run_directory, detector=file)
    model._predictor.weighted = True
    assert model.search(frames[0], frames, person=3)[0].similarity == pytest.approx(1)


def test_mot_public_reads_detections_of_each_sequence(sequences):
    frames = sorted(sequences.glob("*/img1/000001.jpg"))
    detections = person_search.load("histogram", detector="mot-public").find(frames)
    assert [people.boxes[0, 0] for people in detections] == [39, 229]
    with pytest.raises(InputError, match="mot-public"):
        person_search.load("histogram", detector=sequences / "a/det/det.txt").find(frames[1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"image_id": 999, "bbox": [1, 1, 9, 9], "score": 1}]', "such as 999"),
        ("a.json", '[{"image_id": 1, "bbox": [1, 1, 9, 9]}]', "no entry 'score'"),
        ("a.json", '{"images": []}', "no entry 'annotations'"),
        ("a.txt", "1,-1,5,5,9,9", "line 1"),
        ("a.json", '[{"image_id": 0, "bbox": [0, 0, 0.5, 1], "score": 1}]', "normalised"),
        ("a.txt", "", "no detections"),
    ],
)
def test_invalid_detections_file_is_reported(dataset, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        person_search.load("histogram", detector=tmp_path / name).find([dataset.test[0].path])


def test_mot_detections_use_cvat_frame_numbers(sequences):
    frames = [
        path.rename(path.with_stem(f"frame_{index:06}"))
        for index, path in enumerate(sorted(sequences.glob("a/img1/*")))
    ]
    model = person_search.load("histogram", detector="mot-public")
    assert [len(people) for people in model.find(frames)] == [3, 0]


def detect_categories(path, used_ids, dataset_categories, **document):
    """Return the category ids of the detections that are kept. Each box's x is its id."""
    results = [
        {"image_id": 5, "category_id": id_, "bbox": [id_, 0, 9, 9], "score": 0.9}
        for id_ in used_ids
    ]
    path.write_text(json.dumps(document | {"annotations": results} if document else results))
    scene = Scene("a.jpg", Path("a.jpg"), [], [], image_id=5, categories=dataset_categories)
    boxes, _ = CocoResults(path).bind_images([scene.path], [scene]).detect(None, scene.path, 0)
    return boxes[:, 0].tolist()


@pytest.mark.parametrize(
    ("used_ids", "dataset_categories", "expected"),
    [
        ([1, 2], {1: "car", 2: "person"}, 2),
        ([0, 2], {0: "person"}, 0),
        ([1, 3], {0: "person"}, 1),
        ([1, 3], {}, 1),
        ([0], {1: "person"}, 0),
    ],
)
def test_coco_results_select_person_category(tmp_path, used_ids, dataset_categories, expected):
    assert detect_categories(tmp_path / "a.json", used_ids, dataset_categories) == [expected]


def test_coco_results_use_their_own_category_names(tmp_path):
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "Pedestrian"}]
    images = [{"id": 5, "file_name": "a.jpg"}]
    path = tmp_path / "a.json"
    assert detect_categories(path, [1, 2], {}, categories=categories, images=images) == [2]


@pytest.mark.parametrize(
    ("used_ids", "dataset_categories", "listing"),
    [
        ([0, 1], {}, "0, 1"),
        ([0, 1, 2], {1: "person"}, "0, 1, 2"),
        ([2, 3], {}, "2, 3"),
        ([1], {1: "car", 2: "person"}, "1 'car', 2 'person'"),
    ],
)
def test_coco_results_list_ambiguous_categories(tmp_path, used_ids, dataset_categories, listing):
    with pytest.raises(InputError, match=listing):
        detect_categories(tmp_path / "a.json", used_ids, dataset_categories)


def test_precomputed_detector_requires_image_paths(dataset):
    with pytest.raises(InputError, match="an image in memory"):
        person_search.load("histogram", detector=dataset.root).find(
            [read_image(dataset.test[0].path)]
        )
    with pytest.raises(InputError, match="the dataset's directory"):
        person_search.load("histogram", detector="ground-truth").find([dataset.test[0].path])


def test_mistyped_detector_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("person_search.api.loading.HubDetector", None)
    (tmp_path / "runs").mkdir()
    for name in ("hgo", "runs/fsat", "out/detections.json"):
        with pytest.raises(InputError, match="Unknown `detector="):
            person_search.load("histogram", detector=name)


def test_hog_detects_nothing_in_blank_frames_of_any_size():
    frames = [np.zeros((*size, 3), np.uint8) for size in ((1, 1), (300, 20), (100, 300), (200, 99))]
    assert list(map(len, person_search.load("histogram", detector="hog").find(frames))) == [0] * 4


@pytest.mark.skipif(not TUD_CAMPUS.exists(), reason="the street frames are absent")
def test_hog_detects_real_people():
    dataset, hog = load_dataset(TUD_CAMPUS), person_search.load("histogram", detector="hog")
    scenes = (dataset.train + dataset.test)[:5]
    detections = zip(scenes, hog.find(scene.path for scene in scenes), strict=True)
    overlaps = [box_iou(scene.boxes[:, None], people.boxes).max(0) for scene, people in detections]
    assert (np.concatenate(overlaps) > 0.5).sum() >= 8


def test_hub_detector_returns_people_in_source_pixels(dataset, tmp_path):
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 2}
    labels = {0: "kite", 1: "person"}
    config = transformers.DetrConfig(backbone_config=backbone, id2label=labels, **sizes)
    detr = transformers.DetrForObjectDetection(config)
    for parameter in (
        *detr.class_labels_classifier.parameters(),
        *detr.bbox_predictor.parameters(),
    ):
        parameter.data.zero_()  # so that each box is the frame's middle half
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 99}).save_pretrained(
        tmp_path
    )

    def detect(logits):
        detr.class_labels_classifier.bias.data[:] = detr.class_labels_classifier.bias.new(logits)
        detr.save_pretrained(tmp_path)
        return person_search.load("histogram", detector=tmp_path).find([dataset.test[0].path])[0]

    assert detect([0, 5, 0]).boxes.tolist() == 2 * [[128, 96, 384, 288]]
    assert len(detect([5, 0, 0])) == 0
