"""The crop-level re-identification network."""

from torch import Tensor

from person_search.config.schema import CropModelConfig
from person_search.models.backbones import build_backbone
from person_search.models.backbones.base import FeatureDict
from person_search.models.base import BaseNetwork, Crops, EmbeddingLoss, Losses


class ReIDModel(BaseNetwork):
    """A backbone and an embedder for images that each show one person."""

    config: CropModelConfig

    def __init__(self, config: CropModelConfig) -> None:
        super().__init__(config, build_backbone(config.backbone, config.crops))

    @property
    def is_euclidean(self) -> bool:
        return self.config.distance == "euclidean"

    def forward(
        self,
        crops: Crops,
        labels: Tensor | None = None,
        *,
        embedding_loss: EmbeddingLoss | None = None,
    ) -> Tensor | Losses:
        """Embed crops, or compute their losses.

        Args:
            crops: An RGB batch (N, 3, H, W) or a list of images, float in [0, 1] or uint8. They
                are resized to `config.crops`.
            labels: Identities (N,) from 0, with -1 for an unlabelled person.
            embedding_loss: A function from unit embeddings (N, D) to further losses by name.

        Returns:
            Scalar losses by name if `labels` or `embedding_loss` is given. Otherwise embeddings
            (N, D), of unit length unless `config.distance` is "euclidean".
        """
        return self._forward_crops(crops, labels, embedding_loss)

    def _run_backbone(self, crops: Tensor) -> FeatureDict:
        features: FeatureDict = self.backbone(crops)
        return features
