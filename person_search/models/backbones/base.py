"""A backbone, split into a body that runs on whole images and a res5 head that runs on RoIs."""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn
from torchvision.ops import drop_block2d

from person_search.config.schema import BackboneConfig
from person_search.errors import InputError
from person_search.layers.batch_norm import FrozenBatchNorm2d
from person_search.models.pretrained import read_pretrained

type FeatureDict = dict[str, Tensor]  # feature maps (N, C, h, w) by level name
type StateDict = dict[str, Tensor]

BODY_LEVELS = "layer1", "layer2", "layer3"
STAGES = (*BODY_LEVELS, "layer4")
IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225
DROPBLOCK_SIZE = 5
PROBE_SIZE = 128, 128  # of the input from which channel counts and strides are inferred


class BackboneBody(nn.Sequential):
    """The layers that run on whole images: by default those up to C4, at stride 16."""

    dropblock = 0.0
    out_features: Collection[str] = BODY_LEVELS

    def forward(self, x: Tensor) -> FeatureDict:
        """Return the feature map (B, C, H / stride, W / stride) of each of `out_features`."""
        features = {}
        for name, module in self.named_children():
            x = module(x)
            if self.training and self.dropblock and name in ("layer2", "layer3"):
                odd_block_size = (min(DROPBLOCK_SIZE, *x.shape[2:]) - 1) | 1
                x = drop_block2d(x, self.dropblock, odd_block_size)
            if name in self.out_features:
                features[name] = x
        return features


class Res5Head(nn.Sequential):
    """The backbone's last stage, with any earlier blocks that follow the split."""

    def copy(self, stride: int | None = None) -> Self:
        """Return a copy with the same weights. With `stride=1` it does not downsample."""
        head = deepcopy(self)
        if stride == 1:
            head.remove_last_stride()
        return head

    def remove_last_stride(self) -> None:
        for name, module in list(self.named_modules()):
            if name.partition(".")[0] == "layer4" and getattr(module, "stride", 1) in (2, (2, 2)):
                if isinstance(module, nn.Conv2d):
                    module.stride = 1, 1
                elif isinstance(module, nn.AvgPool2d | nn.MaxPool2d):
                    self.set_submodule(name, nn.Identity())


