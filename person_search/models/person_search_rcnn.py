"""The person search networks: a Faster R-CNN detector and an embedder."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_area, clip_boxes_to_image

from person_search.config.options import MIN_SCORE
from person_search.config.schema import JointConfig
from person_search.errors import InputError
from person_search.layers.batch_norm import use_running_stats
from person_search.layers.roi_pooler import RoIPooler, boxes_to_rois
from person_search.layers.tracing import is_exporting
from person_search.media.image import crop_image
from person_search.models.backbones import build_backbone
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.base import BaseNetwork, Crops, EmbeddingLoss, Losses
from person_search.models.multi_scale import detect_multi_scale
from person_search.models.roi_heads import (
    RoIClassifier,
    RoIDetections,
    SampledProposals,
    ScoreThreshold,
    build_roi_heads,
    select_rows,
)
from person_search.models.rpn import RPN
from person_search.models.targets import Target, check_boxes, check_targets
from person_search.models.transform import (
    ImageTransform,
    check_images,
    crop_and_rescale_instances,
    get_box_scale,
)
from person_search.structures import UNLABELLED


class Encoding(NamedTuple):
    """One image after the transform and the backbone's body."""

    batch: ImageList
    features: FeatureDict
    box_scale: Tensor | float  # from source pixels to those of the batch


class CachedImage:
    """An image (3, H, W) that keeps its backbone features between calls of one network."""

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self.encodings: dict[float | None, Encoding] = {}  # by scale

    def clip_boxes(self, boxes: Tensor) -> Tensor:
        if is_exporting():  # ONNX Runtime cannot run the traced operator on zero boxes
            return boxes
        clipped: Tensor = clip_boxes_to_image(boxes, self.pixels.shape[1:])
        return clipped


