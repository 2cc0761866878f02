"""A new run's initial weights: pretrained backbones, or trained models."""

from torch import Tensor

from person_search.errors import InputError
from person_search.models.backbones.base import Backbone
from person_search.models.base import BaseNetwork
from person_search.models.weights import load_weights
from person_search.utils.logging import logger

# The children of a network that compute embeddings, besides the backbone that feeds them.
EMBEDDING_MODULES = "reid_res5", "embedder"
# The children that are derived from the recipe or the data, and are never copied.
DERIVED_MODULES = {"transform", "crop_transform", "criterion"}


def initialize_weights(
    network: BaseNetwork, start_from: str | None = None, embedder_from: str | None = None
) -> None:
    """Copy every matching layer of the given models, and load other backbones' pretrained weights.

    Weights files hold no identity tables, so the data set may have any identities.

    Args:
        network: A new network.
        start_from: A model's name, weights file or run directory.
        embedder_from: Another, which supplies `network.crop_backbone` and the embedder instead.
    """
    if embedder_from and network.crop_backbone is None:
        raise InputError("train.embedder_from needs model.crop_backbone. Use `start_from` instead.")
    module_names = {name for name, _ in network.named_children()} - DERIVED_MODULES
    loaded_keys: list[str] = []
    if embedder_from:
        embedding_names = module_names & {"crop_backbone", "whitening", *EMBEDDING_MODULES}
        loaded_keys += _load_modules(network, embedding_names, embedder_from)
        module_names -= embedding_names
    if start_from:
        loaded_keys += _load_modules(network, module_names, start_from)
    loaded_modules = {
        name
        for name in (*network.get_backbones(), *network.get_res5_copies())
        if any(key.startswith(f"{name}.") for key in loaded_keys)
    }
    network.load_pretrained(exclude=loaded_modules)


def _load_modules(network: BaseNetwork, module_names: set[str], source: str) -> list[str]:
    """Copy the matching layers of the named children of `network`, and return their keys."""
    trained = load_weights(source).network
    backbone_names = _match_backbones(network, module_names, trained, source)
    source_names = {name: name for name in module_names - network.get_backbones().keys()}
    state: dict[str, Tensor] = {}
    for name, source_name in (source_names | backbone_names).items():
        if (module := getattr(trained, source_name, None)) is not None:
            state |= module.state_dict(prefix=f"{name}.")
    mismatched_layers = {
        _get_layer_name(key)
        for key, tensor in network.state_dict().items()
        if key.partition(".")[0] in module_names
        # Frozen batch norms have no counter, and the two networks may freeze different ones.
        and not key.endswith("num_batches_tracked")
        and (key not in state or state[key].shape != tensor.shape)
    }
    if any(layer.partition(".")[0] in backbone_names for layer in mismatched_layers):
        raise InputError(  # as with a ViT's position embeddings
            f"The backbone of {source} was built for another input size. Use "
            f"`overrides={{'model.crops': {list(trained.config.crops)}}}`."
        )
    _warn_of_mismatches(network, mismatched_layers, source)

    # The whitening and the threshold were fitted to the source's embeddings, and suit no others.
    name, source_name = map(_get_embedder_backbone_name, (network, trained))
    if (
        backbone_names.get(name) == source_name
        and _count_res5_blocks(getattr(network, name))
        == _count_res5_blocks(getattr(trained, source_name))
        and network.embedder.dim == trained.embedder.dim
        and not any(layer.startswith(EMBEDDING_MODULES) for layer in mismatched_layers)
    ):
        drops_whitening = trained.config.whitening and not network.config.whitening
        if network.config.adaptations == trained.config.adaptations and not drops_whitening:
            network.threshold = trained.threshold
    else:
        mismatched_layers.add("whitening")
    state = {key: state[key] for key in state if _get_layer_name(key) not in mismatched_layers}
    network.load_state_dict(state, strict=False)
    return list(state)


def _match_backbones(
    network: BaseNetwork, module_names: set[str], trained: BaseNetwork, source: str
) -> dict[str, str]:
    """Map each backbone in `module_names` to one of the same architecture in `trained`, if any."""
    backbones = {
        name: backbone for name, backbone in network.get_backbones().items() if name in module_names
    }
    candidates = trained.get_backbones()
    matches = {}
    for name, backbone in backbones.items():
        names = [key for key in candidates if candidates[key].config.name == backbone.config.name]
        if names:
            matches[name] = name if name in names else names[0]
            _check_compatible(name, backbone, candidates[matches[name]], source)
    if not matches:
        name = next(iter(backbones))
        trained_config = candidates.get(name, trained.backbone).config
        raise _create_mismatch_error(
            source, f"{name}.name", trained_config.name, backbones[name].config.name
        )
    return matches


def _check_compatible(name: str, backbone: Backbone, trained: Backbone, source: str) -> None:
    if backbone.config.split != trained.config.split:
        raise _create_mismatch_error(
            source, f"{name}.split", trained.config.split, backbone.config.split
        )
    # Blocks can be dropped. Added ones would be random, in the middle of a trained network.
    if _count_res5_blocks(backbone) > _count_res5_blocks(trained):
        raise _create_mismatch_error(
            source, f"{name}.last_blocks", trained.config.last_blocks, backbone.config.last_blocks
        )


def _create_mismatch_error(source: str, key: str, trained: object, requested: object) -> InputError:
    return InputError(
        f"{source} has model.{key}={trained}, but the recipe has {requested}. Use the recipe that "
        f"trained it, or `overrides={{'model.{key}': {trained!r}}}`."
    )


def _warn_of_mismatches(network: BaseNetwork, layers: set[str], source: str) -> None:
    # A res5 copy starts from its trained original.
    copy_prefixes = tuple(f"{name}." for name in network.get_res5_copies())
    paths = [layer.split(".") for layer in layers if not layer.startswith(copy_prefixes)]
    names = {".".join(path[: 1 if path[0] in network.get_backbones() else 3]) for path in paths}
    if names:
        logger.warning("%s has no matching weights for %s.", source, ", ".join(sorted(names)))


def _get_embedder_backbone_name(network: BaseNetwork) -> str:
    return "backbone" if network.crop_backbone is None else "crop_backbone"


def _count_res5_blocks(backbone: Backbone) -> int:
    return len(backbone.get_blocks(backbone.res5))


def _get_layer_name(key: str) -> str:
    return key.rpartition(".")[0]
