"""What all networks share: an embedder, its criterion, and the path that crops take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import ModelConfig
from person_search.errors import InputError
from person_search.layers.tracing import is_exporting
from person_search.layers.whitening import MAX_ADAPTATION_RANK, Whitening
from person_search.losses.cross_entropy import IdentityLoss
from person_search.models.backbones.base import Backbone, FeatureDict, Res5Head
from person_search.models.embedders import build_embedder
from person_search.models.targets import check_labels
from person_search.models.transform import ImageTransform, check_images

type Crops = Tensor | Sequence[Tensor]  # a batch (N, 3, H, W), or images (3, H_i, W_i)
type Losses = dict[str, Tensor]
type EmbeddingLoss = Callable[[Tensor], Losses]

# The pixel limit of one batch of crops in inference, which bounds memory for any number of crops.
MAX_CPU_BATCH_PIXELS, MAX_GPU_BATCH_PIXELS = 2**19, 2**22


class BaseNetwork(nn.Module, ABC):
    """Base class of the crop-level and the person search networks.

    Args:
        config: The `model` section of a recipe.
        backbone: The backbone.
        crop_backbone: A second backbone that feeds the embedder instead, if any.

    Attributes:
        criterion: The embedder's loss modules, or None until `init_criterion` is called.
        threshold: The lowest similarity of a likely match, or None if it is not calibrated.
    """

    def __init__(
        self, config: ModelConfig, backbone: Backbone, crop_backbone: Backbone | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.transform = ImageTransform(backbone.image_mean, backbone.image_std)
        self.backbone = backbone
        self.crop_backbone = crop_backbone
        embedder_backbone = backbone if crop_backbone is None else crop_backbone
        self.embedder = build_embedder(config.embedder, embedder_backbone)
        backbone.body.out_features = {backbone.roi_level}
        embedder_levels = {embedder_backbone.roi_level, *self.embedder.in_features}
        embedder_backbone.body.out_features = embedder_levels
        self.whitening = Whitening(self.embedder.dim) if config.whitening else None
        self.adaptations = nn.ModuleList(
            Whitening(self.embedder.dim, MAX_ADAPTATION_RANK) for _ in range(config.adaptations)
        )
        self.criterion: nn.ModuleList | None = None
        self.identity_count = 0
        self.threshold: float | None = None

    @property
    def device(self) -> torch.device:
        return self.transform.pixel_mean.device

    @property
    def is_euclidean(self) -> bool:
        """Whether crop embeddings are compared by distance, and so are not normalized."""
        return False

    def init_criterion(self, identity_count: int, identity_datasets: Tensor | None = None) -> None:
        """Create the identity losses' state, such as classifiers and OIM lookup tables.

        Args:
            identity_count: The number of training identities.
            identity_datasets: Each identity's data set index (identity_count,). If given, a sample
                is classified only among the identities of its own data set.
        """
        criterion = self.embedder.build_criterion(identity_count)
        for module in criterion.modules():
            if isinstance(module, IdentityLoss):
                module.identity_datasets = identity_datasets
        self.criterion = criterion.to(self.device).train(self.training)
        self.identity_count = identity_count

    def add_adaptation(self, whitening: Whitening) -> None:
        """Append a `whitening` that was fitted to this network's final embeddings."""
        self.adaptations.append(whitening)
        self.config = self.config.model_copy(update={"adaptations": len(self.adaptations)})

    def load_pretrained(self, exclude: Container[str] = ()) -> None:
        """Load each backbone's pretrained weights, and copy its res5 into the copies of it.

        Args:
            exclude: The module names of backbones and res5 copies that keep their weights.
        """
        for name, backbone in self.get_backbones().items():
            if name not in exclude:
                backbone.load_pretrained()
        for name, head in self.get_res5_copies().items():
            if name not in exclude:
                head.load_state_dict(self.get_res5_source(name).res5.state_dict())

    def get_backbones(self) -> dict[str, Backbone]:
        """Return the backbones by module name."""
        return {name: child for name, child in self.named_children() if isinstance(child, Backbone)}

    def get_res5_copies(self) -> dict[str, Res5Head]:
        """Return the copies of a backbone's res5 by module name."""
        originals = [backbone.res5 for backbone in self.get_backbones().values()]
        return {
            name: module
            for name, module in self.named_modules()
            if isinstance(module, Res5Head) and module not in originals
        }

    def get_res5_source(self, name: str) -> Backbone:
        """Return the backbone whose res5 the module of this `name` was copied from."""
        if name.startswith("embedder.") and self.crop_backbone is not None:
            return self.crop_backbone
        return self.backbone

    def get_pretrained_depths(self) -> dict[str, int]:
        """Return the number of stages or ViT blocks after each backbone parameter, by its name."""
        return {
            f"{part_name}.{name}": backbone.get_depth(name)
            for part_name, part, backbone in self.iter_backbone_parts()
            for name, _ in part.named_parameters()
        }

    def get_blocks(self) -> list[nn.Module]:
        """Return the residual blocks of all backbones, for gradient checkpointing."""
        parts = self.iter_backbone_parts()
        return [block for _, part, backbone in parts for block in backbone.get_blocks(part)]

    def iter_backbone_parts(self) -> Iterator[tuple[str, nn.Module, Backbone]]:
        """Yield each body, res5 and copy of a res5, with its name and its backbone."""
        for name, backbone in self.get_backbones().items():
            yield f"{name}.body", backbone.body, backbone
            yield f"{name}.res5", backbone.res5, backbone
        for name, head in self.get_res5_copies().items():
            yield name, head, self.get_res5_source(name)

    def extract_crop_features(self, crops: Crops) -> FeatureDict:
        """Return the float32 feature maps that the embedder reads, for at least one crop."""
        return self._select_embedder_inputs(self._run_backbone(self._batch_crops(crops)))

    def _batch_crops(self, crops: Crops) -> Tensor:
        return self.transform.batch_crops(crops, self.config.crops)

    @abstractmethod
    def _run_backbone(self, crops: Tensor) -> FeatureDict:
        """Return the feature maps of normalized `crops` (N, 3, h, w)."""

    def _select_embedder_inputs(self, features: FeatureDict) -> FeatureDict:
        names = "roi_input", "res5", *self.embedder.in_features
        return {name: features[name].float() for name in names}

    def _forward_crops(
        self, crops: Crops, labels: Tensor | None, embedding_loss: EmbeddingLoss | None
    ) -> Tensor | Losses:
        """Return the losses if `labels` or `embedding_loss` is given, or else the embeddings."""
        if not is_exporting():
            check_images(crops, "crops")
        if labels is None and embedding_loss is None:
            return self._embed_crops(crops)
        return self._compute_crop_losses(crops, labels, embedding_loss)

    def _compute_crop_losses(
        self, crops: Crops, labels: Tensor | None, embedding_loss: EmbeddingLoss | None
    ) -> Losses:
        if not len(crops):
            raise InputError("Expected at least one crop in `crops` to compute losses, got none.")
        features = self.extract_crop_features(crops)
        losses: Losses = {}
        if labels is not None:
            check_labels(labels, len(crops), "`labels`")
            losses |= self._compute_identity_losses(features, labels.to(self.device).long())
        if embedding_loss is not None:
            with self._disable_autocast():
                losses |= embedding_loss(functional.normalize(self.embedder(features)))
        return losses

    def _compute_identity_losses(self, features: FeatureDict, labels: Tensor) -> Losses:
        if self.criterion is None:
            raise InputError(
                "The identity losses need the number of training identities. Pass "
                "`identity_count` to create_model."
            )
        if (labels >= self.identity_count).any():
            raise InputError(
                f"Expected person IDs below `identity_count={self.identity_count}`, got "
                f"{int(labels.max())}. Number them from 0, with -1 for unlabelled people."
            )
        with self._disable_autocast():
            return self.embedder.compute_losses(features, labels, self.criterion)

    def _embed_crops(self, crops: Crops) -> Tensor:
        if is_exporting() or (self.training and len(crops)):
            return self._embed_crop_batch(crops)
        max_pixels = MAX_CPU_BATCH_PIXELS if self.device.type == "cpu" else MAX_GPU_BATCH_PIXELS
        batch_size = max(1, max_pixels // (self.config.crops[0] * self.config.crops[1]))
        batches = [crops[start : start + batch_size] for start in range(0, len(crops), batch_size)]
        empty = torch.zeros(0, self.embedder.dim, device=self.device)
        return torch.cat([empty, *map(self._embed_crop_batch, batches)])

    def _embed_crop_batch(self, crops: Crops) -> Tensor:
        batch = self._batch_crops(crops)
        if self.config.mirror:
            batch = torch.cat([batch, batch.flip(3)])
        features = self._select_embedder_inputs(self._run_backbone(batch))
        with self._disable_autocast():
            embeddings = self.embedder(features)
            if self.config.mirror:
                embeddings = embeddings.unflatten(0, (2, -1)).mean(0)
            return self._postprocess_embeddings(embeddings)

    def _postprocess_embeddings(self, embeddings: Tensor) -> Tensor:
        layers = [layer for layer in (self.whitening, *self.adaptations) if layer is not None]
        if layers or not self.is_euclidean:
            embeddings = functional.normalize(embeddings)
        for layer in layers:
            embeddings = layer(embeddings)
        return embeddings

    def _disable_autocast(self) -> torch.autocast:
        """Return a context for computing cosine similarities, which need float32's precision."""
        return torch.autocast(self.device.type, enabled=False)
