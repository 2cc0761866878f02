"""MSPN, the multi-shape part network."""

from torch import Tensor, nn

from person_search.config.schema import MSPNConfig
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.embedders.base import Embedder, split_strips
from person_search.models.embedders.pcb import build_reducers

PARTITIONS = (2, 2), (3, 2), (2, 3)  # each part branch's strip count, and the axis that it splits


class MSPN(Embedder):
    """The backbone's res5 is the global branch, and stride-1 copies of it are the part branches.

    The parts are the global vector, the strips, and each part branch's whole map. The whole maps
    are trained but not embedded: the paper's table lists them, and its text omits them.
    """

    def __init__(self, config: MSPNConfig, backbone: Backbone) -> None:
        partitions = PARTITIONS if config.vertical else PARTITIONS[:-1]
        embedded_part_count = 1 + sum(strip_count for strip_count, _ in partitions)
        part_count = embedded_part_count + len(partitions)
        super().__init__(config, [config.dim] * part_count)
        self.partitions = partitions
        self.dim = embedded_part_count * config.dim
        self.branches = nn.ModuleList(backbone.res5.copy(stride=1) for _ in partitions)
        self.reducers = build_reducers(part_count, backbone.channels["res5"], config.dim, config)

    def forward_parts(self, features: FeatureDict) -> list[Tensor]:
        strip_vectors: list[Tensor] = []
        branch_vectors = []
        for branch, partition in zip(self.branches, self.partitions, strict=True):
            feature_map = branch(features["roi_input"])
            strip_vectors += [strip.amax((2, 3)) for strip in split_strips(feature_map, *partition)]
            branch_vectors.append(feature_map.amax((2, 3)))
        vectors = features["res5"].mean((2, 3)), *strip_vectors, *branch_vectors
        return [reducer(vector) for reducer, vector in zip(self.reducers, vectors, strict=True)]

    def forward(self, features: FeatureDict) -> Tensor:
        return super().forward(features)[:, : self.dim]
