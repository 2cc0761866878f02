"""Metric learning losses. Samples with a negative label are ignored."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.utils.distributed import all_gather_tensor, get_loss_normalizer

CENTER_UPDATE_RATE = 0.5
SMOOTH_TRIPLET_SCALE = 16


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float | Literal["soft"]) -> Tensor:
    """Return the batch-hard triplet loss (Hermans et al., 2017).

    Args:
        embeddings: Vectors (N, D). Those with a positive and a negative in the batch are anchors.
        labels: Identities (N,).
        margin: The hinge's margin, or "soft" for a softplus.
    """
    embeddings, is_anchor, is_positive = _find_anchors(embeddings, labels)
    if not len(is_positive):
        return embeddings.sum() * 0
    distances = torch.cdist(embeddings[is_anchor], embeddings)
    hardest_positive = distances.where(is_positive, 0).amax(1)
    hardest_negative = distances.where(~is_positive, torch.inf).amin(1)
    gap = hardest_positive - hardest_negative
    return (functional.softplus(gap) if margin == "soft" else (gap + margin).relu()).mean()


def smooth_triplet_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return a soft-margin triplet loss on cosine similarities, with log-sum-exp mining.

    Args:
        embeddings: Unit vectors (N, D).
        labels: Identities (N,).
    """
    embeddings, is_anchor, is_positive = _find_anchors(embeddings, labels)
    logits = SMOOTH_TRIPLET_SCALE * embeddings[is_anchor] @ embeddings.T
    negative_term = logits.masked_fill(is_positive, -torch.inf).logsumexp(1)
    positive_term = (-logits).masked_fill(~is_positive, -torch.inf).logsumexp(1)
    return functional.softplus(negative_term + positive_term).sum() / max(1, len(logits))


def _find_anchors(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labelled embeddings (M, D), a mask (M,) of anchors and their positives (A, M)."""
    embeddings, labels = embeddings[labels >= 0], labels[labels >= 0]
    is_same = labels[:, None] == labels
    is_anchor = (is_same.sum(1) > 1) & ~is_same.all(1)
    return embeddings, is_anchor, is_same[is_anchor]


class CenterLoss(nn.Module):
    """The mean squared distance to a running center of each identity (Wen et al., 2016)."""

    centers: Tensor  # (identity_count, D)

    def __init__(self, identity_count: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("centers", torch.zeros(identity_count, dim))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        targets = labels[labels >= 0]
        offsets = embeddings[labels >= 0] - self.centers[targets]
        if self.training:
            all_targets = all_gather_tensor(targets)
            counts = (all_targets[:, None] == all_targets).sum(1, keepdim=True)
            updates = CENTER_UPDATE_RATE * all_gather_tensor(offsets) / (1 + counts)
            self.centers.index_add_(0, all_targets, updates)
        return offsets.square().sum() / get_loss_normalizer(len(offsets))
