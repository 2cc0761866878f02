"""Embedders map a person's feature maps to an embedding, and own their losses."""

from collections.abc import Callable

from person_search.config.schema import EMBEDDER_CONFIGS, EmbedderConfig
from person_search.errors import InputError
from person_search.models.backbones import Backbone
from person_search.models.embedders.base import Embedder
from person_search.models.embedders.bnneck import BNNeck
from person_search.models.embedders.mspn import MSPN
from person_search.models.embedders.norm_aware import NormAware
from person_search.models.embedders.pcb import PCB, RPP
from person_search.models.embedders.projection import Projection
from person_search.models.embedders.pyramid import Pyramid
from person_search.utils.registry import add_to_registry

__all__ = ["Embedder", "build_embedder", "register_embedder"]

EMBEDDERS: dict[str, Callable[..., Embedder]] = {
    "projection": Projection,
    "pyramid": Pyramid,
    "norm_aware": NormAware,
    "pcb": PCB,
    "rpp": RPP,
    "mspn": MSPN,
    "bnneck": BNNeck,
}


def register_embedder[T: type[Embedder]](
    kind: str, config_class: type[EmbedderConfig] = EmbedderConfig
) -> Callable[[T], T]:
    """Return a class decorator that makes an embedder available as `model.embedder.kind`.

    Args:
        kind: The name for recipes and weights files.
        config_class: The embedder's settings, as a subclass of `EmbedderConfig`. The decorated
            class is constructed with an instance of it and the `Backbone`.
    """
    if not (isinstance(config_class, type) and issubclass(config_class, EmbedderConfig)):
        raise InputError(f"config_class must subclass EmbedderConfig, got {config_class!r}.")
    register = add_to_registry(EMBEDDERS, kind)

    def decorator(embedder_class: T) -> T:
        if not (isinstance(embedder_class, type) and issubclass(embedder_class, Embedder)):
            raise InputError(f"Embedder '{kind}' must subclass Embedder, got {embedder_class!r}.")
        register(embedder_class)
        EMBEDDER_CONFIGS[kind] = config_class
        return embedder_class

    return decorator


def build_embedder(config: EmbedderConfig, backbone: Backbone) -> Embedder:
    return EMBEDDERS[config.kind](config, backbone)
