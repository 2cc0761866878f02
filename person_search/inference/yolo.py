"""Detectors that Ultralytics' tools exported to ONNX."""

import ast
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_convert, nms

from person_search.data.datasets.parsing import find_person_ids
from person_search.errors import InputError
from person_search.inference.onnx_graph import OnnxGraph
from person_search.inference.predictor import Detector
from person_search.media.image import resize_image
from person_search.structures import FloatArray, ImageArray

TASKS = "detect", "segment", "pose"  # those whose outputs begin with axis-aligned boxes
PADDING_VALUE = 114
NMS_IOU_THRESHOLD = 0.5
MAX_DETECTIONS = 1000
YOLOV5_IMAGE_SIZE = "[640, 640]"  # its metadata has no imgsz


class YoloDetector(Detector):
    """A YOLO graph, whose layout and class names are read from its metadata."""

    def __init__(self, path: Path) -> None:
        self.graph = OnnxGraph(path)
        self.fingerprint, self.weights_path = self.graph.fingerprint, path
        metadata = self.graph.metadata
        if "names" not in metadata:
            raise InputError(
                f"{path} has no class names in its metadata, so it is not an Ultralytics YOLO "
                "export. Pass an embedder as `model`."
            )
        self._task = metadata.get("task")  # the YOLOv5 repository writes none
        if self._task not in (None, *TASKS) or metadata.get("head") == "RTDETRDecoder":
            raise InputError(
                f"Expected {path} to be a YOLO model for one of the tasks {', '.join(TASKS)}, got "
                f"task {self._task} with head {metadata.get('head')}."
            )
        try:
            names = ast.literal_eval(metadata["names"])
            self.class_names = names if isinstance(names, dict) else dict(enumerate(names))
            self._person_ids = [int(id_) for id_ in find_person_ids(self.class_names)]
            height, width = self.graph.image_size or ast.literal_eval(
                metadata.get("imgsz", YOLOV5_IMAGE_SIZE)
            )
            self.image_size = int(height), int(width)
            self._stride = max(1, int(metadata.get("stride", 32)))
            has_nms = ast.literal_eval(metadata.get("args", "{}")).get("nms")
        except (ValueError, TypeError, SyntaxError, AttributeError) as error:
            raise InputError(f"Cannot use the metadata of {path}: {error}.") from error
        self._is_end_to_end = bool(has_nms) or metadata.get("end2end") == "True"

    def detect(
        self, frame: ImageArray, path: Path | None, min_score: float
    ) -> tuple[FloatArray, FloatArray]:
        image, offset, scale = self._letterbox(frame)
        [output] = self.graph(image.transpose(2, 0, 1)[None] / np.float32(255))
        boxes, scores = self._decode(output, min_score)
        return (boxes - np.tile(offset, 2)) / np.tile(scale, 2), scores

    def _letterbox(self, frame: ImageArray) -> tuple[ImageArray, FloatArray, FloatArray]:
        """Return `frame` scaled to fit and centred, with its offset and scale as (x, y)."""
        size, target_size = np.array(frame.shape[:2]), np.array(self.image_size)
        new_size = (size * (target_size / size).min()).round().astype(int).clip(min=1)
        padding = target_size - new_size
        if self.graph.image_size is None:  # a dynamic graph needs only a multiple of the stride
            padding %= self._stride
        before = padding // 2
        image = np.pad(
            resize_image(frame, *new_size.tolist(), average=False),
            [*zip(before, padding - before, strict=True), (0, 0)],
            constant_values=PADDING_VALUE,
        )
        return image, before[::-1].astype(np.float32), (new_size / size)[::-1].astype(np.float32)

    def _decode(self, output: FloatArray, min_score: float) -> tuple[FloatArray, FloatArray]:
        """Return the people in one image's output, in the pixels of the graph's input.

        Its layout is one of these. Mask coefficients or keypoints may follow the listed values.

        - (K, 6), after NMS or from an NMS-free head: x1, y1, x2, y2, score, class.
        - (4 + C, anchors): centre x, centre y, width, height, and the score of each class.
        - (anchors, 5 + C) from YOLOv5, which has an objectness before the class scores.
        """
        class_count = len(self.class_names)
        row_count, column_count = output.shape if output.ndim == 2 else (0, 0)
        # Early exports of NMS-free heads are not marked in the metadata.
        if self._task and (column_count == 6 or (self._is_end_to_end and column_count > 6)):
            rows = output[np.isin(output[:, 5], self._person_ids) & (output[:, 4] > 0)]
            return rows[:, :4], rows[:, 4]
        extra_count = row_count - 4 - class_count
        if self._task and (extra_count == 0 or (self._task != "detect" and extra_count > 0)):
            boxes, class_scores = output[:4].T, output[4 : 4 + class_count].T
        elif not self._task and row_count > column_count >= 5 + class_count:
            boxes, class_scores = output[:, :4], output[:, 4:5] * output[:, 5 : 5 + class_count]
        else:
            raise InputError(
                f"The output of {self.graph.path} has shape {output.shape} for each image, which "
                f"is not a YOLO layout for {class_count} classes."
            )
        scores = class_scores.max(1)
        is_candidate = (scores >= min_score) & np.isin(class_scores.argmax(1), self._person_ids)
        corners = box_convert(torch.from_numpy(boxes[is_candidate]), "cxcywh", "xyxy")
        person_scores = torch.from_numpy(scores[is_candidate])
        keep = nms(corners, person_scores, NMS_IOU_THRESHOLD)[:MAX_DETECTIONS]
        return corners[keep].numpy(), person_scores[keep].numpy()
