"""An exponential moving average (EMA) of a network's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

WARMUP_STEPS = 10  # the decay starts at 1 / WARMUP_STEPS, so early weights are soon forgotten


class WeightAverage:
    """Averages the floating-point parameters and buffers of `network`."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = network
        self.decay = decay
        self.averages: dict[str, Tensor] = {}  # empty before the first update

    def update(self, step: int) -> None:
        """Include the weights that optimiser step `step`, counted from 0, produced."""
        weights = self._get_weights()
        if not self.averages:
            self.averages = {key: tensor.clone() for key, tensor in weights.items()}
        decay = min(self.decay, (1 + step) / (WARMUP_STEPS + step))
        torch._foreach_lerp_(
            [self.averages[key] for key in weights], [*weights.values()], 1 - decay
        )

    def load_averages(self, averages: dict[str, Tensor]) -> None:
        weights = self._get_weights()
        self.averages = {key: tensor.to(weights[key].device) for key, tensor in averages.items()}

    def finalize(self) -> None:
        """Replace the network's weights with the averages."""
        self.network.load_state_dict(self.averages, strict=False)
        self.averages = {}

    @contextmanager
    def swap_weights(self) -> Iterator[None]:
        """Put the averages in the network, and restore its own weights on exit."""
        weights = self._get_weights()
        originals = {key: weights[key].clone() for key in self.averages}
        self.network.load_state_dict(self.averages, strict=False)
        try:
            yield
        finally:
            self.network.load_state_dict(originals, strict=False)

    def _get_weights(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
