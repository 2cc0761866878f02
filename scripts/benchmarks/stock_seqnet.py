"""SeqNet from unmodified torchvision modules, with the published checkpoints' keys.

It shares no code with the package, so it is both the speed baseline and a parity reference.
"""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.models import resnet50
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork, RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

Size = tuple[int, int]
IDENTITY_COUNT = 482
QUEUE_SIZE = 500


def named_sequential(**modules: nn.Module) -> Any:
    return nn.Sequential(OrderedDict(modules))


def build_linear_bn(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs))


class StockSeqNet(nn.Module):
    def __init__(self, sides: Size = (900, 1500), proposals: int = 300) -> None:
        super().__init__()
        mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        self.transform = GeneralizedRCNNTransform(*sides, mean, std)
        resnet = resnet50()
        self.backbone = named_sequential(**dict(list(resnet.named_children())[:7]))
        self.backbone[:2].requires_grad_(False)
        anchors = AnchorGenerator(((32, 64, 128, 256, 512),), ((0.5, 1.0, 2.0),))
        counts = {"training": 12000, "testing": 6000}, {"training": 2000, "testing": proposals}
        self.rpn = RegionProposalNetwork(
            anchors, RPNHead(1024, 15), 0.7, 0.3, 256, 0.5, *counts, 0.7
        )
        self.pool = ops.MultiScaleRoIAlign(["res4"], 14, 2)
        self.sampler = RoIHeads(None, None, None, 0.5, 0.5, 128, 0.5, None, 0.5, 0.4, 300)
        self.roi_heads = named_sequential(
            box_head=named_sequential(layer4=resnet.layer4),
            faster_rcnn_predictor=FastRCNNPredictor(2048, 2),
            reid_head=named_sequential(layer4=resnet50().layer4),
            box_predictor=named_sequential(bbox_pred=build_linear_bn(2048, 8)),
            embedding_head=named_sequential(
                projectors=named_sequential(
                    feat_res4=build_linear_bn(1024, 128), feat_res5=build_linear_bn(2048, 128)
                ),
                rescaler=nn.BatchNorm1d(1),
            ),
        )
        self.lookup_table: Tensor = nn.Buffer(
            torch.zeros(IDENTITY_COUNT + QUEUE_SIZE, 256), persistent=False
        )
        self.eval()

    @classmethod
    def load(cls, checkpoint: Path, device: str = "cpu") -> Self:
        model, state = cls(), torch.load(checkpoint, "cpu", weights_only=True)["model"]
        model.load_state_dict({k: v for k, v in state.items() if "reid_loss" not in k})
        return model.to(device)

    @torch.no_grad()
    def forward(self, pixels: Any, query: Sequence[float] | None = None) -> list[Any]:
        """Return boxes, scores and embeddings for RGB `pixels`, and the `query` box's embedding."""
        images, _ = self.transform([self._to_tensor(pixels)])
        feature_maps, [size] = {"res4": self.backbone(images.tensors)}, images.image_sizes
        [rois], _ = self.rpn(images, feature_maps)
        logits, deltas = self._run_first_stage(feature_maps, rois, size)
        rois, scores, _ = self._postprocess_detections(
            rois, deltas, logits.softmax(1)[:, 1], size, 0.4
        )
        deltas, embeddings = self._run_second_stage(feature_maps, rois, size)
        boxes, scores, keep = self._postprocess_detections(rois, deltas, scores, size, 0.5)
        outputs = [resize_boxes(boxes, size, pixels.shape[:2]), scores, embeddings[keep]]
        if query:
            box = resize_boxes(self.lookup_table.new_tensor([query]), pixels.shape[:2], size)
            outputs.append(self._run_second_stage(feature_maps, box, size)[1][0])
        outputs[2:] = [functional.normalize(output, dim=-1) for output in outputs[2:]]
        return [output.numpy(force=True) for output in outputs]

    def compute_loss(self, pixels: Any, boxes: Tensor, identities: Tensor) -> Tensor:
        """Return one frame's training loss. The lookup table's update is negligible and omitted."""
        target = {"boxes": boxes, "labels": identities + 1}
        images, targets = self.transform([self._to_tensor(pixels)], [target])
        feature_maps, [size] = {"res4": self.backbone(images.tensors)}, images.image_sizes
        proposals, losses = self.rpn(images, feature_maps, targets)
        [rois], _, [labels], regression_targets = self.sampler.select_training_samples(
            proposals, targets
        )
        logits, deltas = self._run_first_stage(feature_maps, rois, size)
        first_losses = fastrcnn_loss(logits, deltas, [labels.clamp(max=1)], regression_targets)
        refined_rois = self._decode_boxes(rois, deltas.detach(), size)
        [rois], _, [labels], regression_targets = self.sampler.select_training_samples(
            [refined_rois], targets
        )
        deltas, embeddings = self._run_second_stage(feature_maps, rois, size)
        logits = self.roi_heads.embedding_head.rescaler(embeddings.norm(dim=1, keepdim=True))
        second_losses = fastrcnn_loss(
            functional.pad(logits, (1, 0)), deltas, [labels.clamp(max=1)], regression_targets
        )
        cosines = functional.normalize(embeddings) @ self.lookup_table.T
        oim = functional.cross_entropy(30 * cosines, labels - 1, ignore_index=-1)
        return torch.stack(
            [*losses.values(), first_losses[0], 10 * first_losses[1], *second_losses, oim]
        ).sum()

    def _to_tensor(self, pixels: Any) -> Tensor:
        return torch.tensor(pixels, device=self.lookup_table.device).permute(2, 0, 1) / 255

    def _run_first_stage(self, feature_maps: dict[str, Tensor], rois: Tensor, size: Size) -> Any:
        features = self.roi_heads.box_head(self.pool(feature_maps, [rois], [size]))
        return self.roi_heads.faster_rcnn_predictor(features.amax((2, 3)))

    def _run_second_stage(self, feature_maps: dict[str, Tensor], rois: Tensor, size: Size) -> Any:
        pooled, heads = self.pool(feature_maps, [rois], [size]), self.roi_heads
        res4_features, res5_features = pooled.amax((2, 3)), heads.reid_head(pooled).amax((2, 3))
        projectors = heads.embedding_head.projectors
        embeddings = torch.cat(
            [projectors.feat_res4(res4_features), projectors.feat_res5(res5_features)], 1
        )
        return heads.box_predictor(res5_features), embeddings

    def _decode_boxes(self, rois: Tensor, deltas: Tensor, size: Size) -> Any:
        return ops.clip_boxes_to_image(self.sampler.box_coder.decode(deltas, [rois])[:, 1], size)

    def _postprocess_detections(
        self, rois: Tensor, deltas: Tensor, scores: Tensor, size: Size, iou: float
    ) -> Any:
        boxes = self._decode_boxes(rois, deltas, size)
        keep = ops.remove_small_boxes(boxes, 1e-2)
        keep = keep[scores[keep] > 0.5]
        keep = keep[ops.nms(boxes[keep], scores[keep], iou)]
        return boxes[keep], scores[keep], keep
