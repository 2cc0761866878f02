"""Record types and box operations. Boxes are x1, y1, x2, y2 in source pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from person_search.errors import InputError

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
ImageArray = NDArray[np.uint8]  # (H, W, 3), RGB
Box = tuple[float, float, float, float]

UNLABELLED = -1  # identity of a person without an identity annotation
# Further labels of training RoIs.
IGNORE_LABEL = -2  # a person whose RoI is too poorly localised for the identity loss
BACKGROUND = -3
# Cropping clips a box to its image, so this selects a whole image without reading its size.
FULL_IMAGE_BOX = np.array([[0, 0, 2**16, 2**16]], np.float32)


class IgnoreKind(IntEnum):
    """What an ignore region contains, which decides how detections are matched to it."""

    CROWD = 0  # any number of people (COCO's iscrowd)
    DISTRACTOR = 1  # one person-like object, such as a reflection (MOTChallenge)
    HIDDEN = 2  # one person who is not a target, such as a fully occluded one


def _check_shape(name: str, array: NDArray[Any], *shape: int | None) -> None:
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"Expected '{name}' to have shape ({sizes}), got {array.shape}.")


def _convert_field(record: object, name: str, dtype: DTypeLike) -> NDArray[Any]:
    """Replace a frozen record's field by an array of `dtype` unless it is an array; return it."""
    value = getattr(record, name)
    try:
        array = value if isinstance(value, np.ndarray) else np.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected '{name}' to be an array of numbers: {error}.") from error
    object.__setattr__(record, name, array)
    return array


@dataclass(frozen=True, eq=False)
class People:
    """Detected people: `boxes` (N, 4), `scores` (N,) and `embeddings` (N, D)."""

    boxes: FloatArray
    scores: FloatArray
    embeddings: FloatArray

    def __post_init__(self) -> None:
        _check_shape("boxes", _convert_field(self, "boxes", np.float32), None, 4)
        _check_shape("scores", _convert_field(self, "scores", np.float32), len(self))
        _check_shape("embeddings", _convert_field(self, "embeddings", np.float32), len(self), None)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: slice | IntArray | BoolArray) -> Self:
        return type(self)(self.boxes[rows], self.scores[rows], self.embeddings[rows])

    def weighted(self) -> Self:
        """Return a copy with each embedding multiplied by its detection score."""
        return type(self)(self.boxes, self.scores, self.embeddings * self.scores[:, None])


@dataclass(frozen=True, eq=False)
class Scene:
    """An annotated image.

    Attributes:
        name: The image's name, unique within its dataset.
        path: The image file.
        boxes: Ground-truth person boxes (N, 4).
        identities: Their identities (N,). -1 marks an unlabelled person.
        camera: The camera's name, if known.
        image_id: The image's id in a COCO file.
        categories: That file's category names by id, which detections files refer to.
        ignore_boxes: Regions (K, 4) that are neither people nor background.
        ignore_kinds: The `IgnoreKind` (K,) of each region. By default they are crowds.
        background_weight: Loss weight of the image's negatives; below 1 if people may be missing
            from `boxes`.
        dataset_index: Position of the image's dataset among those concatenated for training.
    """

    name: str
    path: Path
    boxes: FloatArray
    identities: IntArray
    camera: str | None = None
    image_id: int | str | None = None
    categories: Mapping[Any, object] = field(default_factory=dict)
    ignore_boxes: FloatArray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    ignore_kinds: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    background_weight: float = 1
    dataset_index: int = 0

    def __post_init__(self) -> None:
        for name in ("boxes", "ignore_boxes"):
            boxes = _convert_field(self, name, np.float32)
            object.__setattr__(self, name, boxes if boxes.size else boxes.reshape(0, 4))
            _check_shape(name, getattr(self, name), None, 4)
        if not len(self.ignore_kinds):
            kinds = np.full(len(self.ignore_boxes), IgnoreKind.CROWD)
            object.__setattr__(self, "ignore_kinds", kinds)
        for name, boxes in (("identities", self.boxes), ("ignore_kinds", self.ignore_boxes)):
            _check_shape(name, _convert_field(self, name, np.int64), len(boxes))
        if not 0 <= self.background_weight < np.inf:
            raise InputError(
                f"Expected background_weight >= 0 for {self.name}, got {self.background_weight}."
            )

    @property
    def is_crop(self) -> bool:
        return np.array_equal(self.boxes, FULL_IMAGE_BOX)


@dataclass(frozen=True, eq=False)
class Query:
    """A query person: their `box` (4,) in the test scene with index `frame`."""

    frame: int
    box: FloatArray
    identity: int

    def __post_init__(self) -> None:
        _check_shape("box", _convert_field(self, "box", np.float32), 4)


@dataclass(frozen=True, eq=False)
class Trial:
    """One query against its gallery.

    `query` indexes the dataset's queries and `gallery` (G,) its test scenes, each at most once.
    `targets` maps each gallery frame that contains the person to their ground-truth box.
    `positives` is their count, except that CUHK-SYSU counts a frame twice when it lists it twice.
    """

    query: int
    gallery: IntArray
    targets: dict[int, FloatArray]
    positives: int


@dataclass(frozen=True)
class Match:
    """A search result. `similarity` is to the query, and `score` is the detection score.

    In a video it is a tracklet from `start` to `end`, and the other fields describe its best frame,
    at `time`. `likely` is whether `similarity` reaches the match threshold, or None without one.
    `stale` is "changed", "missing" or "outdated" if an index no longer agrees with the source file.
    """

    source: str
    time: float | None
    box: Box
    similarity: float
    score: float
    start: float | None = None
    end: float | None = None
    likely: bool | None = None
    stale: str | None = None


def box_intersection(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the intersection areas of boxes (..., 4), which broadcast against each other."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    return np.asarray((bottom_right - top_left).clip(min=0).prod(-1))


def box_iou(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the IoU of boxes (..., 4), which broadcast against each other."""
    intersection = box_intersection(first, second)
    union = box_area(first) + box_area(second) - intersection
    return np.asarray(intersection / union.clip(min=1e-9))


def box_area(boxes: FloatArray) -> FloatArray:
    """Return the areas of boxes (..., 4); zero for a degenerate box."""
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1))


def l2_normalize(vectors: FloatArray) -> FloatArray:
    """Scale vectors (..., D) to unit length. A zero vector is unchanged."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))


def clip_boxes(boxes: FloatArray, height: int, width: int) -> FloatArray:
    """Clip boxes (..., 4) to an image of the given size."""
    return boxes.clip(0, np.array([width, height, width, height], boxes.dtype))
