"""RoI heads, which classify proposals and refine their boxes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou, clip_boxes_to_image, nms, remove_small_boxes

from person_search.config.schema import FirstHeadConfig, HeadConfig, JointConfig
from person_search.layers.batch_norm import build_linear_bn, init_normal_
from person_search.layers.roi_pooler import RoIPooler, boxes_to_rois
from person_search.models.backbones.base import Backbone, FeatureDict
from person_search.models.targets import (
    Target,
    get_loss_weights,
    is_ignored,
    make_generators,
    shuffle_rows,
)
from person_search.models.transform import Size
from person_search.structures import BACKGROUND, IGNORE_LABEL, UNLABELLED

type ScoreThreshold = float | Tensor  # in an exported graph it is an input
type RoIClassifier = Callable[[Tensor, FeatureDict], Tensor]  # RoIs and their features to logits

FG_IOU_THRESHOLD = 0.5
SOFT_LABEL_IOU_RANGE = 0.35, 0.65  # over which a soft label rises from 0 to 1
SAMPLING_RATIO = 2
# What the first pass of iterative refinement passes on to the second.
PREFILTER_SCORE_THRESHOLD, PREFILTER_NMS_THRESHOLD = 0.02, 0.7


class SampledProposals(NamedTuple):
    """R training RoIs, of which P are positive."""

    boxes: list[Tensor]  # (R_i, 4) for each image
    iou: Tensor  # (R,), with the best matching ground truth box
    loss_weights: Tensor  # (R,)
    gt_boxes: Tensor  # (P, 4)
    person_ids: Tensor  # (P,)

    @property
    def is_positive(self) -> Tensor:
        return self.iou >= FG_IOU_THRESHOLD

    def get_identity_labels(self, min_iou: float) -> Tensor:
        """Return each RoI's identity (R,). A positive below `min_iou` gets `IGNORE_LABEL`."""
        labels = torch.full_like(self.iou, BACKGROUND, dtype=torch.long)
        labels[self.is_positive] = self.person_ids
        return labels.masked_fill(self.is_positive & (self.iou < min_iou), IGNORE_LABEL)


class BoxPredictions(NamedTuple):
    logits: Tensor | None  # (R,), of being a person
    deltas: Tensor  # (R, 4)


class RoIDetections(NamedTuple):
    """N detections in one image, in descending order of score."""

    boxes: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    rois: Tensor  # (N, 5), from which the boxes were regressed
    features: FeatureDict  # of those RoIs


