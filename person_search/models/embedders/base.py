"""The base class of embedders, and the pooling that several share."""

from abc import ABC, abstractmethod
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import EmbedderConfig
from person_search.losses.cross_entropy import SoftmaxLoss
from person_search.losses.metric import smooth_triplet_loss, triplet_loss
from person_search.losses.oim import OIMLoss
from person_search.models.backbones.base import FeatureDict
from person_search.structures import UNLABELLED


class PartMap(NamedTuple):
    """The part that each feature map position belongs to, for visualization."""

    name: str
    indices: Tensor  # (N, h, w)
    part_count: int


class Embedder(nn.Module, ABC):
    """Maps the feature maps of N RoIs or crops to embeddings (N, `dim`).

    The features always hold "roi_input" and "res5", the input and output of the backbone's last
    stage, each (N, C, h, w). A subclass implements `forward_parts`.

    Args:
        config: The embedder's settings.
        part_dims: The length of each vector that `forward_parts` returns. Each part is trained
            with an identity loss of its own.

    Attributes:
        dim: The length of the embedding.
        in_features: The further levels ("layer1" to "layer3") that the embedder reads, each with
            the height and width to pool RoIs to.
        uses_background_rois: Whether `compute_losses` gets every sampled RoI, rather than only
            those with a label of `UNLABELLED` or higher.
        classifies_rois: Whether `compute_person_logits` replaces the box classifier.
    """

    classifier_bias = True
    classifies_rois = False

    def __init__(self, config: EmbedderConfig, part_dims: list[int]) -> None:
        super().__init__()
        self.config = config
        self.part_dims = part_dims
        self.dim = sum(part_dims)
        self.in_features: dict[str, tuple[int, int]] = {}
        self.uses_background_rois = config.oim is None and config.softmax.background

    @abstractmethod
    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        """Return one tensor (N, part_dims[i]) for each part."""

    def forward(self, features: FeatureDict) -> Tensor:
        """Return embeddings (N, `dim`) of any length. The network normalizes them."""
        return torch.cat([functional.normalize(part) for part in self.forward_parts(features)], 1)

    def build_criterion(self, identity_count: int) -> nn.ModuleList:
        """Return the loss modules, whose state depends on the data set and is not in weights files.

        The first modules are the identity losses of the parts. A subclass may append more.
        """
        config = self.config
        return nn.ModuleList(
            OIMLoss(config.oim, identity_count, dim)
            if config.oim
            else SoftmaxLoss(config.softmax, identity_count, dim, bias=self.classifier_bias)
            for dim in self.part_dims
        )

    def compute_losses(
        self, features: FeatureDict, labels: Tensor, criterion: nn.ModuleList
    ) -> dict[str, Tensor]:
        """Return scalar losses by name.

        Args:
            features: The feature maps of N RoIs or crops. N may be 0.
            labels: Identities (N,). Negative values are `UNLABELLED`, `IGNORE_LABEL` and
                `BACKGROUND`.
            criterion: The result of `build_criterion`.
        """
        return self.compute_identity_losses(self.forward_parts(features), labels, criterion)

    def compute_identity_losses(
        self,
        parts: list[Tensor],
        labels: Tensor,
        criterion: nn.ModuleList,
        metric_features: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the OIM or softmax loss of `parts`, and the triplet loss if it is configured.

        The batch-hard triplet loss is on `metric_features` (N, D), by default the unit embedding.
        """
        unit_parts = [functional.normalize(part) for part in parts]
        if self.config.oim:
            is_person = labels >= UNLABELLED
            part_losses = [
                criterion[index](part[is_person], labels[is_person])
                for index, part in enumerate(unit_parts)
            ]
            losses = {"loss_oim": torch.stack(part_losses).mean()}
        else:
            part_losses = [criterion[index](part, labels) for index, part in enumerate(parts)]
            losses = {"loss_softmax": torch.stack(part_losses).sum()}
        if margin := self.config.triplet:
            embeddings = functional.normalize(torch.cat(unit_parts, 1))
            if margin == "smooth":
                loss = smooth_triplet_loss(embeddings, labels)
            else:
                inputs = embeddings if metric_features is None else metric_features
                loss = triplet_loss(inputs, labels, margin)
            losses["loss_triplet"] = self.config.triplet_weight * loss
        return losses

    def compute_person_logits(self, features: FeatureDict) -> Tensor:
        """Return each RoI's person logit (N,). It is called only if `classifies_rois` is set."""
        raise NotImplementedError

    def set_phase(self, index: int) -> nn.Module | None:
        """Enter `config.phases[index]`, and return the only module that it trains, if any."""
        return None

    def get_part_map(self, features: FeatureDict) -> PartMap | None:
        """Return the assignment of positions to parts, if the embedder has one."""
        return None


def split_strips(feature_map: Tensor, strip_count: int, axis: int = 2) -> list[Tensor]:
    """Split `feature_map` along `axis` into the bins of adaptive pooling, which ONNX lacks."""
    length = int(feature_map.shape[axis])
    bounds = [
        (index * length // strip_count, ceil((index + 1) * length / strip_count))
        for index in range(strip_count)
    ]
    return [feature_map.narrow(axis, start, end - start) for start, end in bounds]


def pool_stripes(feature_map: Tensor, stripe_count: int) -> Tensor:
    """Average `feature_map` (N, C, h, w) over horizontal stripes, giving (N, C, stripe_count)."""
    stripes = split_strips(feature_map.mean(3), stripe_count)
    return torch.stack([stripe.mean(2) for stripe in stripes], 2)
