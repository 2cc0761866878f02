"""Gradient checkpointing of backbone blocks."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def enable_gradient_checkpointing(blocks: Iterable[nn.Module]) -> None:
    """Make each of `blocks` store only its input, and recompute its activations in backward."""
    for block in blocks:
        context_fn = partial(_create_contexts, block)
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, context_fn=context_fn
        )


def _create_contexts(block: nn.Module) -> tuple[AbstractContextManager[None], ...]:
    """Return the contexts of the forward pass and of its recomputation."""
    return nullcontext(), _replay_forward(block, [module.training for module in block.modules()])


@contextmanager
def _replay_forward(block: nn.Module, training_flags: list[bool]) -> Iterator[None]:
    """Use the forward pass's train/eval modes, and do not update batch statistics twice."""
    modules = list(block.modules())
    current_flags = [module.training for module in modules]
    saved_buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    for module, flag in zip(modules, training_flags, strict=True):
        module.training = flag
    try:
        yield
    finally:
        for module, flag in zip(modules, current_flags, strict=True):
            module.training = flag
        for buffer, value in saved_buffers:
            buffer.data.copy_(value)  # `data` bypasses autograd's version check on saved tensors