class PersonSearchRCNN(BaseNetwork):
    """Detects people and embeds them, with the interface of torchvision's detection models."""

    config: JointConfig

    def __init__(self, config: JointConfig, crop_backbone: Backbone | None = None) -> None:
        super().__init__(config, build_backbone(config.backbone), crop_backbone)
        self.rpn = RPN(config.proposals, self.backbone.channels["roi_input"])
        has_classifier = not self.embedder.classifies_rois
        self.roi_heads = build_roi_heads(config, self.backbone, has_classifier=has_classifier)

    def forward(
        self,
        images: Sequence[Tensor | CachedImage] | None = None,
        targets: Sequence[Target] | None = None,
        *,
        scale: float | None = None,
        score_threshold: ScoreThreshold = MIN_SCORE,
        proposal_multiplier: float = 1,
        embed: bool = True,
        boxes: Sequence[Tensor] | None = None,
        crops: Crops | None = None,
        labels: Tensor | None = None,
        embedding_loss: EmbeddingLoss | None = None,
        seeds: Sequence[int] | None = None,
    ) -> list[dict[str, Tensor]] | Losses | Tensor:
        """Detect and embed people, or in training mode compute the losses.

        Boxes are (x1, y1, x2, y2) in the pixels of `images`.

        Args:
            images: RGB tensors (3, H, W) of any sizes, float in [0, 1] or uint8.
            targets: In training mode, a dict for each image: "boxes" (N, 4), and optionally
                "person_ids" (N,) with -1 for unlabelled people, "ignore_boxes" (M, 4) inside which
                nothing counts as background, and a scalar "background_weight".
            scale: The factor to resize the images by. By default `config.frames` decides, and
                with its `min_height` large images are searched at several scales.
            score_threshold: The lowest score of a detection.
            proposal_multiplier: A factor on the number of RPN proposals, for large inputs.
            embed: Whether to embed the detections.
            boxes: Boxes (N_i, 4) to embed in each image, instead of detecting.
            crops: Images of one person each. Without `images`, the call is that of a `ReIDModel`.
                With them, in training mode, the losses of both are returned.
            labels: The identities (N,) of `crops`.
            embedding_loss: A function from the unit embeddings (N, D) of `crops` to further losses.
            seeds: A seed for each image's anchor and RoI sampling, instead of the global RNG.

        Returns:
            In training mode, scalar losses by name. Otherwise a dict for each image, with "boxes"
            (N, 4), "scores" (N,) in descending order and unit "embeddings" (N, D). With `boxes`
            there are no scores.
        """
        if images is None and crops is not None:
            return self._forward_crops(crops, labels, embedding_loss)
        if not is_exporting():
            _check_inputs(images, scale, proposal_multiplier, boxes)
        assert images is not None
        inputs = [
            image if isinstance(image, CachedImage) else CachedImage(image) for image in images
        ]
        if self.training:
            check_targets(targets, len(inputs))
            assert targets is not None
            pixels = [image.pixels for image in inputs]
            return self._compute_losses(
                pixels, targets, scale, seeds, crops, labels, embedding_loss
            )
        if crops is not None:
            raise InputError("In evaluation mode, pass either `images` or `crops`, not both.")
        # One image at a time, because padding to a common size would change the features.
        if boxes is not None:
            clipped = [
                image.clip_boxes(rows.float()) for image, rows in zip(inputs, boxes, strict=True)
            ]
            return [
                {"boxes": rows, "embeddings": self._embed_boxes(image, rows, scale)}
                for image, rows in zip(inputs, clipped, strict=True)
            ]
        if scale is None and self.config.frames.min_height and not is_exporting():
            return [
                self._detect_multi_scale(image, score_threshold, proposal_multiplier, embed)
                for image in inputs
            ]
        return [
            self._detect(image, scale, score_threshold, proposal_multiplier, embed)
            for image in inputs
        ]

    def _detect_multi_scale(
        self,
        image: CachedImage,
        score_threshold: ScoreThreshold,
        proposal_multiplier: float,
        embed: bool,
    ) -> dict[str, Tensor]:
        def detect_tile(tile: Tensor, area_ratio: float) -> tuple[Tensor, Tensor]:
            multiplier = proposal_multiplier * area_ratio
            output = self._detect(CachedImage(tile), 1, score_threshold, multiplier, embed=False)
            return output["boxes"], output["scores"]

        boxes, scores = detect_multi_scale(image.pixels, self.config, self.transform, detect_tile)
        output = {"boxes": image.clip_boxes(boxes), "scores": scores}
        output = select_rows(output, box_area(output["boxes"]) >= 1)
        if embed:
            output["embeddings"] = self._embed_boxes(image, output["boxes"], None)
        return output

    def _detect(
        self,
        image: CachedImage,
        scale: float | None,
        score_threshold: ScoreThreshold,
        proposal_multiplier: float,
        embed: bool,
    ) -> dict[str, Tensor]:
        encoding = self._encode(image, scale)
        feature_map = encoding.features[self.backbone.roi_level]
        [proposals], _ = self.rpn(
            encoding.batch, feature_map, proposal_multiplier=proposal_multiplier
        )
        detections = self.roi_heads(
            self.backbone.res5,
            feature_map,
            proposals,
            encoding.batch.image_sizes[0],
            score_threshold,
            self._get_roi_classifier(encoding.features),
        )
        boxes = image.clip_boxes(detections.boxes / encoding.box_scale)
        output = {"boxes": boxes, "scores": detections.scores}
        return self._add_embeddings(output, image, encoding, detections) if embed else output

    def _encode(self, image: CachedImage, scale: float | None) -> Encoding:
        if scale not in image.encodings:
            batch, [box_scale] = self._transform_images([image.pixels], scale)
            image.encodings[scale] = Encoding(batch, self.backbone.body(batch.tensors), box_scale)
        return image.encodings[scale]

    def _transform_images(
        self, images: list[Tensor], scale: float | None
    ) -> tuple[ImageList, Sequence[Tensor | float]]:
        """Return the input batch, and the factors that map each image's boxes into it."""
        if scale == 1:
            return self.transform(images), [1.0] * len(images)
        source_sizes = [(image.shape[1], image.shape[2]) for image in images]
        sizes = [self.config.frames.get_input_size(*size, scale) for size in source_sizes]
        box_scales = [
            get_box_scale(*pair, self.device) for pair in zip(source_sizes, sizes, strict=True)
        ]
        return self.transform(images, sizes, self.config.frames.resize), box_scales

    def _compute_losses(
        self,
        images: list[Tensor],
        targets: Sequence[Target],
        scale: float | None,
        seeds: Sequence[int] | None,
        crops: Crops | None,
        labels: Tensor | None,
        embedding_loss: EmbeddingLoss | None,
    ) -> Losses:
        losses: Losses = {}
        if crops is not None:
            check_images(crops, "crops")
            losses |= self._compute_crop_losses(crops, labels, embedding_loss)
        # A shared batch norm has one set of statistics, and many crops estimate them better.
        shares_batch_norms = crops is not None and self.crop_backbone is None
        with use_running_stats(self) if shares_batch_norms else nullcontext():
            batch, box_scales = self._transform_images(images, scale)
            targets = [*map(self._transform_target, targets, box_scales, strict=True)]
            features = self.backbone.body(batch.tensors)
            feature_map = features[self.backbone.roi_level]
            proposals, rpn_losses = self.rpn(batch, feature_map, targets, seeds)
            samples, roi_features, box_losses = self.roi_heads.forward_train(
                self.backbone.res5, feature_map, proposals, batch.image_sizes, targets, seeds
            )
            roi_losses = self._compute_roi_losses(features, samples, roi_features)
        for name, loss in (rpn_losses | box_losses | roi_losses).items():
            losses[name] = losses.get(name, 0) + loss
        return losses

    def _transform_target(self, target: Target, box_scale: Tensor | float) -> Target:
        transformed = {}
        for key in target.keys() & {"boxes", "ignore_boxes", "person_ids", "background_weight"}:
            value = torch.as_tensor(target[key], device=self.device)
            transformed[key] = value.float() * box_scale if key.endswith("boxes") else value
        return transformed

    def _get_roi_classifier(self, features: FeatureDict) -> RoIClassifier | None:
        """Return what scores RoIs of an image with these body `features`, if not the box head."""
        return None

    def _compute_roi_losses(
        self, features: FeatureDict, samples: SampledProposals, roi_features: FeatureDict
    ) -> Losses:
        """Return the embedder's losses on the sampled RoIs."""
        return {}

    @abstractmethod
    def _add_embeddings(
        self,
        output: dict[str, Tensor],
        image: CachedImage,
        encoding: Encoding,
        detections: RoIDetections,
    ) -> dict[str, Tensor]:
        """Return one image's `output` with the "embeddings" of its detections."""

    @abstractmethod
    def _embed_boxes(self, image: CachedImage, boxes: Tensor, scale: float | None) -> Tensor:
        """Return the embeddings (N, D) of `boxes` (N, 4) in source pixels."""


