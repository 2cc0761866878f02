"""Backbones: torchvision's ResNets and VGG16, timm's models, and registered ones."""

from collections.abc import Callable

from torch import nn

from person_search.config.schema import BackboneConfig
from person_search.errors import InputError, format_suggestion
from person_search.models.backbones.base import Backbone, split_model
from person_search.models.backbones.timm_models import TIMM_PREFIX, build_timm_backbone
from person_search.models.backbones.torchvision_models import (
    RESNETS,
    VGGBackbone,
    build_torchvision_model,
)
from person_search.utils.registry import add_to_registry

__all__ = ["Backbone", "build_backbone", "register_backbone"]

type BackboneBuilder = Callable[[BackboneConfig], nn.Module]

BACKBONES: dict[str, BackboneBuilder] = {
    **dict.fromkeys(RESNETS, build_torchvision_model),
    "vgg16": VGGBackbone,
}


def register_backbone[T: BackboneBuilder](name: str) -> Callable[[T], T]:
    """Return a decorator that makes a builder function available as `model.backbone.name`.

    The function takes the `BackboneConfig` and returns a module laid out as torchvision's ResNets
    are: its children run in order, and four of them are named `layer1` to `layer4`. Children after
    `layer4` are dropped. Channel counts and strides are inferred.

    Args:
        name: The name for recipes and weights files.
    """
    return add_to_registry(BACKBONES, name)


def build_backbone(config: BackboneConfig, crop_size: tuple[int, int] | None = None) -> Backbone:
    """Build a backbone with random weights.

    Args:
        config: Its settings.
        crop_size: The input's height and width, if it is fixed. None means frames of any size.
    """
    if config.name in BACKBONES:
        model = BACKBONES[config.name](config)
        return (
            model if isinstance(model, Backbone) else Backbone(config, *split_model(model, config))
        )
    if config.name.startswith(TIMM_PREFIX):
        return build_timm_backbone(config, crop_size)
    raise InputError(
        f"backbone.name={config.name!r} is not registered. "
        f"{format_suggestion(config.name, BACKBONES)} A timm model is named {TIMM_PREFIX}<name>. "
        "For a plug-in, import the file that registers it, or pass that file as `plugin`."
    )
