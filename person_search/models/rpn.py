"""The region proposal network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher, _topk_min
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import (
    box_iou,
    clip_boxes_to_image,
    nms,
    remove_small_boxes,
    sigmoid_focal_loss,
)

from person_search.config.schema import ProposalConfig
from person_search.layers.batch_norm import init_normal_
from person_search.layers.tracing import is_eager_on_cpu
from person_search.models.targets import (
    Target,
    get_loss_weights,
    is_ignored,
    make_generators,
    shuffle_rows,
)

BG_IOU_THRESHOLD = 0.3
BATCH_SIZE_PER_IMAGE = 256  # sampled anchors, at most half of them positive
BOX_LOSS_BETA = 1 / 9
MIN_PROPOSAL_SIZE = 1e-3
FOCAL_BG_IOU_THRESHOLD = 0.35
FOCAL_PRIOR_LOGIT = -4.0  # so that the easy negatives do not dominate the first steps
# With the focal loss, an anchor is also positive at this fraction of a person's best IoU.
NEAR_BEST_IOU_RATIO, MIN_NEAR_BEST_IOU = 0.9, 0.1


class RPNHead(nn.Module):
    """As torchvision's RPNHead, except that the 3x3 convolution may change the channel count."""

    def __init__(self, in_channels: int, channels: int, anchor_count: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.cls_logits = nn.Conv2d(channels, anchor_count, 1)
        self.bbox_pred = nn.Conv2d(channels, anchor_count * 4, 1)
        init_normal_(self, 0.01)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 objectness logits (B, A, H, W) and box deltas (B, 4A, H, W)."""
        hidden = self.conv(feature_map).relu()
        return self.cls_logits(hidden).float(), self.bbox_pred(hidden).float()


class RPN(nn.Module):
    """Faster R-CNN's region proposal network, on one feature map."""

    def __init__(self, config: ProposalConfig, in_channels: int) -> None:
        super().__init__()
        self.config = config
        self.anchor_generator = AnchorGenerator((config.anchor_sizes,), (config.anchor_ratios,))
        [anchor_count] = self.anchor_generator.num_anchors_per_location()
        self.head = RPNHead(in_channels, config.channels, anchor_count)
        if config.loss == "focal":
            self.head.cls_logits.bias.data.fill_(FOCAL_PRIOR_LOGIT)  # type: ignore[union-attr]
        self.box_coder = BoxCoder((1.0, 1.0, 1.0, 1.0))
        self.matcher = Matcher(config.person_iou, BG_IOU_THRESHOLD, allow_low_quality_matches=True)

    def forward(
        self,
        images: ImageList,
        feature_map: Tensor,
        targets: Sequence[Target] | None = None,
        seeds: Sequence[int] | None = None,
        proposal_multiplier: float = 1,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Propose boxes, and compute the losses if `targets` are given.

        Args:
            images: The input batch.
            feature_map: Its features (B, C, H, W).
            targets: Each image's annotations.
            seeds: Each image's seed for anchor sampling.
            proposal_multiplier: A factor on the number of proposals that are kept.

        Returns:
            Each image's proposals (N_i, 4) in descending order of objectness, and the losses.
        """
        feature_map = feature_map.float()  # anchors take its dtype, and need float32's precision
        logit_map, delta_map = self.head(feature_map)
        anchors = self.anchor_generator(images, [feature_map])
        logits, deltas = concat_box_prediction_layers([logit_map], [delta_map])
        boxes = self.box_coder.decode(deltas.detach(), anchors).view(len(anchors), -1, 4)
        logits = logits.view(len(anchors), -1)
        proposals = [
            self.filter_proposals(boxes[index], logits[index].detach(), size, proposal_multiplier)
            for index, size in enumerate(images.image_sizes)
        ]
        if targets is None:
            return proposals, {}
        return proposals, self.compute_losses(logits.flatten(), deltas, anchors[0], targets, seeds)

    def filter_proposals(
        self, boxes: Tensor, logits: Tensor, image_size: tuple[int, int], multiplier: float = 1
    ) -> Tensor:
        """Return the best of one image's `boxes` (A, 4) after clipping and NMS."""
        config = self.config
        pre_nms_top_n = config.train_before_nms if self.training else config.test_before_nms
        pre_nms_top_n = round(pre_nms_top_n * max(1, multiplier))
        post_nms_top_n = config.train_count if self.training else config.test_count
        post_nms_top_n = max(1, round(post_nms_top_n * multiplier))

        logits, indices = logits.topk(_topk_min(logits, pre_nms_top_n, 0))
        boxes = clip_boxes_to_image(boxes[indices], image_size)
        keep = remove_small_boxes(boxes, MIN_PROPOSAL_SIZE)
        boxes, scores = boxes[keep], logits[keep].sigmoid()
        return boxes[_nms_top_k(boxes, scores, config.nms, post_nms_top_n)]

    def compute_losses(
        self,
        logits: Tensor,
        deltas: Tensor,
        anchors: Tensor,
        targets: Sequence[Target],
        seeds: Sequence[int] | None,
    ) -> dict[str, Tensor]:
        """Return the losses of `logits` (B * A,) and `deltas` (B * A, 4) for `anchors` (A, 4)."""
        is_focal = self.config.loss == "focal"
        generators = make_generators(seeds, len(targets), anchors.device)
        samples = []
        for index, (target, generator) in enumerate(zip(targets, generators, strict=True)):
            matches = self.match_anchors(anchors, target["boxes"])
            is_negative = (matches == Matcher.BELOW_LOW_THRESHOLD) & ~is_ignored(anchors, target)
            positives, negatives = (mask.nonzero()[:, 0] for mask in (matches >= 0, is_negative))
            if not is_focal:
                positives = shuffle_rows(positives, generator)[: BATCH_SIZE_PER_IMAGE // 2]
                negative_count = BATCH_SIZE_PER_IMAGE - len(positives)
                negatives = shuffle_rows(negatives, generator)[:negative_count]
            selected = torch.cat([positives, negatives])
            gt_boxes = target["boxes"][matches[positives]]
            samples.append(
                (
                    selected + index * len(anchors),
                    ~is_negative[selected],
                    get_loss_weights(is_negative[selected], target),
                    self.box_coder.encode_single(gt_boxes, anchors[positives]),
                )
            )
        selected, is_positive, weights, regression_targets = map(
            torch.cat, zip(*samples, strict=True)
        )

        labels = is_positive.float()
        if is_focal:
            objectness_losses = sigmoid_focal_loss(logits[selected], labels, alpha=-1)
        else:
            objectness_losses = functional.binary_cross_entropy_with_logits(
                logits[selected], labels, reduction="none"
            )
        box_loss = functional.smooth_l1_loss(
            deltas[selected[is_positive]], regression_targets, beta=BOX_LOSS_BETA, reduction="sum"
        )
        normalizer = max(1, len(regression_targets) if is_focal else len(selected))
        return {
            "loss_objectness": (weights * objectness_losses).sum() / normalizer,
            "loss_rpn_box_reg": box_loss / normalizer,
        }

    def match_anchors(self, anchors: Tensor, gt_boxes: Tensor) -> Tensor:
        """Return each anchor's index (A,) in `gt_boxes`, or one of `Matcher`'s negative values."""
        if not len(gt_boxes):
            return torch.full_like(anchors[:, 0], Matcher.BELOW_LOW_THRESHOLD, dtype=torch.long)
        iou = box_iou(gt_boxes, anchors)
        if self.config.loss == "sampled":
            matches: Tensor = self.matcher(iou)
            return matches
        is_near_best = iou >= NEAR_BEST_IOU_RATIO * iou.amax(1, keepdim=True)
        quality, matches = (iou + (is_near_best & (iou > MIN_NEAR_BEST_IOU))).max(0)
        is_unmatched = quality < self.config.person_iou
        is_background = is_unmatched & (quality < FOCAL_BG_IOU_THRESHOLD)
        matches = matches.masked_fill(is_unmatched, Matcher.BETWEEN_THRESHOLDS)
        return matches.masked_fill(is_background, Matcher.BELOW_LOW_THRESHOLD)


def _nms_top_k(boxes: Tensor, scores: Tensor, iou_threshold: float, k: int) -> Tensor:
    """Return the first `k` indices that NMS keeps of `boxes` (N, 4), sorted by descending `scores`.

    NMS takes quadratic time, and a box is only suppressed by better ones. So on a CPU it runs on
    a prefix of the boxes, which doubles until `k` of them are kept.
    """
    if is_eager_on_cpu(boxes):
        prefix_length = 3 * k
        while prefix_length < len(boxes):
            keep: Tensor = nms(boxes[:prefix_length], scores[:prefix_length], iou_threshold)
            if len(keep) >= k:
                return keep[:k]
            prefix_length *= 2
    keep = nms(boxes, scores, iou_threshold)
    return keep[:k]
