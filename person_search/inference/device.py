"""The device and precision at which a network runs."""

import os
from dataclasses import dataclass
from typing import Self

import torch

from person_search.config.options import PRECISIONS, get_env_rank
from person_search.errors import InputError, format_suggestion
from person_search.utils.distributed import get_local_device

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str  # "auto" and "int8" mean float32 until `optimize_for_inference` has run

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Validate the options, and resolve `device` to one that this process can use."""
        if precision not in PRECISIONS:
            raise InputError(
                f"`precision={precision!r}` is not available. Choose from: {', '.join(PRECISIONS)}."
            )
        devices = ["auto", "cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if torch.cuda.is_available():
            devices.append("cuda")
        if device not in devices:
            raise InputError(
                f"There is no device '{device}' here. {format_suggestion(str(device), devices)}"
            )
        if device == "auto":
            device = "cuda" if "cuda" in devices and precision != "int8" else "cpu"
        if precision == "int8" and device != "cpu":
            raise InputError(f"int8 runs on a CPU, got `device={device!r}`. Omit `precision`.")
        if device != "cpu" and get_env_rank() is not None:
            device = _get_rank_device(device)
        return cls(torch.device(device), precision)

    def autocast(self) -> torch.autocast:
        dtype = AUTOCAST_DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def move_to_device(self, module: torch.nn.Module) -> None:
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _get_rank_device(device: str) -> str:
    """Return this rank's GPU. A fixed index would put all the ranks of a machine on one GPU."""
    if device == "cuda":
        return get_local_device()
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if process_count > 1 and device != get_local_device():
        raise InputError(
            f"`device={device!r}` would put {process_count} processes on one GPU. Pass "
            "`device='cuda'` for one GPU each, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device
