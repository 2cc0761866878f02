"""A multi-level stripe embedder, which trains quickly on few identities."""

import torch
from torch import Tensor, nn

from person_search.config.schema import PyramidConfig
from person_search.errors import InputError
from person_search.layers.batch_norm import BatchRenorm1d
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder, pool_stripes

STRIPE_ROWS, STRIPE_COLUMNS = 2, 6  # the pooled size of one stripe, at the levels before res5


class StripeHead(nn.Module):
    """Maps one level's features (N, C, h, w) to (N, dim) through gated horizontal stripes."""

    def __init__(self, channels: int, stripe_count: int, dim: int) -> None:
        super().__init__()
        self.stripe_count = stripe_count
        self.gate = nn.Conv2d(channels, 1, 1, bias=False)
        nn.init.zeros_(self.gate.weight)
        self.project = nn.Sequential(
            BatchRenorm1d(channels * stripe_count),
            nn.Linear(channels * stripe_count, dim, bias=False),
            BatchRenorm1d(dim, affine=False),
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        width = int(feature_map.shape[3])  # a traced size would make the export mix float types
        columns = (
            torch.arange(width, dtype=torch.float32, device=feature_map.device) + 0.5
        ) / width
        # The sides of a box are mostly background, so a Hann window favours the central columns.
        weights = self.gate(feature_map).sigmoid() * (columns * torch.pi).sin().square() + 1e-6
        weighted_sums = pool_stripes(feature_map * weights, self.stripe_count)
        stripes = weighted_sums / pool_stripes(weights, self.stripe_count)
        vectors: Tensor = self.project(stripes.flatten(1))
        return vectors


class Pyramid(Embedder):
    """Stripes from several backbone levels. The shallow ones preserve colour.

    Each level has its own identity loss, so that each is discriminative by itself.
    """

    def __init__(self, config: PyramidConfig, backbone: Backbone) -> None:
        names = dict.fromkeys("res5" if level == "tail" else level for level in config.levels)
        if not names.keys() <= backbone.channels.keys():
            raise InputError(
                f"model.embedder.levels={list(config.levels)} goes past the split at "
                f"{backbone.config.split}. Remove the deeper level or move the split."
            )
        super().__init__(config, [config.dim] * len(names))
        pooled_size = config.stripes * STRIPE_ROWS, STRIPE_COLUMNS
        self.in_features = {name: pooled_size for name in names if name != "res5"}
        self.levels = nn.ModuleDict(
            {
                name: StripeHead(backbone.channels[name], config.stripes, config.dim)
                for name in names
            }
        )

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        return [head(features[name]) for name, head in self.levels.items()]
