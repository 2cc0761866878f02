import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from person_search import InputError, create_model, save_model
from person_search.config.loader import load_recipe
from person_search.models import weights
from person_search.models.factory import build_network
from person_search.models.weights import load_weights, quantize_rows, save_weights


@pytest.fixture
def network(tiny_config):
    return create_model(tiny_config)


@pytest.fixture
def weights_path(network, tmp_path):
    save_weights(tmp_path / "model.safetensors", network, {"steps": 7})
    return tmp_path / "model.safetensors"


def read_header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["person_search"])


def rewrite_weights(path, header, tensors=None):
    metadata = {"person_search": json.dumps(header)}
    save_file(tensors or load_file(path), path.with_name("edited.safetensors"), metadata)
    return path.with_name("edited.safetensors")


def test_weights_file_rebuilds_network(network, weights_path):
    loaded = load_weights(weights_path.parent)
    assert loaded.network.config == network.config
    assert loaded.provenance == {"steps": 7}
    torch.testing.assert_close(loaded.network.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_save_model_omits_criterion_and_keeps_other_files(network, tmp_path):
    expected_keys = set(network.state_dict())
    network.init_criterion(5)
    assert set(load_file(save_model(network, tmp_path / "a.safetensors"))) == expected_keys

    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(InputError, match="Refusing to overwrite"):
        save_model(network, tmp_path / "notes.txt")


def test_create_model_overrides_settings_of_trained_weights(weights_path):
    network = create_model(weights_path, identity_count=4, overrides={"model.head.nms": 0.25})
    assert network.config.head.nms == 0.25
    assert len(network.criterion[0].lookup_table) == 4
    with pytest.raises(InputError, match="do not match the network"):
        create_model(weights_path, overrides={"model.embedder.dim": 8})
    with pytest.raises(InputError, match=r"only model\.\* settings"):
        create_model(weights_path, overrides={"train.lr": 1})


def test_int8_storage_is_close_and_requantizes_losslessly(tiny_config, tmp_path):
    network = create_model(tiny_config, overrides={"model.embedder.dim": 64})
    key = "embedder.levels.res5.project.1.weight"
    save_weights(path := tmp_path / "a.safetensors", network, {}, half=True, int8=True)

    stored, expected = load_file(path), network.state_dict()[key]
    actual = load_weights(path).network.state_dict()[key]

    assert stored[key].dtype == torch.int8
    assert stored[key].abs().amax(1).eq(64).all()
    assert stored["backbone.body.conv1.weight"].dtype == torch.float16
    assert (actual - expected).abs().max() <= 1.001 * expected.abs().max() / 128
    assert quantize_rows(actual)[0].equal(stored[key])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/home/someone/resnet.pth", "resnet.pth"),
        ("someone/resnet.pth", "resnet.pth"),
        ("~/someone/resnet", "resnet"),
        ("timm/resnet18.tv_in1k", "timm/resnet18.tv_in1k"),
    ],
)
def test_local_pretrained_path_is_stored_as_file_name(tiny_config, tmp_path, source, expected):
    backbone = {"name": "resnet18", "pretrained": source}
    overrides = {"model": {"embed_crops": True, "backbone": backbone, "crop_backbone": backbone}}
    network = build_network(load_recipe(tiny_config, overrides).model)

    settings = read_header(save_model(network, tmp_path / "a.safetensors"))["model"]

    assert settings["backbone"]["pretrained"] == settings["crop_backbone"]["pretrained"] == expected


def test_shipped_names_resolve_unless_local_model_has_that_name(weights_path, monkeypatch):
    monkeypatch.chdir(weights_path.parent)
    assert weights.resolve_weights_path("default").parts[-2:] == ("models", "default.safetensors")
    weights_path.rename("default")
    assert load_weights("default").provenance == {"steps": 7}


def test_newer_format_raises_input_error(weights_path):
    with pytest.raises(InputError, match="format version 3"):
        load_weights(rewrite_weights(weights_path, read_header(weights_path) | {"version": 3}))


def test_missing_tensor_raises_input_error(weights_path):
    tensors = load_file(weights_path)
    del tensors["roi_heads.box_predictor.cls_score.bias"]
    with pytest.raises(InputError, match=r"box_predictor\.cls_score\.bias"):
        load_weights(rewrite_weights(weights_path, read_header(weights_path), tensors))


@pytest.mark.parametrize(("section", "key"), [("embedder", "kind"), ("backbone", "name")])
def test_unregistered_part_raises_input_error_and_is_not_imported(
    weights_path, monkeypatch, section, key
):
    weights_path.with_name("my_part.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(weights_path.parent)
    header = read_header(weights_path)
    header["model"][section][key] = "my_part"
    with pytest.raises(InputError, match=r"'my_part' is not registered.*`plugin`"):
        load_weights(rewrite_weights(weights_path, header))


def test_other_files_raise_input_error(tmp_path):
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "imagenet.safetensors")
    torch.save({"model": {}}, tmp_path / "other.pth")
    with pytest.raises(InputError, match="not a person_search model"):
        load_weights(tmp_path / "imagenet.safetensors")
    with pytest.raises(InputError, match="not a safetensors file"):
        load_weights(tmp_path / "other.pth")
    with pytest.raises(InputError, match="no model at"):
        load_weights(tmp_path)
