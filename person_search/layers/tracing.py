"""Detection of ONNX export, which must trace standard operators and every branch."""

import torch
from torch import Tensor


def is_exporting() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def is_eager_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_exporting()
