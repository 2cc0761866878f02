"""Adapting a user's Python callable: its identity, its outputs and its thread safety."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from person_search.errors import InputError
from person_search.inference.predictor import Detector
from person_search.structures import FloatArray, ImageArray
from person_search.utils.file_io import hash_bytes

CALLABLE_PREFIX = "python:"  # of a callable's fingerprint


def get_callable_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, or of a callable object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def fingerprint_callable(function: Callable[..., Any]) -> str:
    """Return a name and a hash of the source code and of the modules that `function` refers to.

    Other state, such as a number in a closure, is not covered.
    """
    target = function.func if isinstance(function, partial) else function
    owner = getattr(target, "__self__", target)
    referents = [owner, *getattr(owner, "__dict__", {}).values()]
    if isinstance(function, partial):
        referents += [*function.args, *function.keywords.values()]
    if inspect.isfunction(target):
        variables = inspect.getclosurevars(target)
        referents += [
            value for _, value in sorted({**variables.globals, **variables.nonlocals}.items())
        ]
    hashes = [
        hash_bytes(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for module in referents
        if isinstance(module, nn.Module)
        for tensor in module.state_dict().values()
        if isinstance(tensor, Tensor)
    ]
    if inspect.isroutine(target):
        with suppress(OSError, TypeError):  # a built-in function has no source
            hashes.append(inspect.getsource(target))
    return f"{CALLABLE_PREFIX}{get_callable_name(target)}-{hash_bytes(repr(hashes).encode())}"


def serialize_calls(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return `function` behind a lock and without autograd. Frames are processed in threads."""
    lock = Lock()

    def call(argument: Any) -> Any:
        with lock, torch.no_grad():
            return function(argument)

    return call


def convert_output(value: Any, description: str) -> FloatArray:
    """Return a tensor, an array or a sequence of either as a float32 array."""
    if isinstance(value, Tensor):
        return value.float().numpy(force=True)
    try:
        if isinstance(value, list | tuple):
            value = [convert_output(item, description) for item in value]
        return np.array(value, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Expected {description} to be an array of numbers, got {type(value).__name__}."
        ) from error


class CallableDetector(Detector):
    """Calls `function` with an RGB array (H, W, 3), for boxes (N, 4) and scores (N,)."""

    def __init__(self, function: Callable[[ImageArray], Any]) -> None:
        self.fingerprint = fingerprint_callable(function)
        self._function = serialize_calls(function)

    def detect(
        self, frame: ImageArray, path: Path | None, min_score: float
    ) -> tuple[FloatArray, FloatArray]:
        output = self._function(frame.copy())  # the embedder reads the frame afterwards
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise InputError(
                "Expected the detector to return a pair (boxes, scores), got "
                f"{type(output).__name__}."
            )
        boxes = convert_output(output[0], "the detector's boxes")
        scores = convert_output(output[1], "the detector's scores")
        boxes = boxes if boxes.size else boxes.reshape(0, 4)
        if scores.ndim != 1 or boxes.shape != (len(scores), 4):
            raise InputError(
                "Expected the detector to return boxes (N, 4) and scores (N,), got shapes "
                f"{boxes.shape} and {scores.shape}."
            )
        if not ((scores >= 0) & (scores <= 1)).all():
            raise InputError(
                f"Expected the detector's scores to be from 0 to 1, got {scores.min():g} to "
                f"{scores.max():g}. Apply a sigmoid to logits."
            )
        if not np.isfinite(boxes).all() or 0 < np.abs(boxes).max(initial=0) <= 1:
            raise InputError(
                "Expected the detector's boxes to be finite corners x1, y1, x2, y2 in pixels, not "
                f"fractions of the image, got values from {boxes.min():g} to {boxes.max():g}."
            )
        return boxes, scores