class OneStepRCNN(PersonSearchRCNN):
    """Embeds people from the detector's own RoI features, as OIM, NAE and SeqNet do."""

    def __init__(self, config: JointConfig) -> None:
        if config.mirror or config.crop_tail or config.crop_backbone:
            raise InputError(
                "model.mirror, model.crop_tail and model.crop_backbone need model.embed_crops=true."
            )
        super().__init__(config)
        if config.head.soft_labels and self.embedder.classifies_rois and not config.first_head:
            raise InputError(
                f"model.head.soft_labels does not apply: the {config.embedder.kind} embedder "
                "replaces the box classifier. Set it to false."
            )
        self.level_poolers = nn.ModuleDict(
            {
                level: RoIPooler(output_size, self.backbone.strides[level])
                for level, output_size in self.embedder.in_features.items()
            }
        )

    def _get_roi_classifier(self, features: FeatureDict) -> RoIClassifier | None:
        def classify_rois(rois: Tensor, roi_features: FeatureDict) -> Tensor:
            with self._disable_autocast():
                inputs = self._add_levels(features, rois, roi_features)
                return self.embedder.compute_person_logits(inputs)

        return classify_rois if self.embedder.classifies_rois else None

    def _compute_roi_losses(
        self, features: FeatureDict, samples: SampledProposals, roi_features: FeatureDict
    ) -> Losses:
        rois = boxes_to_rois(samples.boxes)
        labels = samples.get_identity_labels(self.config.head.identity_iou)
        if not self.embedder.uses_background_rois:
            keep = labels >= UNLABELLED
            rois, labels, roi_features = rois[keep], labels[keep], select_rows(roi_features, keep)
        return self._compute_identity_losses(self._add_levels(features, rois, roi_features), labels)

    def _add_embeddings(
        self,
        output: dict[str, Tensor],
        image: CachedImage,
        encoding: Encoding,
        detections: RoIDetections,
    ) -> dict[str, Tensor]:
        if self.config.head.second_look or self.config.person_height:
            embeddings = self._embed_input_boxes(encoding, detections.boxes)
        else:
            embeddings = self._embed_rois(encoding.features, detections.rois, detections.features)
        return output | {"embeddings": embeddings}

    def _embed_boxes(self, image: CachedImage, boxes: Tensor, scale: float | None) -> Tensor:
        encoding = self._encode(image, scale)
        return self._embed_input_boxes(encoding, boxes.to(self.device) * encoding.box_scale)

    def _embed_input_boxes(self, encoding: Encoding, boxes: Tensor) -> Tensor:
        """Embed `boxes` (N, 4) in the batch's pixels. Tall people are rescaled first."""
        is_tall = boxes[:, 3] - boxes[:, 1] > self.config.rescale_height_threshold
        embeddings = boxes.new_zeros(boxes.shape[0], self.embedder.dim)
        rows = self._embed_rois(encoding.features, boxes_to_rois([boxes[~is_tall]]))
        embeddings = _scatter_rows(embeddings, ~is_tall, rows)
        if (height := self.config.person_height) and (is_exporting() or is_tall.any()):
            windows, rois = crop_and_rescale_instances(
                encoding.batch.tensors, boxes[is_tall], height
            )
            rows = self._embed_rois(self.backbone.body(windows), rois)
            embeddings = _scatter_rows(embeddings, is_tall, rows)
        return embeddings

    def _embed_rois(
        self, features: FeatureDict, rois: Tensor, roi_features: FeatureDict | None = None
    ) -> Tensor:
        roi_features = roi_features or self._extract_roi_features(features, rois)
        with self._disable_autocast():
            inputs = self._add_levels(features, rois, roi_features)
            return self._postprocess_embeddings(self.embedder(inputs))

    def _run_backbone(self, crops: Tensor) -> FeatureDict:
        """Treat each crop as one RoI, so that its features are like those of RoIs in frames."""
        height, width = self.config.crops
        box = torch.tensor([[0.0, 0, width, height]], device=crops.device)
        rois = boxes_to_rois([box] * len(crops))
        features = self.backbone.body(crops)
        return self._add_levels(features, rois, self._extract_roi_features(features, rois))

    def _extract_roi_features(self, features: FeatureDict, rois: Tensor) -> FeatureDict:
        feature_map = features[self.backbone.roi_level]
        return self.roi_heads.extract_features(self.backbone.res5, feature_map, rois)

    def _add_levels(
        self, features: FeatureDict, rois: Tensor, roi_features: FeatureDict
    ) -> FeatureDict:
        """Return the embedder's inputs: `roi_features`, and its other levels pooled at `rois`."""
        levels = {name: pool(features[name], rois) for name, pool in self.level_poolers.items()}
        return self._select_embedder_inputs(roi_features | levels)


