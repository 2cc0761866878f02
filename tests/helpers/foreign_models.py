"""Small networks with the input and output layouts of other libraries' ONNX exports."""

import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CROP_SIZE = 32, 16
CLASS_NAMES = {0: "kite", 1: "person", 2: "car"}
YOLO_SIZE = 96, 128
MAX_DETECTIONS = 20


class Embedder(nn.Module):
    """With `normalizes`, it takes RGB from 0 to 255 as fast-reid's models do."""

    def __init__(self, seed=0, normalizes=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.conv = nn.Conv2d(3, 16, 3)
        self.normalizes = normalizes

    def forward(self, images):
        if self.normalizes:
            mean, std = (torch.tensor(x).view(3, 1, 1) for x in (IMAGENET_MEAN, IMAGENET_STD))
            images = (images / 255 - mean) / std
        features = self.conv(images).relu()
        halves = features[:, :, :15].mean((2, 3)), features[:, :, 15:].mean((2, 3))
        return torch.cat(halves, 1)


class BlockYolo(nn.Module):
    """Detects the red area of an image as a person, and the blue area as a car.

    The person has a second, shifted anchor that NMS must remove, and the car a lower person score.
    """

    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, images):
        red, blue = (_bound_mask((images[:, channel] > 0.7).float()) for channel in (0, 2))
        boxes = torch.stack([red, red + 1, blue], 1)
        is_found = (boxes[..., 2] > boxes[..., 0]).float()[..., None]
        scores = is_found * torch.tensor([[0.1, 0.9, 0], [0, 0.8, 0], [0, 0.6, 0.7]])
        if self.layout == "nms":
            best_scores, labels = scores[0].max(1)
            rows = torch.cat([boxes[0], best_scores[:, None], labels[:, None].float()], 1)
            rows = rows[batched_nms(boxes[0], best_scores, labels, 0.5)]
            return torch.cat([rows, torch.zeros(MAX_DETECTIONS, 6)])[None, :MAX_DETECTIONS]
        centres = box_convert(boxes, "xyxy", "cxcywh")
        columns = {
            "detect": [centres, scores],
            "pose": [centres, scores, 50 * scores],
            "yolov5": [centres, 0.95 * is_found, scores / 0.95],
        }[self.layout]
        anchors = functional.pad(torch.cat(columns, 2), (0, 0, 0, MAX_DETECTIONS))
        return anchors if self.layout == "yolov5" else anchors.transpose(1, 2)


def _bound_mask(masks):
    """Return the corners (N, 4) around the ones in `masks` (N, H, W)."""
    occupied = masks.amax(1), masks.amax(2)
    starts = [(line.cumsum(1) == 0).float().sum(1) for line in occupied]
    ends = [start + line.sum(1) for start, line in zip(starts, occupied, strict=True)]
    return torch.stack(starts + ends, 1)


def export_graph(path, module, shape, dynamic_axes=(), metadata=None, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.ones(shape, dtype=dtype),),
            path,
            input_names=["images"],
            dynamic_axes={"images": {axis: f"axis{axis}" for axis in dynamic_axes}},
            dynamo=False,
        )
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(graph, path)
    return path


def export_embedder(path, module=None, batch_size=1, dynamic_axes=(0,)):
    return export_graph(path, module or Embedder(), (batch_size, 3, *CROP_SIZE), dynamic_axes)


def export_yolo(path, layout="detect", batch_size=1, dynamic_axes=(), **overrides):
    metadata = {"stride": 32, "names": CLASS_NAMES}
    if layout != "yolov5":
        task = "pose" if layout == "pose" else "detect"
        metadata |= {"task": task, "imgsz": list(YOLO_SIZE), "args": {"nms": layout == "nms"}}
    shape = batch_size, 3, *YOLO_SIZE
    return export_graph(path, BlockYolo(layout), shape, dynamic_axes, metadata | overrides)
