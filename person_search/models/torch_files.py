"""Reading files from `torch.save` without executing their pickled code.

SeqNet's checkpoints use the format from before torch 1.6, which torch itself can only open by
executing the pickle.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import numpy as np
import torch

DTYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds containers and tensor descriptions, and rejects every other global."""

    storage_dtypes: dict[str, str]

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict" | "Counter":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in DTYPES:
                return DTYPES[name]
        raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")

    def persistent_load(self, description: Any) -> Any:
        _, dtype, storage_key, *_ = description
        self.storage_dtypes[storage_key] = dtype
        return storage_key


def load_torch_file(path: Path) -> Any:
    """Return the content of `path`, with the tensors in its dictionaries on the CPU."""
    return torch.load(path, "cpu", weights_only=True) if is_zipfile(path) else _load_legacy(path)


def _load_legacy(path: Path) -> Any:
    """Read five pickles (three headers, the content and the storage keys), then the storages."""
    storage_dtypes: dict[str, str] = {}
    storages: dict[str, torch.Tensor] = {}

    def read_pickle() -> Any:
        unpickler = _RestrictedUnpickler(file)
        unpickler.storage_dtypes = storage_dtypes
        return unpickler.load()

    def resolve_tensors(value: Any) -> Any:
        if isinstance(value, _TensorView):
            return storages[value.storage_key].as_strided(value.shape, value.strides, value.offset)
        if isinstance(value, dict):
            return {key: resolve_tensors(item) for key, item in value.items()}
        return value

    with path.open("rb") as file:
        *_, content, storage_keys = (read_pickle() for _ in range(5))
        for key in storage_keys:
            element_count = int.from_bytes(file.read(8), "little")
            # A truncated storage is too short for its views, so `as_strided` raises.
            storages[key] = torch.from_numpy(np.fromfile(file, storage_dtypes[key], element_count))
    return resolve_tensors(content)
