import cv2
import numpy as np
import onnx
import pytest
import torch
from foreign_models import (
    CROP_SIZE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Embedder,
    export_embedder,
    export_graph,
    export_yolo,
)
from PIL import Image
from torch import nn
from torchvision import transforms

import person_search
from person_search import InputError

FRAME = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
BOXES = [[5 * index, 10, 5 * index + 10 + 3 * index, 30 + 4 * index] for index in range(19)]
NORMALIZE = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
# Each library's preprocessing of a PIL crop.
PREPROCESSORS = {
    "torchreid": transforms.Compose(
        [transforms.Resize(CROP_SIZE), transforms.ToTensor(), NORMALIZE]
    ),
    "boxmot": lambda crop: NORMALIZE(
        transforms.ToTensor()(cv2.resize(np.array(crop), CROP_SIZE[::-1]))
    ),
    "fast-reid": lambda crop: transforms.PILToTensor()(
        transforms.Resize(CROP_SIZE, transforms.InterpolationMode.BICUBIC)(crop)
    ).float(),
    "unit": transforms.Compose([transforms.Resize(CROP_SIZE), transforms.ToTensor()]),
}


@torch.no_grad()
def embed_in_torch(module, normalization):
    crops = [PREPROCESSORS[normalization](Image.fromarray(FRAME).crop(box)) for box in BOXES]
    return nn.functional.normalize(module(torch.stack(crops))).numpy()


@pytest.fixture(scope="module")
def graph_path(tmp_path_factory):
    return export_embedder(tmp_path_factory.mktemp("embedder") / "embedder.onnx")


@pytest.mark.parametrize(
    ("normalization", "batch_size", "dynamic_axes"),
    [("torchreid", 1, [0]), ("boxmot", 1, []), ("fast-reid", 4, []), ("unit", 1, [0])],
)
def test_onnx_embedder_matches_source_module(tmp_path, normalization, batch_size, dynamic_axes):
    module = Embedder(normalizes=normalization == "fast-reid")
    path = export_embedder(tmp_path / "a.onnx", module, batch_size, dynamic_axes)

    model = person_search.load(path, normalization=normalization)

    assert model.embed(FRAME, BOXES) == pytest.approx(
        embed_in_torch(module, normalization), abs=1e-5
    )
    assert model.embed(FRAME, []).shape == (0, 32)


def test_onnx_embedder_with_dynamic_size_uses_crop_size(tmp_path):
    path = export_embedder(tmp_path / "a.onnx", dynamic_axes=(0, 2, 3))
    model = person_search.load(path, normalization="unit", crop_size=CROP_SIZE)
    assert model.embed(FRAME, BOXES) == pytest.approx(embed_in_torch(Embedder(), "unit"), abs=1e-5)
    assert person_search.load(path, normalization="unit").info.fingerprint.endswith("256x128")


def test_onnx_embedder_takes_float16_and_returns_pooled_maps(tmp_path):
    module = nn.AvgPool2d(CROP_SIZE)
    path = export_graph(tmp_path / "a.onnx", module, (1, 3, *CROP_SIZE), dtype=torch.float16)
    model = person_search.load(path, normalization="unit")
    assert model.precision == "fp16"
    expected = embed_in_torch(nn.Sequential(module, nn.Flatten()), "unit")
    assert model.embed(FRAME, BOXES) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs `normalization`. Choose torchreid"),
        ({"normalization": "imagnet"}, "cannot use `normalization='imagnet'`"),
        ({"normalization": "unit", "crop_size": (64, 32)}, r"takes crops of \(32, 16\)"),
        ({"normalization": "unit", "crop_size": (0, 32)}, "a height and a width"),
    ],
)
def test_onnx_embedder_rejects_invalid_preprocessing(graph_path, options, message):
    with pytest.raises(InputError, match=message):
        person_search.load(graph_path, **options)


