"""The online instance matching (OIM) loss (Xiao et al., 2017)."""

import torch
from torch import Tensor
from torch.nn import functional

from person_search.config.schema import OIMConfig
from person_search.losses.cross_entropy import IdentityLoss
from person_search.structures import UNLABELLED
from person_search.utils.distributed import all_gather_tensor, get_loss_normalizer


class OIMLoss(IdentityLoss):
    """Cross-entropy over cosine similarities to a lookup table and a queue of unlabelled people."""

    lookup_table: Tensor  # (identity_count, D)
    queue: Tensor  # (queue size, D)
    queue_pointer: Tensor  # the index of the oldest queue entry

    def __init__(self, config: OIMConfig, identity_count: int, dim: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("lookup_table", torch.zeros(identity_count, dim))
        self.register_buffer("queue", torch.zeros(config.queue, dim))
        self.register_buffer("queue_pointer", torch.tensor(0))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of the labelled samples.

        In training mode the memory is then updated with the samples of every process.

        Args:
            embeddings: Unit vectors (N, D).
            labels: Rows of the lookup table, or `UNLABELLED`, of shape (N,).
        """
        is_labelled = labels != UNLABELLED
        targets = labels[is_labelled]
        # A copy, so that the backward pass reads the memory as it was before the update.
        memory = torch.cat([self.lookup_table, self.queue])
        logits = embeddings[is_labelled] @ memory.T / self.config.temperature
        logits = self.mask_other_datasets(logits, targets)
        if self.config.subsample is not None:
            logits, targets = _subsample_classes(logits, targets, self.config.subsample)
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        if self.training:
            self.update_memory(all_gather_tensor(embeddings), all_gather_tensor(labels))
        return loss / get_loss_normalizer(len(targets))

    @torch.no_grad()
    def update_memory(self, embeddings: Tensor, labels: Tensor) -> None:
        """Apply one momentum update for each labelled sample in order, and enqueue the others."""
        momentum = self.config.momentum
        is_labelled = labels != UNLABELLED
        # The k-th samples of all identities update distinct rows, so they are applied together.
        occurrences = (labels[:, None] == labels).tril(-1).sum(1)
        for occurrence in occurrences[is_labelled].unique():
            mask = is_labelled & (occurrences == occurrence)
            rows = momentum * self.lookup_table[labels[mask]] + (1 - momentum) * embeddings[mask]
            self.lookup_table[labels[mask]] = functional.normalize(rows)
        if queue_size := len(self.queue):
            unlabelled = embeddings[~is_labelled]
            offsets = torch.arange(len(unlabelled), device=unlabelled.device)
            slots = (self.queue_pointer + offsets) % queue_size
            self.queue[slots[-queue_size:]] = unlabelled[-queue_size:]
            self.queue_pointer.add_(len(unlabelled)).remainder_(queue_size)


def _subsample_classes(logits: Tensor, targets: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Keep the target classes and random others, up to `class_count`, and renumber `targets`."""
    target_classes, targets = targets.unique(return_inverse=True)
    others = torch.randperm(logits.shape[1], device=logits.device)
    others = others[~torch.isin(others, target_classes)]
    other_count = max(0, class_count - len(target_classes))
    return logits[:, torch.cat([target_classes, others[:other_count]])], targets