class Backbone(nn.Module):
    """An image classification network without its classifier.

    Attributes:
        body: The layers that run on whole images.
        res5: The remaining layers, which run on RoIs or on the body's output.
        roi_level: The name of the body's last level, from which RoIs are pooled.
        channels: The channel count of each level, "roi_input" and "res5" included.
        strides: The stride of each of the body's levels.
        image_mean, image_std: The normalization that the pretrained weights expect.
    """

    image_mean: Sequence[float] = IMAGENET_MEAN
    image_std: Sequence[float] = IMAGENET_STD

    def __init__(
        self,
        config: BackboneConfig,
        body: BackboneBody,
        res5: Res5Head,
        probe_size: tuple[int, int] = PROBE_SIZE,
    ) -> None:
        super().__init__()
        self.config = config
        self.body = body
        self.res5 = res5
        self.roi_level = config.split.partition(".")[0]
        with self._probe(f"an input of size {probe_size}"):
            features = self(torch.zeros(1, 3, *probe_size))
        self.channels = {name: feature_map.shape[1] for name, feature_map in features.items()}
        self.strides = {
            name: 2 ** round(math.log2(probe_size[0] / feature_map.shape[2]))
            for name, feature_map in features.items()
            if name in BODY_LEVELS
        }
        if config.frozen_norm != "none":
            self._freeze_batch_norms(body)
        if config.frozen_norm == "all":
            self._freeze_batch_norms(res5)

    def forward(self, images: Tensor, res5: nn.Module | None = None) -> FeatureDict:
        """Run all layers on normalized `images` (N, 3, H, W).

        Args:
            images: The input batch.
            res5: A head to use instead of the backbone's own.

        Returns:
            The body's features, with "roi_input" and "res5" added.
        """
        features: FeatureDict = self.body(images)
        roi_input = features[self.roi_level]
        head = self.res5 if res5 is None else res5
        return features | {"roi_input": roi_input, "res5": head(roi_input)}

    def get_res5_shape(self, roi_size: tuple[int, int]) -> torch.Size:
        """Return the shape (C, h, w) of the res5 features of one RoI of `roi_size`."""
        with self._probe(f"model.head.roi_size={list(roi_size)}"):
            output: Tensor = self.res5(torch.zeros(1, self.channels["roi_input"], *roi_size))
        return output.shape[1:]

    def get_depth(self, parameter_name: str) -> int:
        """Return the number of stages after the parameter of this name in `body` or `res5`."""
        stage = parameter_name.partition(".")[0]
        return STAGES[::-1].index(stage) if stage in STAGES else len(STAGES)

    def get_blocks(self, part: nn.Module) -> list[nn.Module]:
        """Return the residual blocks of `part`, which is `body`, `res5` or a copy of `res5`."""
        return [block for stage in part.children() for block in find_blocks(stage)]

    def load_pretrained(self) -> None:
        """Load the weights that `config.pretrained` names, if it is set."""
        if (source := self.config.pretrained) is None:
            return
        state = self.convert_state_dict(read_pretrained(source))
        expected = self.body.state_dict() | self.res5.state_dict()
        # A deeper model has surplus blocks. Those that `last_blocks` drops do not count.
        complete_stages = BODY_LEVELS if self.config.last_blocks else STAGES
        keys = expected.keys() | {key for key in state if key.partition(".")[0] in complete_stages}
        for key in sorted(key for key in keys if not key.endswith("num_batches_tracked")):
            if key not in state or key not in expected or state[key].shape != expected[key].shape:
                raise InputError(
                    f"{source} does not hold {self.config.name} weights: '{key}' does not match. "
                    "Set backbone.pretrained to weights for backbone.name, or to null."
                )
            expected[key].copy_(state[key])

    def convert_state_dict(self, state: StateDict) -> StateDict:
        """Rename pretrained tensors to the keys of `body` and `res5`."""
        return state

    def _freeze_batch_norms(self, part: nn.Module) -> None:
        for name, module in list(part.named_modules()):
            if type(module) is nn.BatchNorm2d:
                part.set_submodule(name, FrozenBatchNorm2d.from_batch_norm(module))

    @contextmanager
    def _probe(self, description: str) -> Iterator[None]:
        """Run layers without changing their state, and report a failure as unsuitable input."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()
                yield
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"backbone.name={self.config.name!r} cannot run on {description}: {error}"
            ) from error
        finally:
            self.train(was_training)


def split_model(model: nn.Module, config: BackboneConfig) -> tuple[BackboneBody, Res5Head]:
    """Split a model with children `layer1` to `layer4`, and apply the settings of `config`."""
    layers = list(model.named_children()) if isinstance(model, nn.Module) else []
    names = [name for name, _ in layers]
    if [name for name in names if name in STAGES] != list(STAGES):
        raise InputError(
            f"Backbone {config.name!r} must be a module with the children {', '.join(STAGES)} in "
            f"that order, got {type(model).__name__} with {names}."
        )
    if config.last_blocks:
        if not (last_blocks := find_blocks(dict(layers)["layer4"])):
            raise InputError(
                f"backbone.last_blocks={config.last_blocks} does not apply to {config.name}, whose "
                "last stage is not a sequence of blocks. Set it to null."
            )
        del last_blocks[config.last_blocks :]
    if config.frozen != "none":
        is_stem = config.frozen == "conv1"
        frozen_count = names.index("layer1") if is_stem else names.index(config.frozen) + 1
        for _, module in layers[:frozen_count]:
            module.requires_grad_(False)

    level, _, block_index = config.split.partition(".")
    end = names.index(level) + 1
    body = BackboneBody(OrderedDict(layers[:end]))
    res5_layers = layers[end : names.index("layer4") + 1]
    if block_index:
        stage, block_count = body[-1], int(block_index) + 1
        if find_blocks(stage) is not stage or block_count > len(stage):
            raise InputError(
                f"backbone.split={config.split!r} is out of range: {level} of {config.name} has no "
                f"such block to split after. Use {level}."
            )
        body[-1] = stage[:block_count]
        res5_layers.insert(0, (level, stage[block_count:]))
    body.dropblock = config.dropblock
    res5 = Res5Head(OrderedDict(res5_layers))
    if config.last_stride == 1:
        res5.remove_last_stride()
    return body, res5


def find_blocks(stage: nn.Module) -> nn.Sequential:
    """Return the sequence of residual blocks in `stage`, or an empty one if it has none."""
    candidates = [module for name, module in stage.named_modules() if name.endswith("blocks")]
    for module in (*candidates, *stage.modules()):
        if isinstance(module, nn.Sequential) and all(
            name.isdecimal() and list(block.children()) for name, block in module.named_children()
        ):
            return module
    return nn.Sequential()
