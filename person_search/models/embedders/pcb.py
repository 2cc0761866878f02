"""The part-based convolutional baseline (PCB) and refined part pooling (Sun et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import EmbedderConfig, PCBConfig
from person_search.layers.batch_norm import BatchRenorm1d
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder, PartMap, pool_stripes


def build_reducers(count: int, channels: int, dim: int, config: EmbedderConfig) -> nn.ModuleList:
    """Return `count` blocks of a linear layer from `channels` to `dim`, a batch norm and a ReLU.

    With the OIM loss the ReLU is omitted, because it would rule out negative cosine similarities.
    """
    activation = nn.Identity if config.oim else nn.ReLU
    return nn.ModuleList(
        nn.Sequential(nn.Linear(channels, dim, bias=False), BatchRenorm1d(dim), activation())
        for _ in range(count)
    )


class PCB(Embedder):
    """Horizontal stripes of the res5 features, average-pooled (g) and then reduced (h)."""

    config: PCBConfig

    def __init__(self, config: PCBConfig, backbone: Backbone) -> None:
        super().__init__(config, [config.dim] * config.stripes)
        channels = backbone.channels["res5"]
        self.reducers = build_reducers(config.stripes, channels, config.dim, config)
        if config.descriptor == "g":
            self.dim = config.stripes * channels

    def pool_parts(self, feature_map: Tensor) -> Tensor:
        """Return the vectors g (N, parts, C) of `feature_map` (N, C, h, w)."""
        return pool_stripes(feature_map, self.config.stripes).transpose(1, 2)

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        pooled = self.pool_parts(features["res5"]).unbind(1)
        return [reducer(g) for reducer, g in zip(self.reducers, pooled, strict=True)]

    def forward(self, features: FeatureDict) -> Tensor:
        if self.config.descriptor == "h":
            return super().forward(features)
        return functional.normalize(self.pool_parts(features["res5"]), dim=2).flatten(1)

    def get_part_map(self, features: FeatureDict) -> PartMap:
        """Assign each position to the part whose vector g has the highest cosine similarity."""
        unit_parts = functional.normalize(self.pool_parts(features["res5"]), dim=2)
        similarities = torch.einsum("npc,nchw->nphw", unit_parts, features["res5"])
        return PartMap("pcb", similarities.argmax(1), self.config.stripes)


class RPP(PCB):
    """PCB in the first training phase. After it, a classifier assigns positions to parts softly."""

    refined: Tensor

    def __init__(self, config: PCBConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.part_classifier = nn.Conv2d(backbone.channels["res5"], config.stripes, 1)
        self.register_buffer("refined", torch.tensor(False))

    def set_phase(self, index: int) -> nn.Module | None:
        self.refined.fill_(index > 0)
        self.part_classifier.requires_grad_(index > 0)
        return self.part_classifier if index == 1 else None

    def pool_parts(self, feature_map: Tensor) -> Tensor:
        if not self.refined:
            return super().pool_parts(feature_map)
        # Normalizing in log space keeps a part finite when no position is assigned to it.
        weights = self.part_classifier(feature_map).log_softmax(1).flatten(2).softmax(2)
        return torch.einsum("nps,ncs->npc", weights, feature_map.flatten(2))

    def get_part_map(self, features: FeatureDict) -> PartMap:
        if not self.refined:
            return super().get_part_map(features)
        return PartMap("rpp", self.part_classifier(features["res5"]).argmax(1), self.config.stripes)