class BoxPredictor(nn.Module):
    """Fast R-CNN's output layers for one class.

    Args:
        config: The head's settings.
        input_shape: The shape (C, h, w) of one RoI's res5 features.
        has_classifier: Whether it predicts a person logit as well as box deltas.
    """

    def __init__(
        self, config: HeadConfig, input_shape: Sequence[int], *, has_classifier: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.box_coder = BoxCoder((10.0, 10.0, 5.0, 5.0))
        in_features = math.prod(input_shape) if config.spatial else input_shape[0]
        self.cls_score = init_normal_(nn.Linear(in_features, 1), 0.01) if has_classifier else None
        if config.box_norm:
            self.bbox_pred = build_linear_bn(in_features, 4)
        else:
            self.bbox_pred = init_normal_(nn.Linear(in_features, 4), 0.001)

    def forward(self, features: Tensor) -> BoxPredictions:
        """Return float32 predictions for res5 `features` (R, C, h, w)."""
        if self.config.spatial:
            # Scaled by the cell count, so that a gradient step has the same effect as with a mean.
            vectors = features.flatten(1) / (features.shape[2] * features.shape[3])
        elif self.config.reduce == "max":
            vectors = features.amax((2, 3))
        else:
            vectors = features.mean((2, 3))
        logits = None if self.cls_score is None else self.cls_score(vectors)[:, 0].float()
        return BoxPredictions(logits, self.bbox_pred(vectors).float())

    def compute_losses(
        self, predictions: BoxPredictions, samples: SampledProposals
    ) -> dict[str, Tensor]:
        is_positive = samples.is_positive
        sample_count = max(1, len(is_positive))
        losses = {}
        if predictions.logits is not None:
            low, high = SOFT_LABEL_IOU_RANGE
            soft_labels = ((samples.iou - low) / (high - low)).clamp(0, 1)
            labels = soft_labels if self.config.soft_labels else is_positive.float()
            classification_loss = functional.binary_cross_entropy_with_logits(
                predictions.logits, labels, samples.loss_weights, reduction="sum"
            )
            losses["loss_classifier"] = classification_loss / sample_count
        positive_boxes = torch.cat(samples.boxes)[is_positive]
        box_loss = functional.smooth_l1_loss(
            predictions.deltas[is_positive],
            self.box_coder.encode_single(samples.gt_boxes, positive_boxes),
            beta=self.config.box_beta,
            reduction="sum",
        )
        return losses | {"loss_box_reg": box_loss / sample_count}

    def decode_boxes(self, deltas: Tensor, proposals: Tensor, image_size: Size) -> Tensor:
        """Apply `deltas` (R, 4) to `proposals` (R, 4), and clip the result to the image."""
        boxes = self.box_coder.decode_single(deltas, proposals)
        clipped: Tensor = clip_boxes_to_image(boxes, image_size)
        return clipped


class RoIHeads(nn.Module):
    """Faster R-CNN's second stage.

    Its box head is the backbone's `res5`. Crops share that module, so it is passed to each call
    rather than owned.
    """

    def __init__(self, config: HeadConfig, backbone: Backbone, *, has_classifier: bool) -> None:
        super().__init__()
        self.config = config
        stride = backbone.strides[backbone.roi_level]
        self.box_roi_pool = RoIPooler(
            config.roi_size, stride, SAMPLING_RATIO, config.aligned, config.pooling
        )
        input_shape = backbone.get_res5_shape(config.roi_size)
        self.box_predictor = BoxPredictor(config, input_shape, has_classifier=has_classifier)

    def forward(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: Tensor,
        image_size: Size,
        score_threshold: ScoreThreshold,
        classifier: RoIClassifier | None = None,
    ) -> RoIDetections:
        """Detect people in one image.

        Args:
            res5: The box head.
            feature_map: The image's features (1, C, H, W).
            proposals: The RPN's boxes (R, 4).
            image_size: The image's height and width, without padding.
            score_threshold: The lowest score to keep.
            classifier: What scores the RoIs if the box predictor has no classifier.
        """
        candidates = self._predict_boxes(res5, feature_map, proposals, image_size, classifier)
        return filter_detections(candidates, score_threshold, self.config.nms)

    def forward_train(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: list[Tensor],
        image_sizes: list[Size],
        targets: Sequence[Target],
        seeds: Sequence[int] | None,
    ) -> tuple[SampledProposals, FeatureDict, dict[str, Tensor]]:
        """Return the sampled RoIs of a batch, their features and the losses."""
        samples = self.select_training_samples(proposals, targets, seeds)
        features = self.extract_features(res5, feature_map, boxes_to_rois(samples.boxes))
        losses = self.box_predictor.compute_losses(self.box_predictor(features["res5"]), samples)
        return samples, features, losses

    def extract_features(self, res5: nn.Module, feature_map: Tensor, rois: Tensor) -> FeatureDict:
        """Return the "roi_input" and "res5" features of `rois` (R, 5)."""
        pooled = self.box_roi_pool(feature_map, rois)
        output = self.box_roi_pool.apply_head(res5, feature_map, rois, pooled)
        return {"roi_input": pooled, "res5": output}

    def select_training_samples(
        self, proposals: list[Tensor], targets: Sequence[Target], seeds: Sequence[int] | None
    ) -> SampledProposals:
        """Sample each image's RoIs from its proposals and ground truth boxes."""
        generators = make_generators(seeds, len(targets), proposals[0].device)
        samples = map(self._sample_image, proposals, targets, generators, strict=True)
        boxes, *columns = zip(*samples, strict=True)
        return SampledProposals(list(boxes), *map(torch.cat, columns))

    def _sample_image(
        self, proposals: Tensor, target: Target, generator: torch.Generator | None
    ) -> tuple[Tensor, ...]:
        gt_boxes = target["boxes"]
        # Ground truth comes first, so that every person is sampled before anyone is sampled twice.
        boxes = torch.cat([shuffle_rows(gt_boxes, generator), shuffle_rows(proposals, generator)])
        # The column of zeros gives an image without people a maximum too.
        iou, matches = functional.pad(box_iou(boxes, gt_boxes), (0, 1)).max(1)
        is_positive = iou >= FG_IOU_THRESHOLD
        is_negative = ~is_positive & ~is_ignored(boxes, target)
        max_positive_count = max(1, int(self.config.rois * self.config.person_share))
        positives = is_positive.nonzero()[:max_positive_count, 0]
        negatives = is_negative.nonzero()[: self.config.rois - len(positives), 0]
        selected = torch.cat([positives, negatives])
        matches = matches[positives]
        if "person_ids" in target:
            person_ids = target["person_ids"][matches].long()
        else:
            person_ids = torch.full_like(matches, UNLABELLED)
        loss_weights = get_loss_weights(is_negative[selected], target)
        return boxes[selected], iou[selected], loss_weights, gt_boxes[matches], person_ids

    def _predict_boxes(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: Tensor,
        image_size: Size,
        classifier: RoIClassifier | None = None,
        scores: Tensor | None = None,
    ) -> RoIDetections:
        """Refine every proposal, and score it unless `scores` are given."""
        rois = boxes_to_rois([proposals])
        features = self.extract_features(res5, feature_map, rois)
        logits, deltas = self.box_predictor(features["res5"])
        if scores is None:
            scores = (logits if classifier is None else classifier(rois, features)).sigmoid()
        boxes = self.box_predictor.decode_boxes(deltas, proposals, image_size)
        return RoIDetections(boxes, scores, rois, features)


class IterativeRoIHeads(RoIHeads):
    """Iterative box refinement: at test time the head runs again on its own best boxes."""

    def forward(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: Tensor,
        image_size: Size,
        score_threshold: ScoreThreshold,
        classifier: RoIClassifier | None = None,
    ) -> RoIDetections:
        boxes, scores, *_ = self._predict_boxes(
            res5, feature_map, proposals, image_size, classifier
        )
        keep = select_boxes(boxes, scores, PREFILTER_SCORE_THRESHOLD, PREFILTER_NMS_THRESHOLD)
        return super().forward(
            res5, feature_map, boxes[keep], image_size, score_threshold, classifier
        )


class SeqNetRoIHeads(RoIHeads):
    """SeqNet (Li and Miao, 2021): a plain Faster R-CNN head supplies the proposals and scores."""

    def __init__(
        self,
        config: HeadConfig,
        first_config: FirstHeadConfig,
        backbone: Backbone,
        *,
        has_classifier: bool,
    ) -> None:
        super().__init__(config, backbone, has_classifier=has_classifier)
        self.first_config = first_config
        self.first_res5 = backbone.res5.copy()
        self.first_box_predictor = BoxPredictor(
            config.model_copy(update={"box_norm": False}),
            backbone.get_res5_shape(config.roi_size),
            has_classifier=True,
        )

    def forward(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: Tensor,
        image_size: Size,
        score_threshold: ScoreThreshold,
        classifier: RoIClassifier | None = None,
    ) -> RoIDetections:
        logits, deltas = self._run_first_stage(feature_map, [proposals])
        assert logits is not None
        boxes = self.first_box_predictor.decode_boxes(deltas, proposals, image_size)
        scores = logits.sigmoid()
        keep = select_boxes(boxes, scores, score_threshold, self.first_config.nms)
        candidates = self._predict_boxes(
            res5, feature_map, boxes[keep], image_size, scores=scores[keep]
        )
        return filter_detections(candidates, score_threshold, self.config.nms)

    def forward_train(
        self,
        res5: nn.Module,
        feature_map: Tensor,
        proposals: list[Tensor],
        image_sizes: list[Size],
        targets: Sequence[Target],
        seeds: Sequence[int] | None,
    ) -> tuple[SampledProposals, FeatureDict, dict[str, Tensor]]:
        samples = self.select_training_samples(proposals, targets, seeds)
        predictions = self._run_first_stage(feature_map, samples.boxes)
        first_losses = self.first_box_predictor.compute_losses(predictions, samples)
        deltas = predictions.deltas.detach().split([len(boxes) for boxes in samples.boxes])
        refined = [
            *map(
                self.first_box_predictor.decode_boxes,
                deltas,
                samples.boxes,
                image_sizes,
                strict=True,
            )
        ]
        samples, features, losses = super().forward_train(
            res5, feature_map, refined, image_sizes, targets, seeds
        )
        first_losses = {
            "loss_first_classifier": first_losses["loss_classifier"],
            "loss_first_box_reg": self.first_config.box_weight * first_losses["loss_box_reg"],
        }
        return samples, features, first_losses | losses

    def _run_first_stage(self, feature_map: Tensor, proposals: list[Tensor]) -> BoxPredictions:
        rois = boxes_to_rois(proposals)
        features = self.box_roi_pool.apply_head(self.first_res5, feature_map, rois)
        predictions: BoxPredictions = self.first_box_predictor(features)
        return predictions


def build_roi_heads(config: JointConfig, backbone: Backbone, *, has_classifier: bool) -> RoIHeads:
    if config.first_head:
        return SeqNetRoIHeads(
            config.head, config.first_head, backbone, has_classifier=has_classifier
        )
    head_class = IterativeRoIHeads if config.head.second_look else RoIHeads
    return head_class(config.head, backbone, has_classifier=has_classifier)


def filter_detections(
    candidates: RoIDetections, score_threshold: ScoreThreshold, nms_threshold: float
) -> RoIDetections:
    boxes, scores, rois, features = candidates
    keep = select_boxes(boxes, scores, score_threshold, nms_threshold)
    return RoIDetections(boxes[keep], scores[keep], rois[keep], select_rows(features, keep))


def select_boxes(
    boxes: Tensor, scores: Tensor, score_threshold: ScoreThreshold, nms_threshold: float
) -> Tensor:
    """Return the indices that pass the size filter, `score_threshold` and NMS, best first."""
    keep: Tensor = remove_small_boxes(boxes, 1)
    keep = keep[scores[keep] >= score_threshold]
    return keep[nms(boxes[keep], scores[keep], nms_threshold)]


def select_rows(features: FeatureDict, rows: Tensor) -> FeatureDict:
    return {name: feature_map[rows] for name, feature_map in features.items()}
