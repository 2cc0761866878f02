import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from foreign_models import YOLO_SIZE, BlockYolo, export_embedder, export_yolo
from synthetic_video import BLUE, RED
from torchvision import models

import person_search
from person_search import InputError
from person_search.inference.yolo import YoloDetector

TORCHVISION_NAME = "ssdlite320_mobilenet_v3_large"
NOISE = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)


def draw_blocks(height, width, person_box):
    frame = np.zeros((height, width, 3), np.uint8)
    frame[:16, :16] = BLUE
    left, top, right, bottom = person_box
    frame[top:bottom, left:right] = RED
    return frame


def detect(detector, frame, min_score=0.5):
    return person_search.load("histogram", detector=detector).find([frame], min_score)[0]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("detect", {}),
        ("detect", {"batch_size": 2}),
        ("detect", {"dynamic_axes": (0, 2, 3)}),
        ("pose", {}),
        ("nms", {}),
        ("nms", {"args": {}}),
        ("yolov5", {}),
    ],
)
def test_yolo_detector_returns_people_in_source_pixels(tmp_path, layout, options):
    path = export_yolo(tmp_path / "yolo.onnx", layout, **options)
    for size, box in [
        ((100, 256), [100, 20, 140, 80]),  # padded above and below
        ((192, 90), [30, 60, 70, 160]),  # padded left and right
        ((48, 64), [30, 20, 50, 44]),  # enlarged
    ]:
        people = detect(path, draw_blocks(*size, box))
        assert people.boxes == pytest.approx(np.array([box]), abs=0.5)
        assert people.scores == pytest.approx([0.9])
    assert len(detect(path, np.zeros((1, 500, 3), np.uint8))) == 0


def test_yolo_detector_matches_source_module(tmp_path):
    frame = draw_blocks(*YOLO_SIZE, (41, 23, 67, 90))
    [expected] = BlockYolo("nms")(torch.from_numpy(frame).permute(2, 0, 1)[None] / 255).numpy()
    for layout in ("detect", "nms"):
        people = detect(export_yolo(tmp_path / "yolo.onnx", layout), frame)
        assert np.c_[people.boxes, people.scores] == pytest.approx(expected[:1, :5])


@pytest.mark.parametrize(("dynamic_axes", "height", "top"), [((), 96, 23), ((2, 3), 64, 7)])
def test_yolo_letterbox_centres_frame_on_grey(tmp_path, dynamic_axes, height, top):
    detector = YoloDetector(export_yolo(tmp_path / "yolo.onnx", dynamic_axes=dynamic_axes))
    expected = np.full((height, 128, 3), 114)
    expected[top : top + 49] = 0
    assert np.array_equal(detector._letterbox(np.zeros((98, 256, 3), np.uint8))[0], expected)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"names": {0: "kite", 1: "dog", 2: "car"}}, "0 'kite', 1 'dog'"),
        ({"names": "kite, dog"}, "Cannot use the metadata"),
        ({"names": {0: "person"}}, "not a YOLO layout for 1 classes"),
        ({"task": "obb"}, "got task obb"),
        ({"head": "RTDETRDecoder"}, "head RTDETRDecoder"),
    ],
)
def test_yolo_detector_rejects_unsuitable_metadata(tmp_path, metadata, message):
    with pytest.raises(InputError, match=message):
        detect(export_yolo(tmp_path / "yolo.onnx", **metadata), NOISE)


def test_embedder_is_rejected_as_detector(tmp_path):
    with pytest.raises(InputError, match="Pass an embedder as `model`"):
        detect(export_embedder(tmp_path / "a.onnx"), NOISE)


def build_torchvision_model(class_count):
    torch.manual_seed(0)
    model = models.get_model(TORCHVISION_NAME, weights_backbone=None, num_classes=class_count)
    for block in model.head.classification_head.module_list:
        block[1].bias.data[1::class_count] = torch.linspace(-1, 1, 6)
        block[1].bias.data[2::class_count] = torch.linspace(1.5, -1.5, 6)
    return model.eval()


@pytest.fixture(scope="module")
def torchvision_model():
    return build_torchvision_model(3)


@pytest.fixture(scope="module")
def torchvision_weights(torchvision_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("torchvision") / "weights.pth"
    torch.save({"model": torchvision_model.state_dict()}, path)
    return path


def test_torchvision_detector_matches_source_module(torchvision_model, torchvision_weights):
    with torch.no_grad():
        [output] = torchvision_model([torch.from_numpy(NOISE).permute(2, 0, 1) / 255])
    expected = output["boxes"][output["labels"] == 1].numpy()
    assert 0 < len(expected) < len(output["boxes"])
    for detector in (torchvision_model, f"torchvision/{TORCHVISION_NAME}:{torchvision_weights}"):
        assert detect(detector, NOISE, 0).boxes == pytest.approx(expected, abs=1e-3)


def test_torchvision_weights_are_downloaded_once_and_copied_into_index(
    torchvision_weights, footage, tmp_path, monkeypatch
):
    downloads = []

    def download(url, destination, hash_prefix):
        downloads.append((url, hash_prefix))
        shutil.copy(torchvision_weights, destination)

    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    for _ in range(2):
        model = person_search.load("histogram", detector=f"torchvision/{TORCHVISION_NAME}")
    person_search.index(footage / "still.png", tmp_path / "index", model)
    shutil.rmtree(tmp_path / "hub")

    assert person_search.load(tmp_path / "index").detector_fingerprint == model.detector_fingerprint
    [(url, hash_prefix)] = downloads
    assert Path(url).name == f"{TORCHVISION_NAME}_coco-{hash_prefix}.pth"


def test_torchvision_detector_reports_invalid_source(torchvision_weights, tmp_path, monkeypatch):
    def fail_download(*_):
        raise OSError("no connection")

    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    for source, message in [
        ("ssd300", "Did you mean 'ssd300_vgg16'"),
        (TORCHVISION_NAME, "no connection.*:FILE"),
        (f"{TORCHVISION_NAME}:missing.pth", "does not exist"),
        (f"{TORCHVISION_NAME}:{tmp_path}/other.pth", "do not match"),
    ]:
        with pytest.raises(InputError, match=message):
            detect(f"torchvision/{source}", NOISE)


def test_function_detector_is_clipped_thresholded_and_sorted():
    def find_people(image):
        boxes = [[-5, 0, 20, 40], [10, 10, 30, image.shape[0] + 9], [0, 0, 9, 9]]
        return boxes, torch.tensor([0.6, 0.9, 0.2], requires_grad=True)

    assert detect(find_people, NOISE).boxes.tolist() == [[10, 10, 30, 90], [0, 0, 20, 40]]
    assert len(detect(lambda image: ([], []), NOISE)) == 0


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (np.ones((2, 5)), "a pair"),
        (([[0, 0, 9, 9]], [0.9, 0.8]), r"shapes \(1, 4\) and \(2,\)"),
        (([[0, 0, 9, 9]], [3.5]), "Apply a sigmoid"),
        (([[0.1, 0.1, 0.5, 0.9]], [0.9]), "not fractions"),
    ],
)
def test_function_detector_output_is_validated(output, message):
    with pytest.raises(InputError, match=message):
        detect(lambda image: output, NOISE)