def test_load_rejects_normalization_for_own_models():
    with pytest.raises(InputError, match="apply only to another library's embedder"):
        person_search.load("histogram", normalization="torchreid")


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "no ONNX file"),
        (lambda path: path.write_text("not a graph"), "Cannot read"),
        (lambda path: path.touch(), "cannot load"),
        (export_yolo, "is a detector"),
        (lambda path: export_embedder(path, nn.Conv2d(3, 4, 1)), "one vector for each crop"),
        (lambda path: export_graph(path, nn.ReLU(), (32, 16, 3)), r"shape \(N, 3, H, W\)"),
    ],
)
def test_load_rejects_unsuitable_onnx_file(tmp_path, write_file, message):
    write_file(tmp_path / "a.onnx")
    with pytest.raises(InputError, match=message):
        person_search.load(tmp_path / "a.onnx", normalization="unit")


def test_index_embeds_external_tensor_data_in_its_copy(graph_path, footage, tmp_path):
    path, data_path = tmp_path / "a.onnx", tmp_path / "a.onnx.data"
    options = {"location": data_path.name, "size_threshold": 0}
    onnx.save(onnx.load(graph_path), path, save_as_external_data=True, **options)
    model = person_search.load(path, normalization="unit", detector="hog")
    person_search.index(footage / "still.png", tmp_path / "index", model)
    data_path.unlink()

    stored = person_search.load(tmp_path / "index")

    assert stored.info.fingerprint == model.info.fingerprint
    assert stored.embed(FRAME, BOXES) == pytest.approx(model.embed(FRAME, BOXES))
    with pytest.raises(InputError, match=r"a\.onnx\.data"):
        person_search.load(path, normalization="unit")


def test_module_embedder_matches_torch_in_evaluation_mode():
    module = nn.Sequential(Embedder(), nn.Dropout())
    model = person_search.load(module, normalization="torchreid", crop_size=CROP_SIZE)
    actual = model.embed(FRAME, BOXES)
    assert actual == pytest.approx(embed_in_torch(Embedder(), "torchreid"), abs=1e-5)
    with pytest.raises(InputError, match="Sequential needs `normalization`"):
        person_search.load(module)


def test_function_embedder_gets_copies_of_rgb_crops():
    def embed_and_erase(crops):
        means = [crop.mean((0, 1)) for crop in crops]
        for crop in crops:
            crop.fill(0)
        return means

    frame = np.full((50, 50, 3), (30, 40, 0), np.uint8)
    embeddings = person_search.load(embed_and_erase).embed(frame, [[0, 0, 9, 20]] * 20)
    assert embeddings == pytest.approx(np.array([[0.6, 0.8, 0]] * 20))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda crops: np.ones((1, 4)), r"shape \(2, D\)"),
        (lambda crops: np.full((2, 4), np.nan), "NaN"),
        (lambda crops: {"features": 1}, "array of numbers, got dict"),
    ],
)
def test_function_embedder_output_is_validated(function, message):
    with pytest.raises(InputError, match=message):
        person_search.load(function).embed(FRAME, BOXES[:2])


def test_callable_fingerprint_follows_weights():
    def get_fingerprints(seed):
        module = Embedder(seed)
        sources = module, module.forward, lambda batch: module(batch)
        return {person_search.load(item, normalization="unit").info.fingerprint for item in sources}

    assert get_fingerprints(0) == get_fingerprints(0)
    assert not get_fingerprints(0) & get_fingerprints(1)


def test_load_accepts_own_network_without_changing_it(tiny_config, tmp_path):
    network = person_search.create_model(tiny_config, identity_count=2).eval()
    keys = list(network.state_dict())
    path = person_search.save_model(network, tmp_path / "model.safetensors")

    actual, expected = (
        person_search.load(source, precision="fp32").embed(FRAME, BOXES[-2:])
        for source in (network, path)
    )

    assert actual == pytest.approx(expected)
    assert list(network.state_dict()) == keys


@pytest.mark.parametrize("argument", ["model", "detector"])
def test_torch_checkpoint_gets_export_instructions(tmp_path, argument):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    torch.save(Payload(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=r"yolo export.*torchreid"):
        person_search.load(**{"model": "histogram", argument: tmp_path / "weights.pt"})
    with pytest.raises(InputError, match="no other pickled objects"):
        person_search.load("histogram", detector=f"torchvision/ssd300_vgg16:{tmp_path}/weights.pt")
    assert not marker.exists()
