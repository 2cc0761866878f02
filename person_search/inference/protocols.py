"""The interface through which search, evaluation and the studies use a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from person_search.structures import FloatArray, ImageArray, People


class ImageFeatures(Protocol):
    """One image. Its methods share whatever the model has already computed on it."""

    def detect(self, min_score: float) -> People:
        """Return the detections that score at least `min_score`, in descending order of score."""

    def embed(self, boxes: FloatArray) -> FloatArray:
        """Return unit embeddings (N, D) of `boxes` (N, 4), without running detection."""


class Predictor(Protocol):
    weighted: bool  # whether a gallery similarity is multiplied by the detection's score
    euclidean: bool  # whether crop embeddings are compared by distance rather than by cosine

    def encode_image(self, frame: ImageArray, path: Path | None = None) -> ImageFeatures:
        """Prepare `frame`. Precomputed detections are looked up by its file's `path`."""

    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        """Return embeddings (N, D) of images of any size that each show one person."""
