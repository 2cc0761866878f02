"""BNNeck (Luo et al., 2019)."""

from torch import Tensor, nn

from person_search.config.schema import BNNeckConfig
from person_search.layers.batch_norm import BatchRenorm1d
from person_search.losses.metric import CenterLoss
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder


class BNNeck(Embedder):
    """Metric losses train the pooled features (f_t), and identity losses their batch norm (f_i)."""

    config: BNNeckConfig

    def __init__(self, config: BNNeckConfig, backbone: Backbone) -> None:
        super().__init__(config, [backbone.channels["res5"]])
        self.classifier_bias = not config.neck
        self.neck = BatchRenorm1d(self.dim) if config.neck else nn.Identity()
        if isinstance(self.neck, BatchRenorm1d):
            self.neck.bias.requires_grad_(False)

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        return [self.neck(features["res5"].mean((2, 3)))]

    def forward(self, features: FeatureDict) -> Tensor:
        if self.config.feature == "f_t":
            return features["res5"].mean((2, 3))
        return self.forward_parts(features)[0]

    def build_criterion(self, identity_count: int) -> nn.ModuleList:
        return super().build_criterion(identity_count).append(CenterLoss(identity_count, self.dim))

    def compute_losses(
        self, features: FeatureDict, labels: Tensor, criterion: nn.ModuleList
    ) -> dict[str, Tensor]:
        pooled = features["res5"].mean((2, 3))
        losses = self.compute_identity_losses([self.neck(pooled)], labels, criterion, pooled)
        if self.config.centre:
            losses["loss_center"] = self.config.centre * criterion[-1](pooled, labels)
        return losses
