"""The OIM paper's embedder."""

from torch import Tensor, nn

from person_search.config.schema import ProjectionConfig
from person_search.layers.batch_norm import BatchRenorm1d
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder


class Projection(Embedder):
    """A linear projection of the average-pooled res5 features."""

    def __init__(self, config: ProjectionConfig, backbone: Backbone) -> None:
        super().__init__(config, [config.dim])
        self.linear = nn.Linear(backbone.channels["res5"], config.dim)
        self.norm = BatchRenorm1d(config.dim) if config.batch_norm else nn.Identity()

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        return [self.norm(self.linear(features["res5"].mean((2, 3))))]
