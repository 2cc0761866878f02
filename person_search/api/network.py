"""Creating a network as a plain PyTorch module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from person_search import __version__
from person_search.config.loader import list_builtin_recipes, load_recipe, override_model_config
from person_search.errors import InputError, check_types
from person_search.models.base import BaseNetwork
from person_search.models.factory import build_network
from person_search.models.weights import (
    METADATA_KEY,
    load_weights,
    read_model_config,
    resolve_weights_path,
    save_weights,
)
from person_search.utils.file_io import check_output


@check_types
def create_model(
    name: str | Path,
    *,
    identity_count: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> BaseNetwork:
    """Create a network, as a `torch.nn.Module` on the CPU.

    Args:
        name: A shipped model's name, a weights file or a run directory, for trained weights. Any
            other recipe's name or YAML file gives a new network with a pretrained backbone.
        identity_count: The number of training identities, which the identity losses need.
        overrides: Recipe settings to change, by dotted key. Trained weights must still fit.

    Returns:
        A `PersonSearchRCNN` or a `ReIDModel`: in evaluation mode if it is trained, and otherwise
        in training mode.
    """
    if identity_count is not None and identity_count < 0:
        raise InputError(f"Expected `identity_count` >= 0, got `identity_count={identity_count}`.")
    if _is_trained_model(name):
        config = override_model_config(
            read_model_config(resolve_weights_path(name)), overrides or {}
        )
        network = load_weights(name, config).network
    else:
        network = build_network(load_recipe(name, overrides).model)
        network.load_pretrained()
    if identity_count is not None:
        network.init_criterion(identity_count)
    return network


@check_types
def save_model(network: BaseNetwork, path: str | Path) -> Path:
    """Write a network as a weights file, which `load`, `create_model` and every command can read.

    Args:
        network: A network from `create_model`. Its criterion is not saved.
        path: The `.safetensors` file to write.

    Returns:
        The path.
    """
    path = Path(path)
    check_output(path, METADATA_KEY)
    save_weights(path, network, {"person_search": __version__})
    return path


def _is_trained_model(name: str | Path) -> bool:
    path = resolve_weights_path(name)
    if path.is_file():
        return path.suffix not in (".yaml", ".yml")
    return path.suffix == ".safetensors" and str(name) not in list_builtin_recipes()
