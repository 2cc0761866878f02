"""Batch normalization for small and correlated batches, and weight initializers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops


class FrozenBatchNorm2d(ops.FrozenBatchNorm2d):  # type: ignore[misc]  # torchvision has no stubs
    """Frozen batch norm in one fused kernel, where torchvision's takes two passes."""

    @classmethod
    def from_batch_norm(cls, norm: nn.BatchNorm2d) -> Self:
        frozen = cls(norm.num_features, norm.eps)
        frozen.load_state_dict(norm.state_dict())
        return frozen

    def forward(self, x: Tensor) -> Tensor:
        return functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class BatchRenorm1d(nn.BatchNorm1d):
    """Batch norm of vectors (N, C) that falls back to its running statistics when N < 2.

    The RoIs of one image are correlated, so their statistics differ from those at test time. With
    `renormalize`, training also normalizes by the running statistics while keeping batch norm's
    gradient (batch renormalization; Ioffe, 2017).
    """

    renormalize = False
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) < 2:
            return self._normalize_by_running_stats(x)
        if not (self.training and self.renormalize):
            return super().forward(x)
        self._update_running_stats(x.detach().float())
        with torch.no_grad():
            batch_variance = x.float().var(0, correction=0) + self.eps
            std_ratio = (batch_variance / (self.running_var + self.eps)).sqrt()
        normalized = functional.batch_norm(x, None, None, training=True, eps=self.eps) * std_ratio
        weight = 1 if self.weight is None else self.weight.detach()
        # The second term is zero, and carries the gradient with respect to `x`.
        gradient_term = weight * (normalized - normalized.detach())
        return self._normalize_by_running_stats(x.detach()) + gradient_term

    def _normalize_by_running_stats(self, x: Tensor) -> Tensor:
        # Cloned, because the backward pass reads them after later batches have updated them.
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        return functional.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)

    def _update_running_stats(self, x: Tensor) -> None:
        """Update the statistics, including the variance between batches."""
        # A cumulative average at first, so that the initial values have no weight.
        momentum = (1 / self.num_batches_tracked.add_(1)).clamp(min=self.momentum)
        variance, mean = torch.var_mean(x, 0, correction=0)
        between_variance = (1 - momentum) * (mean - self.running_mean).square()
        self.running_var.lerp_(variance + between_variance, momentum)
        self.running_mean.lerp_(mean, momentum)


def enable_small_batch_norm(network: nn.Module, *, pretrained: bool) -> None:
    """Make the normalization of a network in training mode independent of the batch size.

    Args:
        network: The network, which is changed in place.
        pretrained: Whether its 2-D batch norms have running statistics that can be frozen.
    """
    for module in network.modules():
        if isinstance(module, BatchRenorm1d):
            module.renormalize = True
        elif isinstance(module, nn.BatchNorm2d) and pretrained:
            module.eval()  # its affine parameters still train


@contextmanager
def use_running_stats(network: nn.Module) -> Iterator[None]:
    """Temporarily put the 2-D batch norms of `network` in evaluation mode."""
    norms = [
        module
        for module in network.modules()
        if isinstance(module, nn.BatchNorm2d) and module.training
    ]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()


def build_linear_bn(in_features: int, out_features: int) -> nn.Module:
    """Return a linear layer followed by a batch norm, initialized as in NAE and SeqNet."""
    layers = nn.Sequential(nn.Linear(in_features, out_features), BatchRenorm1d(out_features))
    return init_normal_(layers, 0.01)


def init_normal_(module: nn.Module, std: float) -> nn.Module:
    """Draw the weights of `module` from N(0, `std`²), zero its biases, and return it."""
    for name, parameter in module.named_parameters():
        nn.init.normal_(parameter, std=std if name.endswith("weight") else 0)
    return module