class TwoStepRCNN(PersonSearchRCNN):
    """Embeds each detection from a crop of the source image.

    Crops share the detector's backbone, or only its body (`crop_tail`), or have a backbone of
    their own (`crop_backbone`).
    """

    def __init__(self, config: JointConfig) -> None:
        if config.crop_tail and config.crop_backbone:
            raise InputError("Set only one of model.crop_tail and model.crop_backbone.")
        crop_backbone = crop_transform = None
        if config.crop_backbone:
            crop_backbone = build_backbone(config.crop_backbone, config.crops)
            crop_transform = ImageTransform(crop_backbone.image_mean, crop_backbone.image_std)
        super().__init__(config, crop_backbone)
        if self.embedder.classifies_rois:
            raise InputError(
                f"The {config.embedder.kind} embedder scores RoIs, so it cannot be used with "
                "model.embed_crops."
            )
        self.reid_res5 = self.backbone.res5.copy(stride=1) if config.crop_tail else None
        self.crop_transform = crop_transform

    def _compute_losses(
        self,
        images: list[Tensor],
        targets: Sequence[Target],
        scale: float | None,
        seeds: Sequence[int] | None,
        crops: Crops | None,
        labels: Tensor | None,
        embedding_loss: EmbeddingLoss | None,
    ) -> Losses:
        """Without `crops`, train the embedder on the annotated people, cropped from `images`."""
        if crops is None:
            pairs = [pair for pair in zip(images, targets, strict=True) if "person_ids" in pair[1]]
            crops = [
                crop for image, target in pairs for crop in _crop_boxes(image, target["boxes"])
            ]
            labels = torch.cat([target["person_ids"] for _, target in pairs]) if crops else None
            crops = crops or None
        return super()._compute_losses(images, targets, scale, seeds, crops, labels, embedding_loss)

    def _add_embeddings(
        self,
        output: dict[str, Tensor],
        image: CachedImage,
        encoding: Encoding,
        detections: RoIDetections,
    ) -> dict[str, Tensor]:
        output = select_rows(output, box_area(output["boxes"]) >= 1)
        return output | {"embeddings": self._embed_boxes(image, output["boxes"], None)}

    def _embed_boxes(self, image: CachedImage, boxes: Tensor, scale: float | None) -> Tensor:
        return self._embed_crops(_crop_boxes(image.pixels, boxes))

    def _batch_crops(self, crops: Crops) -> Tensor:
        return (self.crop_transform or self.transform).batch_crops(crops, self.config.crops)

    def _run_backbone(self, crops: Tensor) -> FeatureDict:
        features: FeatureDict = (self.crop_backbone or self.backbone)(crops, self.reid_res5)
        return features


