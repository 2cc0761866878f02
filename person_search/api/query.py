"""Selecting and embedding the person in a query image."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from person_search.config.options import MIN_SCORE
from person_search.errors import InputError
from person_search.inference.protocols import ImageFeatures, Predictor
from person_search.media.frame_source import read_frame
from person_search.media.image import ImageSource, crop_image, get_image_path
from person_search.structures import FloatArray, People, box_area, box_iou, clip_boxes, l2_normalize
from person_search.utils.logging import format_box
from person_search.visualization.drawing import resize_to_height

# The IoU with the whole image at which a given box, or a detected one, makes the image a crop.
MIN_CROP_IOU = 0.85
MIN_DETECTED_CROP_IOU = 0.6
# No camera's frame has a larger ratio of height to width, or a smaller width in pixels.
MAX_FRAME_ASPECT_RATIO = 2.3
MIN_FRAME_WIDTH = 240
MIN_CROP_ASPECT_RATIO = 1.6
PADDED_CROP_HEIGHT = 160


class Example(NamedTuple):
    """A further view of the query's person.

    Attributes:
        picture: An image or a video.
        box: The person's corners (x1, y1, x2, y2), in pixels.
        time: The frame's time in seconds, if `picture` is a video.
    """

    picture: ImageSource
    box: Sequence[float]
    time: float | None = None


class QueryImage:
    """A query's frame, whose features and detections are computed at most once.

    Args:
        predictor: Detects and embeds people.
        source: An image or a video.
        time: The frame's time in seconds, if `source` is a video.
        min_score: The score threshold of `people`.
    """

    def __init__(
        self,
        predictor: Predictor,
        source: ImageSource,
        time: float | None,
        min_score: float = MIN_SCORE,
    ) -> None:
        self.pixels = read_frame(source, time)
        self._predictor = predictor
        self._path = get_image_path(source)
        self._min_score = min_score
        self._full_box = np.array([0, 0, *self.pixels.shape[1::-1]], np.float32)

    @cached_property
    def _features(self) -> ImageFeatures:
        return self._predictor.encode_image(self.pixels, self._path)

    @cached_property
    def _detections(self) -> People:
        return self._features.detect(min(self._min_score, MIN_SCORE))

    @property
    def people(self) -> People:
        """The detections whose score is at least `min_score`."""
        return self._detections[self._detections.scores >= self._min_score]

    def embed(self, boxes: Sequence[Sequence[float] | FloatArray] | FloatArray) -> FloatArray:
        """Return unit embeddings (N, D) of `boxes` (N, 4).

        A box that covers the image is embedded as a crop, since no frame's scale would suit it.
        """
        clipped = np.reshape([self.validate_box(box) for box in boxes], (-1, 4))
        is_crop = box_iou(clipped, self._full_box) >= MIN_CROP_IOU
        if not is_crop.any():
            return self._features.embed(clipped)
        crops = [crop_image(self.pixels, box) for box in clipped]
        embeddings = l2_normalize(self._predictor.embed_crops(crops))
        if is_crop.all():
            return embeddings
        return np.where(is_crop[:, None], embeddings, self._features.embed(clipped))

    def validate_box(self, box: Sequence[float] | FloatArray) -> FloatArray:
        """Return `box` clipped to the frame. Up to half of it may lie outside."""
        try:
            corners = np.asarray(box, np.float32)
        except TypeError, ValueError:
            raise InputError(f"Expected `box` to be four numbers, got {box!r}.") from None
        argument = "`box=" + ",".join(f"{coordinate:g}" for coordinate in corners.flat) + "`"
        if corners.shape != (4,) or not np.isfinite(corners).all():
            raise InputError(f"Expected four numbers X1,Y1,X2,Y2 in pixels, got {argument}.")
        if (corners[2:] - corners[:2] < 1).any():
            raise InputError(
                f"{argument} is empty. Expected corners X1,Y1,X2,Y2 in pixels with X2 > X1 and "
                "Y2 > Y1, not a width and height."
            )
        height, width = self.pixels.shape[:2]
        clipped = clip_boxes(corners, height, width)
        if box_area(clipped) < box_area(corners) / 2:
            raise InputError(
                f"{argument} lies {'mostly ' if box_area(clipped) else ''}outside the frame, which "
                f"is {width} wide and {height} high. Expected X1,Y1,X2,Y2 in that frame's pixels."
            )
        return clipped

    def select_person(self, person: int | None) -> FloatArray:
        """Return the box of detection number `person`, from 1, or of the only person."""
        if person is None and self._is_crop():
            return self._full_box
        boxes = self._detections.boxes[self._detections.scores >= MIN_SCORE]
        if not len(boxes):
            raise InputError(
                "Found nobody in the query. Mark the person with `box`. The whole image is "
                f"`box={format_box(self._full_box)}`."
            )
        number = 1 if person is None and len(boxes) == 1 else person
        if number is None or not 1 <= number <= len(boxes):
            choices = "; ".join(f"{row} at {format_box(box)}" for row, box in enumerate(boxes, 1))
            prefix = "" if person is None else f"There is no `person={person}`. "
            raise InputError(
                f"{prefix}Choose one of the query's people with `person` or `box`: {choices}."
            )
        return np.asarray(boxes[number - 1])

    def _is_crop(self) -> bool:
        """Return whether one person fills the image."""
        height, width = self.pixels.shape[:2]
        is_narrow = height > MIN_CROP_ASPECT_RATIO * width and width < MIN_FRAME_WIDTH
        if is_narrow or height > MAX_FRAME_ASPECT_RATIO * width:
            return True
        if height < width:
            return False
        # Detectors are not trained on people who fill the frame, so the image is padded.
        resized = resize_to_height(self.pixels, PADDED_CROP_HEIGHT)
        padding = PADDED_CROP_HEIGHT, PADDED_CROP_HEIGHT
        padded = np.pad(resized, (padding, padding, (0, 0)), constant_values=128)
        image_box = PADDED_CROP_HEIGHT + np.array([0, 0, *resized.shape[1::-1]], np.float32)
        with suppress(InputError):  # precomputed detections do not cover a new image
            boxes = self._predictor.encode_image(padded).detect(MIN_SCORE).boxes
            return bool((box_iou(boxes, image_box) >= MIN_DETECTED_CROP_IOU).any())
        return False
