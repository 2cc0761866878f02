"""Optimiser construction, and optimiser state keyed by parameter name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn, optim

from person_search.config.schema import TrainConfig

SGD_MOMENTUM = 0.9


def build_optimizer(
    config: TrainConfig,
    named_parameters: Iterable[tuple[str, nn.Parameter]],
    pretrained_depths: Mapping[str, int],
) -> optim.Optimizer:
    """Build an optimiser whose groups each have an `lr_scale`, for the scheduler to apply.

    Args:
        config: The recipe's `train` section.
        named_parameters: Frozen ones are skipped.
        pretrained_depths: For each backbone parameter, the number of layers above it.
    """
    parameters_by_setting = defaultdict(list)
    for name, parameter in named_parameters:
        if not parameter.requires_grad:
            continue
        lr_scale = 1.0
        if name in pretrained_depths:
            lr_scale = config.backbone_lr_scale * config.layer_decay ** pretrained_depths[name]
        # Class tokens and position embeddings have several dimensions, but other names.
        is_matrix = parameter.ndim > 1 and name.endswith("weight")
        weight_decay = config.weight_decay if is_matrix or not config.weight_decay_filter else 0.0
        parameters_by_setting[lr_scale, weight_decay].append((name, parameter))
    groups = [
        {"params": parameters, "lr_scale": lr_scale, "weight_decay": weight_decay}
        for (lr_scale, weight_decay), parameters in parameters_by_setting.items()
    ]
    if config.optimizer == "sgd":
        return optim.SGD(groups, config.lr, SGD_MOMENTUM)
    return (optim.Adam if config.optimizer == "adam" else optim.AdamW)(
        groups, config.lr, fused=True
    )


def get_optimizer_state(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Return each parameter's state by name, so that it survives a reordering of modules."""
    names = _get_parameter_names(optimizer)
    return {names[index]: state for index, state in optimizer.state_dict()["state"].items()}


def load_optimizer_state(optimizer: optim.Optimizer, state_by_name: Mapping[str, Any]) -> None:
    indices = {name: index for index, name in enumerate(_get_parameter_names(optimizer))}
    state = {indices[name]: parameter_state for name, parameter_state in state_by_name.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _get_parameter_names(optimizer: optim.Optimizer) -> list[str]:
    return [name for group in optimizer.param_groups for name in group["param_names"]]
