"""Each fast CPU kernel gives the outputs and gradients of the standard one."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision import ops
from torchvision.models import resnet18

from person_search import BackboneConfig, optimize_for_cpu
from person_search.inference.optimize import fuse_conv_bn
from person_search.layers import cpu_kernels
from person_search.layers.roi_pooler import RoIPooler
from person_search.models.backbones import build_backbone

# Inside, overhanging, tiny, empty and outside a map of 9x12 cells at stride 4.
ROIS = torch.tensor(
    [
        [0, 3.3, 2.1, 20.7, 33.9],
        [1, -9, -7, 60, 41],
        [1, 47, 35, 47.5, 36],
        [0, 8, 8, 8, 8],
        [1, 70, 70, 90, 90],
    ]
)


class NegatedConv2d(nn.Conv2d):
    def forward(self, x):
        return -super().forward(x)


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def with_gradients(output, *inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


def assert_close_in_norm(actual, expected):
    """Rounding errors scale with a whole tensor, not with each value."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() <= 1e-4 * expected_tensor.norm()


def assert_optimized_conv_matches(conv, x):
    layers = optimize_for_cpu(deepcopy(conv)), conv
    assert_close_in_norm(*(with_gradients(layer(x), x, *layer.parameters()) for layer in layers))


@pytest.mark.parametrize("size", [(8, 2), (4, 1), (1, 1), (3, 5)])
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_im2col_matches_conv2d(size, kernel_size, stride):
    conv = nn.Conv2d(4, 6, kernel_size, stride, kernel_size // 2)
    assert_optimized_conv_matches(conv, torch.randn(3, 4, *size, requires_grad=True))


@pytest.mark.parametrize("size", [(1, 1), (4, 1), (7, 7), (8, 8), (12, 6), (3, 9), (13, 18)])
def test_winograd_matches_conv2d(size, monkeypatch):
    calls, kernel = [], cpu_kernels.winograd_conv2d
    monkeypatch.setattr(cpu_kernels, "winograd_conv2d", lambda *a: calls.append(a) or kernel(*a))
    x = torch.randn(4, 64, *size, requires_grad=True)

    assert_optimized_conv_matches(nn.Conv2d(64, 5, 3, padding=1), x)

    assert calls


@pytest.mark.parametrize("size", [(4, 4), (12, 12)])
@pytest.mark.parametrize(
    ("conv_class", "options"),
    [
        (nn.Conv2d, {"padding": 2, "dilation": 2}),
        (nn.Conv2d, {"padding": 1, "groups": 64}),
        (nn.Conv2d, {"padding": 0}),
        (nn.Conv2d, {"padding": "same"}),
        (nn.Conv2d, {"padding": 1, "padding_mode": "reflect"}),
        (nn.Conv2d, {"padding": 1, "kernel_size": 2}),
        (nn.Conv2d, {"padding": 1, "dtype": torch.float64}),
        (NegatedConv2d, {"padding": 1}),
    ],
)
def test_optimize_for_cpu_preserves_other_convolutions(size, conv_class, options):
    conv = conv_class(64, 64, **{"kernel_size": 3} | options)
    x = torch.randn(4, 64, *size, dtype=conv.weight.dtype, requires_grad=True)
    assert_optimized_conv_matches(conv, x)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("size", "sampling_ratio"), [((14, 14), 2), ((3, 2), 2), ((3, 2), 0)])
def test_embedding_bag_roi_align_matches_torchvision(size, sampling_ratio, aligned):
    pooler = optimize_for_cpu(RoIPooler(size, 4, sampling_ratio, aligned))
    x = torch.randn(2, 5, 9, 12, requires_grad=True)

    actual = with_gradients(pooler(x, ROIS), x)

    expected = with_gradients(ops.roi_align(x, ROIS, size, 1 / 4, sampling_ratio, aligned), x)
    assert isinstance(pooler, cpu_kernels.FastRoIAlign)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_deferred_roi_align_matches_pooling_first(fused):
    res5 = build_backbone(BackboneConfig(name="resnet50", pretrained=None)).res5.eval()
    nn.init.normal_(res5.layer4[0].bn1.bias)
    pooler = RoIPooler((5, 4), 12, 2, aligned=False)
    x = torch.randn(2, 1024, 3, 4, requires_grad=True)
    expected = with_gradients(pooler.apply_head(res5, x, ROIS), x)
    optimize_for_cpu(nn.ModuleList([pooler, res5]))
    if fused:
        fuse_conv_bn(res5)
    pooler.register_forward_pre_hook(lambda *_: pytest.fail("pooling was not deferred"))

    assert_close_in_norm(with_gradients(pooler.apply_head(res5, x, ROIS), x), expected)


def test_fuse_conv_bn_preserves_outputs():
    network = nn.Sequential(*list(resnet18().children())[:-2])
    network(torch.randn(4, 3, 32, 32))  # updates the running statistics
    images = torch.randn(1, 3, 64, 64)
    expected = network.eval()(images)

    fuse_conv_bn(network)

    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    torch.testing.assert_close(network(images), expected, atol=1e-3, rtol=1e-3)


def test_fuse_conv_bn_skips_modules_with_unknown_order():
    class PreActivation(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.conv(self.norm(x))

    block, x = PreActivation().eval(), torch.randn(1, 3, 4, 4)
    nn.init.normal_(block.norm.weight)
    expected = block(x)
    fuse_conv_bn(block)
    torch.testing.assert_close(block(x), expected)
