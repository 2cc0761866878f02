"""Weights files: one `.safetensors` file that holds a network's tensors and settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from person_search.config.options import DEFAULT_MODEL_NAME, SHIPPED_MODEL_NAMES
from person_search.config.schema import ModelConfig
from person_search.errors import InputError, check_format_version
from person_search.models.base import BaseNetwork
from person_search.models.factory import build_network
from person_search.models.migration import migrate_model_settings, migrate_state_dict
from person_search.models.pretrained import is_hub_name
from person_search.utils.file_io import atomic_write, hash_file

FORMAT_VERSION = 2
METADATA_KEY = "person_search"
RUN_WEIGHTS = "model.safetensors"
INT8_VALIDATED = "bears_int8"  # a provenance key: int8 accuracy was measured on real frames
SHIPPED_MODELS = {
    name: Path(__file__).with_name(f"{name}.safetensors") for name in SHIPPED_MODEL_NAMES
}
DEFAULT_WEIGHTS_PATH = SHIPPED_MODELS[DEFAULT_MODEL_NAME]
MIN_INT8_ELEMENTS = 2**16  # of a matrix that is stored in int8
MAX_INT8_WEIGHT = 64  # larger values overflow the 16-bit sums of x86 CPUs without VNNI
SCALE_SUFFIX = "_scale"
PICKLE_REMEDY = (
    "A torch checkpoint is never unpickled, since that can run code. Export an Ultralytics "
    "detector with `yolo export model=FILE format=onnx`, and an embedder with torchreid's "
    "tools/export.py, fast-reid's tools/deploy/onnx_export.py, boxmot's export command or "
    "torch.onnx.export, and pass the .onnx file. Pass a torchvision detector's state dict as "
    "`detector=torchvision/NAME:FILE`. A SeqNet checkpoint needs `person-search convert` first. "
    f"For a run of this package, pass its directory or its {RUN_WEIGHTS}."
)
OTHER_FORMAT_REMEDIES = {
    ".onnx": "An ONNX graph can be searched with, but not trained, adapted or exported.",
    **dict.fromkeys((".pt", ".pth", ".tar", ".ckpt", ".bin", ".pkl"), PICKLE_REMEDY),
}


class _Header(BaseModel):
    """Only the version is required, so that a later format is rejected by its version number."""

    version: int
    model: Any = None
    threshold: float | None = None
    provenance: dict[str, Any] = {}


@dataclass(frozen=True)
class Weights:
    path: Path
    network: BaseNetwork
    provenance: dict[str, Any]

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of the weights file."""
        return hash_file(self.path)


def save_weights(
    path: Path,
    network: BaseNetwork,
    provenance: dict[str, Any],
    *,
    half: bool = False,
    int8: bool = False,
) -> None:
    """Write a network, without its criterion, to a weights file.

    Args:
        path: The file to write.
        network: The network.
        provenance: JSON-serializable facts about its training.
        half: Whether to store tensors of more than one dimension in float16.
        int8: Whether to store the large matrices of linear layers in int8, with a scale per row.
    """
    settings = network.config.model_dump(mode="json")
    for name in network.get_backbones():  # weights files get shared, and a path can name its user
        if (source := settings[name]["pretrained"]) and not is_hub_name(source):
            settings[name]["pretrained"] = Path(source).name
    header = {
        "version": FORMAT_VERSION,
        "model": settings,
        "threshold": network.threshold,
        "provenance": provenance,
    }
    tensors = {
        key: tensor.cpu().contiguous()
        for key, tensor in network.state_dict().items()
        if not key.startswith("criterion.")
    }
    for name, module in network.named_modules():
        is_large = isinstance(module, nn.Linear) and module.weight.numel() >= MIN_INT8_ELEMENTS
        if int8 and is_large and (key := f"{name}.weight") in tensors:
            tensors[key], tensors[key + SCALE_SUFFIX] = quantize_rows(tensors[key])
    for key, tensor in tensors.items():
        if half and tensor.ndim > 1 and tensor.is_floating_point():
            tensors[key] = tensor.half()
    with atomic_write(path) as file:
        file.write(save(tensors, {METADATA_KEY: json.dumps(header)}))


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values (M, N) and scales (M,) whose product approximates `matrix` (M, N).

    Quantizing that product again gives the same values.
    """
    scales = (matrix.abs().amax(1) / MAX_INT8_WEIGHT).clamp(min=torch.finfo().tiny)
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def resolve_weights_path(source: str | Path) -> Path:
    """Return the weights file for a path, a run directory or a shipped model's name."""
    path = Path(source) / RUN_WEIGHTS if Path(source).is_dir() else Path(source)
    return path if path.is_file() else SHIPPED_MODELS.get(str(source), path)


def load_weights(source: str | Path, config: ModelConfig | None = None) -> Weights:
    """Load a network strictly, in evaluation mode.

    Args:
        source: A weights file, a run directory or a shipped model's name.
        config: The settings to build the network with, instead of those in the file.
    """
    path = resolve_weights_path(source)
    header = _read_header(path)
    with torch.random.fork_rng(devices=[]):  # the initial weights are overwritten anyway
        network = build_network(config or read_model_config(path))
    tensors = load_file(path)
    try:
        for key in [key for key, tensor in tensors.items() if tensor.dtype == torch.int8]:
            tensors[key] = tensors[key] * tensors.pop(key + SCALE_SUFFIX)[:, None]
        network.load_state_dict(migrate_state_dict(tensors) if header.version == 1 else tensors)
    except (RuntimeError, LookupError) as error:
        raise InputError(f"The tensors in {path} do not match the network. {error}") from error
    network.threshold = header.threshold
    return Weights(path, network.eval(), header.provenance)


def read_model_config(path: Path) -> ModelConfig:
    header = _read_header(path)
    settings = migrate_model_settings(header.model) if header.version == 1 else header.model
    try:
        return TypeAdapter(ModelConfig).validate_python(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("model", *problem["loc"][1:])))
        message = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"Cannot build the model in {path}. {key}: {message}.") from error


def read_provenance(path: Path) -> dict[str, Any]:
    return _read_header(path).provenance


def _read_header(path: Path) -> _Header:
    remedy = f"Expected a run directory, or the {RUN_WEIGHTS} that training writes in it."
    if not path.is_file():
        raise InputError(f"There is no model at {path}. {remedy}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        if other_remedy := OTHER_FORMAT_REMEDIES.get(path.suffix.lower()):
            raise InputError(f"{path} is not a safetensors file. {other_remedy}") from error
        raise InputError(f"{path} is not a safetensors file, or is truncated. {remedy}") from error
    if METADATA_KEY not in metadata:
        raise InputError(
            f"{path} is not a person_search model. {remedy} Pretrained backbone weights belong in "
            "a recipe's model.backbone.pretrained."
        )
    try:
        header = _Header.model_validate_json(metadata[METADATA_KEY])
    except ValidationError as error:
        raise InputError(f"The metadata of {path} is corrupt. {remedy}") from error
    check_format_version(path, header.version, FORMAT_VERSION)
    return header
