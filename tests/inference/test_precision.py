import numpy as np
import pytest
import timm
import torch
from torch import nn

import person_search
from person_search import BackboneConfig, InputError, create_model, save_model
from person_search.inference import optimize
from person_search.inference.device import Runtime
from person_search.inference.quantization import ObservedModule, QuantizedModule
from person_search.inference.vit_quantization import QuantizedViTBlocks
from person_search.media.image import read_image
from person_search.models.backbones import build_backbone
from person_search.models.weights import INT8_VALIDATED, load_weights, save_weights


@pytest.fixture(scope="module")
def frames(scenes):
    return sorted((scenes / "images/test").iterdir())[:6]


@pytest.mark.parametrize(
    ("name", "part", "shape"),
    [
        ("resnet18", "body", (1, 3, 70, 50)),
        ("resnet18", "res5", (6, 256, 8, 2)),
        ("resnet50", "res5", (2, 1024, 5, 5)),
    ],
)
def test_static_int8_approximates_fp32(name, part, shape):
    torch.manual_seed(0)
    backbone = build_backbone(BackboneConfig(name=name, pretrained=None))
    module, x = getattr(backbone, part).eval().requires_grad_(False), torch.randn(shape)
    optimize.fuse_conv_bn(module)
    expected = (observed := ObservedModule(module))(x)

    quantized = QuantizedModule(module, observed.ranges)

    actual, empty = quantized(x), quantized(x[:0])
    for level in expected if part == "body" else [...]:
        assert 0 < (actual[level] - expected[level]).norm() < 0.1 * expected[level].norm()
        assert empty[level].shape == (0, *expected[level].shape[1:])


@torch.no_grad()
def test_dynamic_int8_approximates_vit_blocks_independently_of_batch():
    torch.manual_seed(0)
    blocks = timm.create_model("vit_small_patch14_dinov2", img_size=28, depth=2).blocks.eval()
    for parameter in blocks.parameters():
        parameter.normal_(std=0.05 if parameter.ndim > 1 else 0.5)
    tokens = torch.randn(3, 9, 384)

    quantized = QuantizedViTBlocks(blocks)

    actual, expected = quantized(tokens), blocks(tokens)
    assert 0 < (actual - expected).norm() < 0.05 * (expected - tokens).norm()
    assert quantized(tokens[1:2]).equal(actual[1:2])


def test_joint_model_with_vit_crop_backbone_runs_in_int8(run_directory, frames, tmp_path):
    trained = create_model(run_directory)
    settings = {
        "embed_crops": True,
        "crops": [56, 28],
        "crop_backbone": {"name": "timm/vit_small_patch14_dinov2", "pretrained": None},
        "embedder.kind": "bnneck",
    }
    network = create_model(run_directory / "config.yaml", overrides={"model": settings})
    for name in ("backbone", "rpn", "roi_heads"):
        network.get_submodule(name).load_state_dict(trained.get_submodule(name).state_dict())
    save_weights(path := tmp_path / "a.safetensors", network, {}, half=True, int8=True)

    float_model, int8_model = (
        person_search.load(path, device="cpu", precision=p) for p in ("fp32", "auto")
    )

    [people] = int8_model.find(frames[:1])
    cosines = (people.embeddings * float_model.embed(frames[0], people.boxes)).sum(1)
    assert int8_model.precision == "int8"
    assert cosines.min() > 0.99
    assert not np.array_equal(people.embeddings, float_model.embed(frames[0], people.boxes))
    [detected] = person_search.load("histogram", detector=path, device="cpu").find(frames[:1])
    np.testing.assert_array_equal(detected.boxes, people.boxes)


def test_unsupported_backbone_stays_in_fp32_and_rejects_int8(tiny_config, tmp_path):
    network = create_model(tiny_config, overrides={"model.backbone.name": "timm/test_convnext"})
    path = save_model(network, tmp_path / "a.safetensors")

    assert person_search.load(path, device="cpu").precision == "fp32"
    with pytest.raises(InputError, match="not available for this timm/test_convnext model"):
        person_search.load(path, precision="int8")


def test_int8_detections_match_fp32(run_directory, frames):
    expected, actual = (
        person_search.load(run_directory, precision=p).find(frames, 0.8) for p in ("fp32", "int8")
    )
    cosines = [
        (a.embeddings @ b.embeddings.T).max(1) for a, b in zip(expected, actual, strict=True)
    ]
    assert 0.97 < np.median(np.concatenate(cosines)) < 1


def test_int8_results_do_not_depend_on_earlier_frames(run_directory, frames):
    model = person_search.load(run_directory, precision="int8")
    white_frame = np.full((300, 700, 3), 255, np.uint8)
    first, _, repeated = model.find([frames[0], white_frame, frames[0]])
    np.testing.assert_array_equal(first.embeddings, repeated.embeddings)
    assert len(first)


def test_auto_precision_falls_back_to_fp32_when_int8_check_fails(run_directory, tmp_path):
    network = create_model(run_directory)
    block = network.backbone.body.layer1[0]
    # One unused channel is so large that the others quantize to zero.
    with torch.no_grad():
        nn.init.constant_(block.bn1.bias[:1], 1e4)
        block.conv2.weight[:, 0] = 0
    path = save_model(network, tmp_path / "outlier.safetensors")

    assert person_search.load(path, device="cpu").precision == "fp32"
    assert person_search.load(path, precision="int8").precision == "int8"


def test_auto_precision_skips_check_for_validated_weights(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(optimize, "outputs_match", lambda *_: False)
    path = tmp_path / "a.safetensors"
    save_weights(path, create_model(run_directory), {INT8_VALIDATED: True})

    assert person_search.load(path, device="cpu").precision == "int8"
    assert person_search.load(path, device="cpu", precision="fp32").precision == "fp32"


def test_calibration_is_cached_and_rebuilt_if_corrupt(run_directory, frames, tmp_path, monkeypatch):
    monkeypatch.setattr(optimize, "get_cache_path", tmp_path.joinpath)
    [expected] = person_search.load(run_directory, device="cpu").find(frames[:1])
    [cache_path] = tmp_path.iterdir()
    assert load_weights(run_directory).compute_fingerprint() in cache_path.name
    with monkeypatch.context() as patch:
        patch.delattr(optimize, "run_calibration_images")
        [actual] = person_search.load(run_directory, device="cpu").find(frames[:1])
    np.testing.assert_array_equal(actual.embeddings, expected.embeddings)

    content = cache_path.read_bytes()
    cache_path.write_bytes(content[:100])
    person_search.load(run_directory, device="cpu")
    assert cache_path.read_bytes() == content


def test_train_rejects_int8(tiny_config, scenes, tmp_path):
    with pytest.raises(InputError, match="int8"):
        person_search.train(tiny_config, scenes, tmp_path, precision="int8")


def test_find_copies_frames_from_reused_buffer(model, frames):
    def read_frames():
        buffer = read_image(frames[0])
        for frame in frames:
            buffer[:] = read_image(frame)
            yield buffer

    for actual, expected in zip(model.find(read_frames()), model.find(frames), strict=True):
        np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_each_local_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    environment = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "RANK": 1, "LOCAL_RANK": 1}
    for name, value in (environment | {"MASTER_ADDR": "localhost"}).items():
        monkeypatch.setenv(name, str(value))

    assert Runtime.from_options("auto").device == torch.device("cuda:1")
    with pytest.raises(InputError, match="2 processes on one GPU"):
        Runtime.from_options("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert Runtime.from_options("cuda:0").device == torch.device("cuda:0")
