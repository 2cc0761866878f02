"""torchvision's ResNets and VGG16."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torchvision.models import get_model

from person_search.config.schema import BackboneConfig
from person_search.errors import InputError
from person_search.models.backbones.base import Backbone, StateDict, split_model

RESNETS = "resnet18", "resnet34", "resnet50", "resnet101"
# The indices of VGG16's conv1 and conv2, conv3, conv4 and conv5, by the ResNet name of that stride.
VGG_STAGES = {
    "conv1": range(10),
    "layer1": range(10, 16),
    "layer2": range(16, 23),
    "layer3": range(23, 30),
}
VGG_POOLED_SIZE = 7, 7
# timm's and torchvision's names for VGG16's fully connected layers.
VGG_LINEAR_NAMES = {
    "pre_logits.fc1": "layer4.fc6",
    "pre_logits.fc2": "layer4.fc7",
    "classifier.0": "layer4.fc6",
    "classifier.3": "layer4.fc7",
}


class VGGBackbone(Backbone):
    """VGG16, whose fc6 and fc7 are the RoI head."""

    def __init__(self, config: BackboneConfig) -> None:
        if config.split != "layer3":
            raise InputError(f"vgg16 requires backbone.split='layer3', got {config.split!r}.")
        vgg = build_torchvision_model(config, init_weights=config.pretrained is None)
        layers = {name: vgg.features[span.start : span.stop] for name, span in VGG_STAGES.items()}
        fc6, relu6, dropout6, fc7, relu7, dropout7, _ = vgg.classifier
        head = OrderedDict(
            pool=nn.AdaptiveMaxPool2d(VGG_POOLED_SIZE),
            flatten=nn.Flatten(),
            fc6=fc6,
            relu6=relu6,
            dropout6=dropout6,
            fc7=fc7,
            relu7=relu7,
            dropout7=dropout7,
            unflatten=nn.Unflatten(1, (fc7.out_features, 1, 1)),
        )
        layers["layer4"] = nn.Sequential(head)
        super().__init__(config, *split_model(nn.ModuleDict(layers), config))

    def convert_state_dict(self, state: StateDict) -> StateDict:
        module_names = VGG_LINEAR_NAMES | {
            f"features.{index}": f"{stage}.{index}"
            for stage, indices in VGG_STAGES.items()
            for index in indices
        }
        converted = {}
        for key, tensor in state.items():
            module_name, _, tensor_name = key.rpartition(".")
            if module_name in VGG_LINEAR_NAMES and tensor_name == "weight":
                tensor = tensor.flatten(1)  # timm stores these layers as convolutions
            converted[f"{module_names.get(module_name, module_name)}.{tensor_name}"] = tensor
        return converted


def build_torchvision_model(config: BackboneConfig, **options: bool) -> Any:
    if config.drop_path:
        raise InputError(
            f"backbone.drop_path={config.drop_path} needs a timm backbone, got "
            f"backbone.name={config.name!r}. Use timm/{config.name}, or set it to 0."
        )
    return get_model(config.name, num_classes=1, **options)
