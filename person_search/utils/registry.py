"""Registration of user-defined parts by name."""

from collections.abc import Callable
from typing import Any

from person_search.errors import InputError


def add_to_registry[T](registry: dict[str, Any], name: str) -> Callable[[T], T]:
    """Return a decorator that stores its argument as `registry[name]`.

    A name can be registered again only by the same definition, as when a module is reloaded.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f'Expected a name to register, as in @register_...("name"), got {name!r}.')

    def decorator(entry: T) -> T:
        if name in registry and _get_origin(registry[name]) != _get_origin(entry):
            raise InputError(
                f"'{name}' is already registered by {_get_origin(registry[name])}. "
                "Choose another name."
            )
        registry[name] = entry
        return entry

    return decorator


def _get_origin(entry: Any) -> str:
    return f"{entry.__module__}.{getattr(entry, '__qualname__', entry)}"
