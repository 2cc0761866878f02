"""Within-class whitening of embeddings, fitted in closed form after training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_DIRECTIONS = 128  # the remaining eigenvectors have too little variance to matter
MAX_ADAPTATION_RANK = 1024  # adaptation damps less, which makes more of them matter


class Whitening(nn.Module):
    """Shrinks the directions of high within-identity variance, such as pose and lighting.

    It is the identity on unit vectors until it is fitted.
    """

    center: Tensor  # (D,)
    directions: Tensor  # (D, K): eigenvectors, each scaled by sqrt(1 - its shrinkage factor)

    def __init__(self, dim: int, max_rank: int = MAX_DIRECTIONS) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(dim))
        self.register_buffer("directions", torch.zeros(dim, min(dim, max_rank)))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map unit vectors (N, D) to unit vectors (N, D)."""
        centered = embeddings - self.center
        return functional.normalize(centered - centered @ self.directions @ self.directions.T)

    def reset(self) -> None:
        self.center.zero_()
        self.directions.zero_()

    def fit(self, embeddings_by_identity: list[Tensor], damping: float) -> None:
        """Estimate the transform.

        Args:
            embeddings_by_identity: Each identity's unwhitened embeddings (N_i, D).
            damping: A direction with this multiple of the mean variance is shrunk by √2.
        """
        residuals = torch.cat([rows - rows.mean(0) for rows in embeddings_by_identity]).double()
        variances, directions = torch.linalg.eigh(residuals.T @ residuals)
        shrinkage = (1 + variances.clamp(min=0) / (damping * variances.mean() + 1e-12)).rsqrt()
        scaled_directions = directions * (1 - shrinkage).sqrt()
        self.directions.copy_(scaled_directions[:, -self.directions.shape[1] :])
        self.center.copy_(torch.cat(embeddings_by_identity).mean(0))
