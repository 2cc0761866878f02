"""Predictors, which run a model on NumPy images and return NumPy results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from person_search.errors import InputError
from person_search.inference.device import Runtime
from person_search.inference.protocols import ImageFeatures, Predictor
from person_search.media.image import crop_image, resize_image
from person_search.models.base import BaseNetwork
from person_search.models.person_search_rcnn import CachedImage, PersonSearchRCNN
from person_search.structures import (
    FloatArray,
    ImageArray,
    People,
    box_area,
    clip_boxes,
    l2_normalize,
)

HISTOGRAM_CROP_SIZE = 96, 32
HISTOGRAM_REGION = np.s_[6:-6, 8:-8]  # of that crop; the rest is mostly background
HISTOGRAM_STRIPES = 6
HSV_BINS = 8, 4, 4


class Detector(ABC):
    """A source of person boxes.

    Attributes:
        fingerprint: A string that changes whenever the boxes would.
        probabilities: Whether the scores are probabilities. Other scores are mapped monotonically
            to between 0.5 and 1, and never weight a similarity.
        weights_path: The model file, if any, of which an index keeps a copy.
    """

    fingerprint: str
    probabilities = True
    weights_path: Path | None = None

    @abstractmethod
    def detect(
        self, frame: ImageArray, path: Path | None, min_score: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return boxes (N, 4) and scores (N,) in any order. Some may be below `min_score`."""


class CropPredictor(ABC):
    """Embeds boxes by cropping them, and has no detector."""

    weighted = euclidean = False

    @abstractmethod
    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        """Return embeddings (N, D), of unit length unless `euclidean` is set."""

    def encode_image(self, frame: ImageArray, path: Path | None = None) -> ImageFeatures:
        return CropImageFeatures(self, frame)


@dataclass(frozen=True)
class CropImageFeatures:
    predictor: CropPredictor
    frame: ImageArray

    def detect(self, min_score: float) -> People:
        raise InputError(
            "This model embeds crops, and cannot find people in frames. Pass `detector` with a "
            "joint model such as default, a YOLO .onnx file, a torchvision or hub detector, a "
            "detections file, hog or ground-truth. To evaluate it on ground truth crops, pass "
            "`crops=True`."
        )

    def embed(self, boxes: FloatArray) -> FloatArray:
        embeddings = self.predictor.embed_crops([crop_image(self.frame, box) for box in boxes])
        return l2_normalize(embeddings) if self.predictor.euclidean else embeddings


class Histogram(CropPredictor):
    """HSV histograms of horizontal stripes: the baseline that a trained model must beat."""

    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        counts = []
        for crop in crops:
            region = resize_image(crop, *HISTOGRAM_CROP_SIZE)[HISTOGRAM_REGION]
            counts += [
                cv2.calcHist([stripe], [0, 1, 2], None, HSV_BINS, [0, 180, 0, 256, 0, 256])
                for stripe in np.split(cv2.cvtColor(region, cv2.COLOR_RGB2HSV), HISTOGRAM_STRIPES)
            ]
        # The cosine similarity of the counts' square roots is the Bhattacharyya coefficient.
        roots = np.sqrt(np.array(counts, np.float32))
        return l2_normalize(roots.reshape(len(crops), HISTOGRAM_STRIPES * int(np.prod(HSV_BINS))))


class ReIDPredictor(CropPredictor):
    """Runs a network on crops. It puts the network in evaluation mode on the runtime's device."""

    def __init__(self, network: BaseNetwork, runtime: Runtime) -> None:
        runtime.move_to_device(network.eval())
        self.network = network
        self.runtime = runtime
        self.euclidean = network.is_euclidean

    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        embeddings: torch.Tensor = self.run_network(crops=[*map(_to_tensor, crops)])
        return embeddings.numpy(force=True)

    @torch.inference_mode()
    def run_network(self, *args: Any, **kwargs: Any) -> Any:
        with self.runtime.autocast():
            return self.network(*args, **kwargs)


class JointPredictor(ReIDPredictor):
    """Runs a network that both detects and embeds."""

    network: PersonSearchRCNN

    def __init__(self, network: PersonSearchRCNN, runtime: Runtime) -> None:
        super().__init__(network, runtime)
        self.weighted = network.config.confidence_weighting

    def encode_image(self, frame: ImageArray, path: Path | None = None) -> JointImageFeatures:
        return JointImageFeatures(self, CachedImage(_to_tensor(frame)))


@dataclass(frozen=True)
class JointImageFeatures:
    """One image for a joint network. `options` are keyword arguments of the network's `forward`."""

    predictor: JointPredictor
    image: CachedImage

    def detect(self, min_score: float, **options: Any) -> People:
        return People(**self._run(score_threshold=min_score, **options))

    def detect_boxes(self, min_score: float, **options: Any) -> tuple[FloatArray, FloatArray]:
        """Return boxes (N, 4) and descending scores (N,), without computing embeddings."""
        output = self._run(score_threshold=min_score, embed=False, **options)
        return output["boxes"], output["scores"]

    def embed(self, boxes: FloatArray, **options: Any) -> FloatArray:
        return self._run(boxes=[torch.tensor(np.array(boxes))], **options)["embeddings"]

    def _run(self, **options: Any) -> dict[str, FloatArray]:
        [output] = self.predictor.run_network([self.image], **options)
        return {name: tensor.numpy(force=True) for name, tensor in output.items()}


class JointDetector(Detector):
    """A joint network, used only for its boxes."""

    def __init__(
        self, predictor: JointPredictor, fingerprint: str = "", weights_path: Path | None = None
    ) -> None:
        self.predictor = predictor
        self.fingerprint = fingerprint
        self.weights_path = weights_path

    def detect(
        self, frame: ImageArray, path: Path | None, min_score: float
    ) -> tuple[FloatArray, FloatArray]:
        return self.predictor.encode_image(frame).detect_boxes(min_score)


class TwoStepPredictor:
    """Any detector, followed by any embedder."""

    def __init__(self, detector: Detector, embedder: Predictor) -> None:
        self.detector = detector
        self.embedder = embedder
        self.weighted = embedder.weighted
        self.euclidean = embedder.euclidean

    def encode_image(self, frame: ImageArray, path: Path | None = None) -> ImageFeatures:
        return TwoStepImageFeatures(self.detector, self.embedder.encode_image(frame), frame, path)

    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        return self.embedder.embed_crops(crops)


@dataclass(frozen=True)
class TwoStepImageFeatures:
    detector: Detector
    features: ImageFeatures
    frame: ImageArray
    path: Path | None

    def detect(self, min_score: float) -> People:
        boxes, scores = self.detector.detect(self.frame, self.path, min_score)
        boxes = clip_boxes(boxes, *self.frame.shape[:2])
        order = np.argsort(-scores, kind="stable")
        keep = order[(scores[order] >= min_score) & (box_area(boxes[order]) >= 1)]
        return People(boxes[keep], scores[keep], self.embed(boxes[keep]))

    def embed(self, boxes: FloatArray) -> FloatArray:
        return self.features.embed(boxes)


def build_predictor(network: BaseNetwork, runtime: Runtime) -> ReIDPredictor:
    if isinstance(network, PersonSearchRCNN):
        return JointPredictor(network, runtime)
    return ReIDPredictor(network, runtime)


def _to_tensor(image: ImageArray) -> torch.Tensor:
    """Return `image` (H, W, 3) as (3, H, W), copying it only if torch cannot share its memory."""
    return torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
