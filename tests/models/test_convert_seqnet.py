import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from benchmarks.stock_seqnet import StockSeqNet

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe
from person_search.inference.device import Runtime
from person_search.inference.predictor import JointPredictor
from person_search.media.image import read_image, resize_image
from person_search.models.convert_seqnet import read_seqnet
from person_search.models.factory import build_network
from person_search.models.torch_files import load_torch_file
from person_search.models.weights import load_weights

SHARED = Path(__file__).parents[3] / "shared"
SIDES, PROPOSALS = (150, 250), 16


@pytest.fixture(scope="module")
def reference_model():
    """With seeded weights that keep activations in range, and scores on both sides of 0.5."""
    torch.manual_seed(0)
    model = StockSeqNet(SIDES, PROPOSALS)
    for name, tensor in model.state_dict().items():
        if name.endswith("bn3.weight"):
            tensor.fill_(0.3)
        elif name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("running_mean"):
            tensor.normal_(std=0.1)
    model.roi_heads.faster_rcnn_predictor.cls_score.bias.data[1] += 0.5
    return model


@pytest.fixture(scope="module")
def checkpoint(reference_model, tmp_path_factory):
    """As SeqNet's training wrote it, under torch 1.2 and torchvision 0.4."""
    state = {
        key.replace("conv.0.0.", "conv."): tensor
        for key, tensor in reference_model.state_dict().items()
    }
    state["roi_heads.reid_loss.lut"] = torch.zeros(482, 256)
    state["roi_heads.reid_loss.cq"] = torch.zeros(500, 256)
    optimizer = torch.optim.SGD(reference_model.rpn.parameters(), 0.003, 0.9)
    content = {
        "model": state,
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [16]).state_dict(),
        "epoch": 17,
    }
    path = tmp_path_factory.mktemp("seqnet") / "epoch_17.pth"
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture(scope="module")
def converted(checkpoint):
    return load_weights(
        person_search.convert(checkpoint, checkpoint.with_name("converted"))
    ).network


@pytest.fixture(scope="module")
def predictor(converted):
    frames = {"short_side": SIDES[0], "long_side": SIDES[1]}
    overrides = {"model.frames": frames, "model.proposals.test_count": PROPOSALS}
    network = build_network(load_recipe("seqnet", overrides).model)
    network.load_state_dict(converted.state_dict())
    return JointPredictor(
        person_search.optimize_for_cpu(network), Runtime.from_options("cpu", "fp32")
    )


def assert_detections_close(actual, boxes, scores, embeddings):
    assert len(actual) == len(boxes) > 0
    np.testing.assert_allclose(actual.boxes, boxes, atol=0.05)
    np.testing.assert_allclose(actual.scores, scores, atol=1e-3)
    np.testing.assert_allclose(actual.embeddings, embeddings, atol=1e-3)


@pytest.mark.parametrize("size", [(384, 511), (401, 233), (97, 97), (90, 403)])
def test_converted_model_matches_torchvision_implementation(
    reference_model, predictor, scenes, size
):
    pixels, query = (
        resize_image(read_image(scenes / "images/test/00000.jpg"), *size),
        [11.5, 7, 48, 83],
    )
    *people, embedding = reference_model(pixels, query)

    features = predictor.encode_image(pixels)

    assert_detections_close(features.detect(0.5), *people)
    assert_detections_close(features.detect(0.05)[: len(people[0])], *people)
    np.testing.assert_allclose(features.embed(np.array([query]))[0], embedding, atol=1e-3)


def test_converted_model_matches_published_outputs(real_data, tmp_path):
    if not SHARED.exists():
        pytest.skip("the reference frames are absent")
    reference = json.loads((SHARED / "reference/seqnet_outputs.json").read_text())
    weights = person_search.convert(real_data("seqnet.pth"), tmp_path / "seqnet.safetensors")
    model = person_search.load(weights, precision="fp32")
    for frame in reference["frames"]:
        columns = (
            [person[key] for person in frame["people"]] for key in ("box", "score", "embedding")
        )
        assert_detections_close(*model.find([SHARED / frame["image"]]), *columns)
    query = reference["query"]
    [embedding] = model.embed(SHARED / query["image"], [query["box"]])
    np.testing.assert_allclose(embedding, query["embedding"], atol=1e-3)


def test_converted_model_has_published_settings(converted):
    assert converted.config == load_recipe("seqnet-prw").model
    assert converted.config.confidence_weighting


def test_read_seqnet_accepts_bare_state_dict_with_newer_rpn_keys(
    reference_model, converted, tmp_path
):
    assert "rpn.head.conv.0.0.weight" in reference_model.state_dict()
    torch.save(reference_model.state_dict(), tmp_path / "new.pth")
    torch.testing.assert_close(
        read_seqnet(tmp_path / "new.pth").state_dict(), converted.state_dict()
    )


def test_convert_lists_missing_and_unexpected_keys(cli, tmp_path):
    torch.save({"model": torchvision.models.resnet18().layer1.state_dict()}, tmp_path / "a.pth")
    output = cli("convert", tmp_path / "a.pth", "--out", tmp_path / "out")
    assert output.code == 1
    assert "Missing keys: 'backbone.bn1.bias'" in output.err
    assert "Unexpected keys: '0.bn1.bias'" in output.err
    assert not (tmp_path / "out").exists()


def test_read_seqnet_names_tensor_of_wrong_shape(reference_model, tmp_path):
    state = {key: torch.zeros(3) for key in reference_model.state_dict()}
    torch.save(state, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"'backbone.conv1.weight' has shape \(3,\)"):
        read_seqnet(tmp_path / "a.pth")


def test_load_torch_file_reads_legacy_views_and_dtypes(tmp_path):
    matrix = torch.arange(24.0).view(4, 6)
    content = {
        "model": {"a": torch.nn.Parameter(matrix), "b": matrix.T[1:, 2:], "c": torch.tensor(7)},
        "epoch": 3,
    }
    torch.save(content, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_torch_file(path), content, rtol=0, atol=0)

    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match="is truncated"):
        read_seqnet(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_read_seqnet_does_not_execute_pickled_code(tmp_path, zipped):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    content = {"model": {}, "extra": MakesDirectory()}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="code is never executed"):
        read_seqnet(tmp_path / "a.pth")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("content", [b"", b"<html>Quota exceeded</html>", b"PK\x03\x04cut"])
def test_read_seqnet_raises_input_error_for_corrupt_file(tmp_path, content):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(InputError, match="is truncated, is not a PyTorch checkpoint"):
        read_seqnet(tmp_path / "a.pth")


def test_convert_does_not_overwrite_checkpoint(checkpoint):
    with pytest.raises(InputError, match="it is the input"):
        person_search.convert(checkpoint, checkpoint)
