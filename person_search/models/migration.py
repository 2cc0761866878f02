"""Migration of tensor names from format version 1, for weights files and checkpoints."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from person_search.models.base import BaseNetwork

# Substitutions from version-1 names, which are applied in order.
V1_RENAMES = {
    r"^(mean|std)$": r"transform.pixel_\1",
    r"^backbone\.stem\.": "backbone.body.",
    r"^backbone\.tail\.": "backbone.res5.",
    r"^crop_tail\.": "reid_res5.",
    r"^proposer\.": "rpn.",
    r"^first_head\.tail\.": "roi_heads.first_res5.",
    r"^first_head\.box_head\.": "roi_heads.first_box_predictor.",
    r"^box_head\.": "roi_heads.box_predictor.",
    r"box_predictor\.person\.": "box_predictor.cls_score.",
    r"box_predictor\.deltas\.": "box_predictor.bbox_pred.",
    r"\.(fc[67])\.": r".layer4.\1.",
    r"^embedder\.levels\.top\.": "embedder.levels.roi_input.",
    r"^embedder\.levels\.tail\.": "embedder.levels.res5.",
    r"^whitening\.centre$": "whitening.center",
    r"^(criterion\.\d+)\.table$": r"\1.lookup_table",
    r"^(criterion\.\d+)\.position$": r"\1.queue_pointer",
    r"^(criterion\.\d+)\.centres$": r"\1.centers",
}
# The order in which version 1 registered these modules.
V1_MODULE_ORDER = (
    "backbone.",
    "embedder.",
    "reid_res5.",
    "rpn.",
    "roi_heads.box_predictor.",
    "roi_heads.first_res5.",
    "roi_heads.first_box_predictor.",
    "criterion.",
)
V1_LOSS_NAMES = {
    "proposal": "loss_objectness",
    "proposal_box": "loss_rpn_box_reg",
    "first_person": "loss_first_classifier",
    "first_box": "loss_first_box_reg",
    "person": "loss_classifier",
    "box": "loss_box_reg",
    "oim": "loss_oim",
    "softmax": "loss_softmax",
    "triplet": "loss_triplet",
    "centre": "loss_center",
}


def migrate_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename version-1 tensors. A checkpoint's criterion tensors need the prefix `criterion.`."""
    migrated = {}
    for key, tensor in state.items():
        for pattern, replacement in V1_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        migrated[key] = tensor
    return migrated


def migrate_model_settings(settings: Any) -> Any:
    """Return version-1 `model` settings without those that had no effect and are now rejected."""
    match settings:
        case {"backbone": {"name": "vgg16"} as backbone}:
            return settings | {"backbone": backbone | {"last_blocks": None}}
    return settings


def get_v1_parameter_names(network: BaseNetwork) -> list[list[str]]:
    """Return the trainable parameters' names in the order of a version-1 optimizer's state.

    Returns:
        Two lists, for its two parameter groups: the backbone's parameters, and all others.
    """
    names = [
        name
        for prefix in V1_MODULE_ORDER
        for name, parameter in network.named_parameters()
        if name.startswith(prefix) and parameter.requires_grad
    ]
    pretrained = network.get_pretrained_depths()
    return [
        [name for name in names if name in pretrained],
        [name for name in names if name not in pretrained],
    ]
