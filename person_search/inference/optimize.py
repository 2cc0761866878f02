"""Optimization of a trained network for inference, after which it cannot be trained or saved."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights
from torchvision.models.resnet import BasicBlock, Bottleneck

from person_search import __version__
from person_search.errors import InputError
from person_search.inference.calibration import outputs_match, run_calibration_images
from person_search.inference.device import Runtime
from person_search.layers.batch_norm import FrozenBatchNorm2d
from person_search.layers.cpu_kernels import FastConv2d, optimize_for_cpu
from person_search.models.backbones.base import BackboneBody
from person_search.models.backbones.timm_models import Stage, ViTBackbone
from person_search.models.backbones.torchvision_models import RESNETS
from person_search.models.base import BaseNetwork
from person_search.models.person_search_rcnn import PersonSearchRCNN
from person_search.structures import People
from person_search.utils.file_io import atomic_write, get_cache_path

CACHE_VERSION = 2
# Quantization error grows with depth: a ResNet-50 can pass the check and lose a point of mAP.
AUTO_INT8_BACKBONES = {"resnet18"}
CALIBRATION_SEED, CHECK_SEED = 0, 1
FIRST_STAGE_HEAD = "roi_heads.first_res5"


def optimize_for_inference(
    network: BaseNetwork, runtime: Runtime, fingerprint: str, *, int8_validated: bool = False
) -> Runtime:
    """Fuse and quantize `network` in place.

    Args:
        network: A trained network.
        runtime: The device and the requested precision.
        fingerprint: A hash of the weights, under which the int8 calibration is cached.
        int8_validated: Whether int8 is known to be accurate, so that "auto" need not check it.

    Returns:
        `runtime`, with "auto" replaced by the chosen precision.
    """
    fuse_conv_bn(optimize_for_cpu(network.eval().requires_grad_(False)))
    runtime.move_to_device(network)
    for module in network.modules():
        if isinstance(module, FastConv2d):
            module.kernel_cache = {}
    if runtime.precision not in ("auto", "int8"):
        return runtime
    if runtime.device.type == "cpu":
        runtime = replace(runtime, precision="int8") if int8_validated else runtime
        return replace(runtime, precision=_quantize(network, runtime, fingerprint))
    fp16_runtime = replace(runtime, precision="fp16")
    expected, actual = (
        run_calibration_images(network, candidate, CHECK_SEED)
        for candidate in (runtime, fp16_runtime)
    )
    return fp16_runtime if outputs_match(expected, actual) else replace(runtime, precision="fp32")


def fuse_conv_bn(network: nn.Module) -> None:
    """Fold each batch norm into the convolution before it, where the order is known for certain."""
    for parent in filter(_runs_children_in_order, list(network.modules())):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            is_conv = type(conv) in (nn.Conv2d, FastConv2d)
            if is_conv and type(norm) in (nn.BatchNorm2d, FrozenBatchNorm2d):
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    *_get_attributes(conv, "weight", "bias"),
                    *_get_attributes(norm, "running_mean", "running_var", "eps", "weight", "bias"),
                )
                parent.add_module(name, nn.Identity())


def _get_attributes(module: nn.Module, *names: str) -> list[Any]:
    return [getattr(module, name) for name in names]


def _runs_children_in_order(module: nn.Module) -> bool:
    """Return whether each batch norm in `module` reads only the child that is listed before it."""
    return (
        type(module).forward is nn.Sequential.forward
        or type(module) in (BasicBlock, Bottleneck, BackboneBody, Stage)
        or type(module).__module__ == "timm.models.resnet"
    )


def _quantize(network: BaseNetwork, runtime: Runtime, fingerprint: str) -> str:
    """Quantize the first candidate set of modules that passes the check, and return its name."""
    conv_modules, vit_modules = _get_conv_modules(network), _get_vit_modules(network)
    candidates = _get_candidates(network, list(conv_modules), list(vit_modules), runtime.precision)
    if list(candidates) == ["fp32"]:
        return "fp32"
    from person_search.inference import quantization, vit_quantization  # slow to import

    max_weight = quantization.get_max_weight()
    key = f"v{CACHE_VERSION}-{__version__}-{fingerprint}-{runtime.precision}-{max_weight}"
    cache_path = get_cache_path(f"int8-{key}.json")
    calibration = _read_cache(cache_path)

    @cache
    def quantize_module(name: str) -> nn.Module:
        if name in vit_modules:
            return vit_quantization.QuantizedViTBlocks(vit_modules[name])
        return quantization.QuantizedModule(conv_modules[name], calibration["ranges"][name])

    def apply_candidate(precision: str) -> BaseNetwork:
        quantized = {name: quantize_module(name) for name in candidates[precision]}
        _replace_modules(network, conv_modules | vit_modules | quantized)
        return network

    def run_check_images(network: BaseNetwork) -> list[People]:
        return run_calibration_images(network, runtime, CHECK_SEED)

    if not calibration:
        *checked, fallback = candidates
        expected = run_check_images(network) if checked else []
        observed = {name: quantization.ObservedModule(part) for name, part in conv_modules.items()}
        if observed:
            _replace_modules(network, observed)
            # A ViT embedder has no static ranges, and would take most of the time.
            run_calibration_images(network, runtime, CALIBRATION_SEED, embed=not vit_modules)
        calibration["ranges"] = {name: module.ranges for name, module in observed.items()}
        passing = (
            precision
            for precision in checked
            if outputs_match(expected, run_check_images(apply_candidate(precision)))
        )
        calibration["precision"] = next(passing, fallback)
        with suppress(OSError), atomic_write(cache_path) as file:  # the cache is optional
            file.write(json.dumps(calibration).encode())
    apply_candidate(calibration["precision"])
    return str(calibration["precision"])


def _get_conv_modules(network: BaseNetwork) -> dict[str, nn.Module]:
    """Return the modules that can be quantized statically, by name."""
    modules: dict[str, nn.Module] = {}
    for name, part, backbone in network.iter_backbone_parts():
        is_vgg_body = backbone.config.name == "vgg16" and part is backbone.body
        if backbone.config.name in RESNETS or is_vgg_body:  # VGG16's head is not convolutional
            modules[name] = part
    if "backbone.body" in modules and isinstance(network, PersonSearchRCNN):
        # With the ReLU included, the whole int8 range goes to non-negative values.
        modules["rpn.head.conv"] = nn.Sequential(network.rpn.head.conv, nn.ReLU())
    return modules


def _get_vit_modules(network: BaseNetwork) -> dict[str, nn.Module]:
    """Return the sequences of transformer blocks that can be quantized dynamically, by name."""
    names = [
        f"{name}.body.vit.blocks"
        for name, backbone in network.get_backbones().items()
        if isinstance(backbone, ViTBackbone) and backbone.has_standard_blocks
    ]
    return {name: network.get_submodule(name) for name in names}


def _get_candidates(
    network: BaseNetwork, conv_names: list[str], vit_names: list[str], precision: str
) -> dict[str, list[str]]:
    """Return the modules that each candidate precision quantizes. The last is used unchecked."""
    backbones = [backbone.config.name for backbone in network.get_backbones().values()]
    candidates = {"int8": conv_names + vit_names}
    if precision == "int8":
        if not candidates["int8"]:
            raise InputError(
                f"`precision='int8'` is not available for this {' and '.join(backbones)} model. "
                "It supports torchvision's ResNets and VGG16, and the output of a plain ViT."
            )
        return candidates
    if sum(name in AUTO_INT8_BACKBONES for name in backbones) + len(vit_names) < len(backbones):
        candidates = {}
    if vit_names and len(backbones) > 1:
        candidates["int8-embedder"] = vit_names
    if FIRST_STAGE_HEAD in conv_names:  # most of SeqNet's arithmetic, and no part of embeddings
        candidates["int8-first-head"] = [FIRST_STAGE_HEAD]
    return candidates | {"fp32": []}


def _replace_modules(network: BaseNetwork, modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        network.set_submodule(name, module)


def _read_cache(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