def _check_inputs(
    images: object, scale: object, proposal_multiplier: object, boxes: object
) -> None:
    if isinstance(images, Sequence):
        images = [image.pixels if isinstance(image, CachedImage) else image for image in images]
    check_images(images, "images")
    assert isinstance(images, Sequence | Tensor)
    factors = {"scale": 1 if scale is None else scale, "proposal_multiplier": proposal_multiplier}
    for name, factor in factors.items():
        if not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
            raise InputError(f"Expected `{name}` to be a positive number, got {factor!r}.")
    if boxes is not None:
        if not isinstance(boxes, Sequence) or len(boxes) != len(images):
            raise InputError(f"Expected `boxes` to be a list of {len(images)} tensors.")
        for index, rows in enumerate(boxes):
            check_boxes(rows, f"boxes[{index}]")


def _crop_boxes(image: Tensor, boxes: Tensor) -> list[Tensor]:
    """Return views (3, h_i, w_i) of `image` (3, H, W) at `boxes` (N, 4)."""
    channels_last: Any = image.permute(1, 2, 0)  # `crop_image` only slices, so a tensor will do
    crops: list[Any] = [crop_image(channels_last, box) for box in boxes.tolist()]
    return [crop.permute(2, 0, 1) for crop in crops]


def _scatter_rows(tensor: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor` with `tensor[mask] = rows`, in a form that ONNX can run with no rows."""
    return tensor.scatter(0, mask.nonzero().expand_as(rows), rows)
