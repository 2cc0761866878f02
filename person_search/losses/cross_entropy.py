"""Identity classification losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import SoftmaxConfig
from person_search.structures import BACKGROUND
from person_search.utils.distributed import get_loss_normalizer

ANY_DATASET = -1


class IdentityLoss(nn.Module):
    """Base class of the losses that classify a sample among all training identities.

    If `identity_datasets` (identity_count,) holds the data set index of each identity, a sample is
    classified only among the identities of its own data set, so that the domain is no shortcut.
    """

    identity_datasets: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("identity_datasets", None, persistent=False)

    def mask_other_datasets(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Set `logits` (N, classes) to -inf for identities outside the data set of `targets` (N,).

        Classes after the last identity belong to every data set.
        """
        if self.identity_datasets is None:
            return logits
        padding = 0, logits.shape[1] - len(self.identity_datasets)
        datasets = functional.pad(self.identity_datasets, padding, value=ANY_DATASET)
        target_datasets = datasets[targets, None]
        is_specific = (datasets != ANY_DATASET) & (target_datasets != ANY_DATASET)
        return logits.masked_fill(is_specific & (datasets != target_datasets), -torch.inf)


class SoftmaxLoss(IdentityLoss):
    """Cross-entropy of a linear classifier, optionally over randomly sampled classes.

    The classes are the identities, followed by the background if `config.background` is set.
    """

    def __init__(self, config: SoftmaxConfig, identity_count: int, dim: int, *, bias: bool) -> None:
        super().__init__()
        self.config = config
        self.identity_count = identity_count
        self.classifier = nn.Linear(dim, max(1, identity_count + config.background), bias=bias)
        nn.init.normal_(self.classifier.weight, std=0.001)
        if bias:
            nn.init.zeros_(self.classifier.bias)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of the `embeddings` (N, D) whose `labels` (N,) are a class."""
        if self.config.background:
            labels = labels.masked_fill(labels == BACKGROUND, self.identity_count)
        targets = labels[labels >= 0]
        logits = self.mask_other_datasets(self.classifier(embeddings[labels >= 0]), targets)
        if self.config.sampled is not None:
            logits = logits.gather(1, self._sample_classes(targets))
            targets = torch.zeros_like(targets)
        log_probabilities = logits.log_softmax(1)
        loss = functional.nll_loss(log_probabilities, targets, reduction="sum")
        if smoothing := self.config.smoothing:  # over the unmasked classes only
            is_unmasked = ~logits.isneginf()
            uniform_losses = -log_probabilities.where(is_unmasked, 0).sum(1) / is_unmasked.sum(1)
            loss = (1 - smoothing) * loss + smoothing * uniform_losses.sum()
        return loss / get_loss_normalizer(len(targets))

    def _sample_classes(self, targets: Tensor) -> Tensor:
        """Return classes (N, K): each sample's target, the background, and random others."""
        priority = torch.rand(len(targets), self.classifier.out_features, device=targets.device)
        priority = self.mask_other_datasets(priority, targets)
        priority[:, self.identity_count :] = 2
        priority.scatter_(1, targets[:, None], 3)
        return priority.argsort(1, descending=True)[:, : self.config.sampled]
