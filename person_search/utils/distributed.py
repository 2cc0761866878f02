"""Rank, world size and collectives under torchrun. Outside it the world size is 1."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from person_search.config.options import get_env_rank
from person_search.errors import InputError, ProcessError, TrainingError, is_out_of_memory

# Other ranks block while rank 0 fits the whitening, or while the slowest rank finishes inference.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
_process_group: Any = None
_is_active = False


@contextmanager
def distributed_context(device: str) -> Iterator[None]:
    """Enable this module's collectives. Inside, every rank must make the same calls."""
    global _process_group, _is_active
    if get_env_rank() is not None and _process_group is None:
        if is_cuda := device.startswith("cuda"):
            torch.cuda.set_device(torch.device(device).index or torch.cuda.current_device())
        with wrap_distributed_errors():
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
                atexit.register(distributed.destroy_process_group)
            # Objects, counts and flags use gloo, so that they do not synchronise the GPU.
            backend = "cpu:gloo,cuda:nccl" if is_cuda else "gloo"
            _process_group = distributed.new_group(timeout=COLLECTIVE_TIMEOUT, backend=backend)
    was_active, _is_active = _is_active, _process_group is not None
    try:
        yield
    finally:
        _is_active = was_active


def get_local_device() -> str:
    """Return the CUDA device of this process's `LOCAL_RANK`."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"LOCAL_RANK={local_rank}, but this machine has {torch.cuda.device_count()} GPUs. "
            "Lower torchrun's --nproc-per-node, or use the device 'cpu'."
        )
    return f"cuda:{local_rank}"


def get_world_size() -> int:
    return distributed.get_world_size() if _is_active else 1


def get_rank() -> int:
    return distributed.get_rank() if _is_active else 0


def wrap_data_parallel(module: nn.Module) -> nn.Module:
    """Return `module` in `DistributedDataParallel`, or unchanged if the world size is 1.

    Parameters that are frozen later, or that a stage does not use, count as unused. Buffers are
    not broadcast: the OIM memory is updated from every rank's samples instead.
    """
    if not _is_active:
        return module
    with wrap_distributed_errors():
        return DistributedDataParallel(
            module,
            process_group=_process_group,
            find_unused_parameters=True,
            forward_sync_buffers=False,
        )


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order. Values are pickled."""
    values: list[Any] = [value] * get_world_size()
    if _is_active:
        with wrap_distributed_errors():
            distributed.all_gather_object(values, value, _process_group)
    return values


def all_gather_tensor(rows: Tensor) -> Tensor:
    """Concatenate every rank's `rows` (N_i, ...) in rank order, without gradients."""
    if not _is_active:
        return rows.detach()
    counts = torch.zeros(get_world_size(), dtype=torch.long)
    counts[get_rank()] = len(rows)
    row_counts = all_reduce_sum(counts).tolist()
    padded = rows.new_zeros(max(1, *row_counts), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    outputs = [torch.empty_like(padded) for _ in row_counts]
    with wrap_distributed_errors():
        distributed.all_gather(outputs, padded, _process_group)
    return torch.cat([output[:count] for output, count in zip(outputs, row_counts, strict=True)])


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks in place, and return it."""
    if _is_active:
        with wrap_distributed_errors():
            distributed.all_reduce(tensor, group=_process_group)
    return tensor


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Average each of `tensors` over the ranks in place, with one collective."""
    if _is_active and tensors:
        flat = all_reduce_sum(torch.cat([tensor.flatten().float() for tensor in tensors]))
        means = flat.div_(get_world_size()).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def broadcast_float(value: float) -> float:
    """Return rank 0's `value`."""
    return all_reduce_sum(torch.tensor(0 if get_rank() else value, dtype=torch.float64)).item()


def all_reduce_any(flag: bool) -> bool:
    """Return whether `flag` is true on any rank."""
    return bool(all_reduce_sum(torch.tensor(int(flag))))


def get_loss_normalizer(local_sample_count: int) -> float:
    """Return max(1, global sample count) / world size.

    Dividing each rank's summed loss by this value makes the averaged gradient equal the gradient
    of the mean loss over the global batch.
    """
    return max(1, int(all_reduce_sum(torch.tensor(local_sample_count)))) / get_world_size()


def run_and_sync_errors[T](function: Callable[[], T]) -> T:
    """Call `function`. An input, training or OS error on any rank is raised on every rank."""
    try:
        result, local_error = function(), None
    except (InputError, TrainingError, OSError) as error:
        local_error = error
    if errors := [error for error in all_gather_object(local_error) if error]:
        raise local_error or errors[0]
    return result


def run_on_main_process[T](function: Callable[[], T]) -> T | None:
    """Call `function` on rank 0. Other ranks wait for it and return None."""
    return run_and_sync_errors(lambda: None if get_rank() else function())


def gather_periodically[T](items: Iterable[T], interval_seconds: float) -> Iterator[list[T]]:
    """Consume `items` on every rank, and gather them on rank 0 every `interval_seconds`.

    Other ranks yield empty lists.
    """
    iterator, has_more = iter(items), True
    while has_more:
        deadline = monotonic() + interval_seconds
        local_items, has_more = [], False
        for item in iterator:
            local_items.append(item)
            if has_more := monotonic() > deadline:
                break
        items_by_rank: list[Any] = [local_items] * get_world_size()
        if _is_active:
            with wrap_distributed_errors():
                outputs = None if get_rank() else items_by_rank
                distributed.gather_object(local_items, outputs, 0, _process_group)
        has_more = all_reduce_any(has_more)
        yield [] if get_rank() else [item for rank_items in items_by_rank for item in rank_items]


@contextmanager
def wrap_distributed_errors() -> Iterator[None]:
    """Raise `ProcessError` for a failed collective, which gloo reports as a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ProcessError(
            "Communication with another process failed. See its output, then rerun the command: "
            f"training and indexing resume from their saved state. ({str(error).splitlines()[0]})"
        ) from error
