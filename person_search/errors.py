"""Exception types and input checks.

A message names a Python parameter in backticks, as `min_score` or `min_score=0.3`. The command
line rewrites these as flags (see `cli.main.format_for_cli`), so no other module names a flag.
"""

import functools
import inspect
import os
import re
import reprlib
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import (
    Any,
    Literal,
    SupportsFloat,
    SupportsIndex,
    TypeAliasType,
    Union,
    cast,
    get_args,
    get_origin,
)

# What is accepted for an annotation, so that NumPy scalars, arrays and any path type pass.
_ACCEPTED_TYPES: dict[Any, Any] = {
    None: type(None),
    bool: SupportsFloat,
    float: SupportsFloat,
    int: SupportsIndex,
    str: (str, os.PathLike),
    Path: os.PathLike,
    Any: object,
    **dict.fromkeys((Sequence, Collection, list, tuple), Iterable),
}


class InputError(ValueError):
    """An invalid argument or input file. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """Training cannot continue. The message names the cause and what is still on disk."""


class ProcessError(RuntimeError):
    """Another rank of a distributed job has exited or is unreachable."""


def is_out_of_memory(error: BaseException) -> bool:
    """Detect allocation failures, which torch, OpenCV and ONNX Runtime report only as text."""
    markers = "out of memory", "can't allocate memory", "failed to allocate", "bad_alloc"
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in markers)


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists all `choices`."""
    choices = sorted(choices)
    closest = choices if len(choices) == 1 else get_close_matches(name, choices, n=1)
    return f"Did you mean '{closest[0]}'?" if closest else f"Choose from: {', '.join(choices)}."


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise `InputError` if the file at `path` is larger than `max_bytes`."""
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(
            f"{path} has {size:,} bytes, and the limit for such a file is {max_bytes:,}. Check "
            "that it is the right file."
        )


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `InputError` if a later release wrote the file at `path`."""
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade person_search."
        )


def check_types[F: Callable[..., Any]](function: F) -> F:
    """Decorate a public function, method or dataclass to validate its arguments' types.

    An argument that does not match its annotation raises `InputError`. Nothing is converted, and
    iterators are not consumed.
    """
    if inspect.isclass(function):
        function.__init__ = check_types(function.__init__)  # type: ignore[method-assign]
        return function
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.annotation is not parameter.empty and not is_variadic:
                check_type(name, value, parameter.annotation)
        return function(*args, **kwargs)

    return cast(F, wrapper)


def check_type(name: str, value: object, annotation: Any) -> None:
    """Raise `InputError` if `value`, the argument for parameter `name`, is not an `annotation`."""
    if not _matches_type(value, annotation):
        expected = re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(annotation))
        raise InputError(
            f"Expected `{name}` to be {expected}, got {type(value).__name__} {reprlib.repr(value)}."
        )


def _matches_type(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(origin, TypeAliasType):
        return _matches_type(
            value, call_evaluate_function(origin.evaluate_value, Format.FORWARDREF)
        )
    if isinstance(origin, ForwardRef):  # imported only for type checking, so compare class names
        names = re.findall(r"\w+", origin.__forward_arg__)
        return any(base.__name__.removesuffix("Type") in names for base in type(value).__mro__)
    if origin is Union:
        return any(_matches_type(value, member) for member in arguments)
    if origin is Literal:  # the function checks the value, and can suggest the closest choice
        return isinstance(value, tuple(map(type, arguments)))
    if not isinstance(value, _ACCEPTED_TYPES.get(origin, origin)):
        return False
    if arguments and isinstance(value, list | tuple | set | str | bytes | Mapping):
        return all(_matches_type(item, arguments[0]) for item in value)
    return True
