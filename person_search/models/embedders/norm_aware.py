"""The norm-aware embedding, NAE (Chen et al., 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import NormAwareConfig
from person_search.layers.batch_norm import BatchRenorm1d, build_linear_bn
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder
from person_search.structures import BACKGROUND


class NormAware(Embedder):
    """One vector whose direction is the identity and whose norm gives the person logit."""

    classifies_rois = True

    def __init__(self, config: NormAwareConfig, backbone: Backbone) -> None:
        super().__init__(config, [config.dim])
        self.uses_background_rois = True
        self.levels = nn.ModuleDict(
            {
                name: build_linear_bn(backbone.channels[name], config.dim // 2)
                for name in ("roi_input", "res5")
            }
        )
        self.length_norm = BatchRenorm1d(1)
        nn.init.constant_(self.length_norm.weight, config.initial_slope)

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        halves = [level(features[name].amax((2, 3))) for name, level in self.levels.items()]
        return [torch.cat(halves, 1)]

    def compute_person_logits(self, features: FeatureDict) -> Tensor:
        return self._rescale_norms(*self.forward_parts(features))

    def compute_losses(
        self, features: FeatureDict, labels: Tensor, criterion: nn.ModuleList
    ) -> dict[str, Tensor]:
        parts = self.forward_parts(features)
        loss = functional.binary_cross_entropy_with_logits(
            self._rescale_norms(*parts), (labels != BACKGROUND).float(), reduction="sum"
        )
        losses = {"loss_classifier": loss / max(1, len(labels))}
        return losses | self.compute_identity_losses(parts, labels, criterion)

    def _rescale_norms(self, vectors: Tensor) -> Tensor:
        logits: Tensor = self.length_norm(vectors.norm(dim=1, keepdim=True))
        return logits[:, 0]
