import copy

import httpx2
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.layers import resample_abs_pos_embed

from person_search import (
    BackboneConfig,
    InputError,
    create_model,
    optimize_for_cpu,
    register_backbone,
)
from person_search.inference.optimize import fuse_conv_bn
from person_search.models import backbones
from person_search.models.backbones import build_backbone

VIT, VIT_CROP_SIZE = "timm/test_vit3", (64, 32)
TARGET = {"boxes": torch.tensor([[20.0, 10, 50, 90]]), "person_ids": torch.tensor([1])}


@pytest.fixture(autouse=True)
def _isolate_registries(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(backbones, "BACKBONES", dict(backbones.BACKBONES))


def create_backbone(name="resnet18", pretrained=None, crop_size=None, **settings):
    config = BackboneConfig(name=name, pretrained=pretrained and str(pretrained), **settings)
    backbone = build_backbone(config, crop_size).eval()
    backbone.load_pretrained()
    return backbone


def randomize_weights(model):
    """Perturb all parameters and running statistics, so that no residual branch is zero."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(0.2 * torch.rand_like(tensor))
    return model.eval()


@pytest.mark.parametrize("split", ["layer2", "layer3.0", "layer3"])
@pytest.mark.parametrize(("suffix", "prefix"), [(".pth", "module."), (".safetensors", "")])
def test_split_resnet_matches_torchvision(split, suffix, prefix, tmp_path):
    resnet, path = randomize_weights(torchvision.models.resnet18()), tmp_path / f"resnet{suffix}"
    state = {prefix + key: tensor for key, tensor in resnet.state_dict().items()}
    (torch.save if suffix == ".pth" else save_file)(state, path)
    images = torch.randn(1, 3, 64, 64)

    actual = create_backbone(pretrained=path, split=split, frozen_norm="stem")(images)["res5"]

    torch.testing.assert_close(actual, torch.nn.Sequential(*list(resnet.children())[:-2])(images))


def test_last_blocks_keeps_first_blocks_of_layer4(tmp_path):
    resnet = torchvision.models.resnet18().eval()
    save_file(resnet.state_dict(), path := tmp_path / "resnet.safetensors")
    features = torch.randn(1, 256, 6, 4)
    actual = create_backbone(pretrained=path, last_blocks=1).res5(features)
    torch.testing.assert_close(actual, resnet.layer4[0](features))


def test_vgg_matches_torchvision(monkeypatch):
    vgg, images = torchvision.models.vgg16(init_weights=False).eval(), torch.randn(1, 3, 224, 224)
    monkeypatch.setattr(backbones.base, "read_pretrained", lambda _: vgg.state_dict())

    with torch.no_grad():
        features = create_backbone("vgg16", "vgg16.pth")(images)
        expected = vgg.classifier[:-1](vgg.features(images).flatten(1))

    assert features["roi_input"].shape == (1, 512, 14, 14)
    torch.testing.assert_close(features["res5"], expected[..., None, None])


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet", "swin_tiny_patch4_window7_224"])
def test_timm_stages_match_timm_forward_features(name, tmp_path):
    model = randomize_weights(timm.create_model(name))
    save_file(model.state_dict(), path := tmp_path / "weights.safetensors")
    images = torch.randn(1, *model.pretrained_cfg["input_size"])

    with torch.no_grad():
        backbone = create_backbone(f"timm/{name}", path, frozen_norm="all")
        actual, expected = backbone(images)["res5"], model.forward_features(images)

    if name.startswith("swin"):
        expected = expected.permute(0, 3, 1, 2)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert backbone.strides == {"layer1": 4, "layer2": 8, "layer3": 16}
    assert backbone.image_mean == model.pretrained_cfg["mean"]
    assert backbone.res5(torch.zeros(0, backbone.channels["roi_input"], 4, 2)).shape[0] == 0


def test_vit_features_average_to_class_token_plus_mean_patch_token(tmp_path):
    source = timm.create_model("vit_small_patch14_dinov2", img_size=70, depth=12)
    save_file(state := randomize_weights(source).state_dict(), path := tmp_path / "vit.safetensors")
    reference = timm.create_model("vit_small_patch14_dinov2", img_size=(56, 28)).eval()
    position_embeddings = resample_abs_pos_embed(state["pos_embed"], [4, 2], [5, 5])
    reference.load_state_dict(state | {"pos_embed": position_embeddings})
    images = torch.randn(2, 3, 56, 28)

    features = create_backbone("timm/vit_small_patch14_dinov2", path, (56, 28))(images)

    tokens = reference.forward_features(images)
    assert features["res5"].shape == features["layer1"].shape == (2, 384, 4, 2)
    torch.testing.assert_close(features["res5"].mean((2, 3)), tokens[:, 0] + tokens[:, 1:].mean(1))


def test_vit_stages_are_quarters_of_its_blocks():
    backbone = create_backbone(
        VIT, crop_size=VIT_CROP_SIZE, frozen="layer1", last_blocks=1, drop_path=0.5
    )
    parameters = dict(backbone.body.named_parameters())

    depths = {backbone.get_depth(name) for name, p in parameters.items() if p.requires_grad}

    assert len(backbone.get_blocks(backbone.body)) == 8  # of 9, in quarters of 2
    assert depths == set(range(6))
    assert backbone.get_depth("vit.pos_embed") == 8
    images = torch.randn(8, 3, *VIT_CROP_SIZE)
    assert not backbone.train()(images)["res5"].equal(backbone(images)["res5"])


def test_pretrained_depths_cover_backbones_and_res5_copies(tiny_config):
    network = create_model(tiny_config, overrides={"model.embedder.kind": "mspn"})
    depths = network.get_pretrained_depths()

    assert depths["backbone.body.conv1.weight"] == 4
    assert depths["backbone.body.layer3.0.conv1.weight"] == 1
    assert depths["embedder.branches.2.layer4.1.conv1.weight"] == 0
    assert not any(name.startswith(("rpn.", "roi_heads.", "embedder.reducers.")) for name in depths)
    assert len(network.get_blocks()) == 8 + 3 * 2


def build_dilated_resnext(config):
    return torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck,
        [1, 1, 1, 2],
        groups=2,
        width_per_group=32,
        replace_stride_with_dilation=[False, False, True],
    )


@pytest.mark.parametrize(
    "name", ["timm/test_convnext", "timm/swin_tiny_patch4_window7_224", "dilated_resnext"]
)
def test_backbone_trains_and_optimizes_in_joint_network(tiny_config, name):
    register_backbone("dilated_resnext")(build_dilated_resnext)
    network = create_model(tiny_config, identity_count=2, overrides={"model.backbone.name": name})
    optimized = optimize_for_cpu(copy.deepcopy(randomize_weights(network).train()))
    images = [torch.rand(3, 96, 128)]

    expected, actual = (
        model(images, [TARGET], scale=1, seeds=[0]) for model in (network, optimized)
    )
    sum(actual.values()).backward()

    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert all(parameter.grad.isfinite().all() for parameter in optimized.parameters())
    fuse_conv_bn(optimized.eval())
    with torch.no_grad():
        expected, actual = (
            model(images, scale=1, boxes=[TARGET["boxes"]]) for model in (network.eval(), optimized)
        )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dropblock", [0, 0.1])
def test_dropblock_applies_only_in_training(dropblock):
    body, images = create_backbone(dropblock=dropblock).body, torch.randn(2, 3, 96, 64)
    assert body(images)["layer3"].equal(body(images)["layer3"])
    assert body.train()(images)["layer3"].equal(body(images)["layer3"]) == (not dropblock)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet19", {}, "not registered. Did you mean 'resnet18'"),
        ("timm/convnext_tinny", {}, "Did you mean 'convnext_tiny'"),
        ("timm/local-dir:weights", {}, "not a timm model"),
        (VIT, {}, "single stride"),
        ("timm/xcit_nano_12_p16_224", {"crop_size": VIT_CROP_SIZE}, "fixed grid of patches"),
        ("timm/mixer_s32_224", {}, "needs 4 consecutive feature stages"),
        ("timm/swin_tiny_patch4_window7_224", {"last_stride": 1}, "last_stride=1 does not apply"),
        ("timm/test_convnext", {"split": "layer3.0"}, "no such block"),
        ("resnet18", {"split": "layer3.2"}, "no such block"),
        ("resnet18", {"drop_path": 0.1}, "needs a timm backbone"),
        ("vgg16", {"last_blocks": 1, "pretrained": "a.pth"}, "last_blocks=1 does not apply"),
        ("stageless", {}, "must be a module with the children layer1"),
    ],
)
def test_unsuitable_backbone_raises_input_error(name, settings, message):
    register_backbone("stageless")(lambda config: torch.nn.Conv2d(3, 8, 3))
    with pytest.raises(InputError, match=message):
        create_backbone(name, **settings)


def test_timm_model_with_logic_between_stages_raises_input_error(monkeypatch):
    resnet_class = timm.models.ResNet
    forward_features = resnet_class.forward_features
    monkeypatch.setattr(
        resnet_class, "forward_features", lambda self, x: forward_features(self, -x)
    )
    with pytest.raises(InputError, match="do not run as a plain sequence"):
        create_backbone("timm/test_resnet")


def test_registering_taken_name_raises_input_error():
    with pytest.raises(InputError, match="'resnet18' is already registered"):
        register_backbone("resnet18")(build_dilated_resnext)


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18"])
def test_pretrained_weights_of_deeper_model_raise_input_error(name, tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "deeper.pth")
    with pytest.raises(InputError, match=f"does not hold {name} weights"):
        create_backbone(name, tmp_path / "deeper.pth")


@pytest.mark.parametrize("error", [httpx2.RemoteProtocolError, RuntimeError, OSError])
def test_interrupted_download_raises_input_error(monkeypatch, error):
    def download(*_):
        raise error("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=f"Cannot download 'owner/name' .*{error.__name__}"):
        create_backbone(pretrained="owner/name")
