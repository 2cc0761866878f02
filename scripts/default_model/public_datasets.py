"""Readers for the public datasets of the `small` and ViT recipes, and for validation."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from person_search.data.datasets.base import xywh_to_xyxy
from person_search.data.datasets.coco import AnnotatedImage
from person_search.media.image import crop_image, read_image
from person_search.structures import UNLABELLED, BoolArray, FloatArray, ImageArray

COCO_CROWD_MIN_BOXES = 12  # COCO adds a crowd region only after about this many people
# Weights of the negative anchors and RoIs, in datasets that leave some people unlabelled.
SPARSE_BACKGROUND_WEIGHT, PARTIAL_BACKGROUND_WEIGHT = 0.15, 0.3


class Crop(NamedTuple):
    pixels: ImageArray
    identity: Hashable
    camera: int  # the frame number in a single-camera sequence


def make_unlabelled_image(
    pixels: ImageArray,
    boxes: FloatArray,
    is_ignored: BoolArray | None = None,
    background_weight: float = 1,
) -> AnnotatedImage:
    """Return a detection sample. `is_ignored` (N,) marks the ignore regions among `boxes`."""
    is_ignored = np.zeros(len(boxes), np.bool_) if is_ignored is None else is_ignored
    identities = np.full((~is_ignored).sum(), UNLABELLED)
    return AnnotatedImage(
        pixels, boxes[~is_ignored], identities, boxes[is_ignored], background_weight
    )


def read_named_crops(
    paths: Iterable[Path], parse_name: Callable[[Path], tuple[Hashable, int]]
) -> Iterator[Crop]:
    return (Crop(read_image(path), *parse_name(path)) for path in sorted(paths))


def read_market(root: Path) -> Iterator[Crop]:
    paths = root.glob("bounding_box_train/*.jpg")
    return read_named_crops(paths, lambda path: (path.name[:4], int(path.name[6])))


def read_cuhk03(root: Path) -> Iterator[Crop]:
    return read_named_crops(
        root.glob("labeled/*/*.jpg"),
        lambda path: ((path.parent.name, path.name[:4]), int(path.stem[-1]) // 5),
    )


def read_cuhk01(root: Path) -> Iterator[Crop]:
    paths = root.glob("*.png")
    return read_named_crops(paths, lambda path: (path.name[:4], int(path.stem[4:]) // 3))


def read_viper(root: Path) -> Iterator[Crop]:
    paths = root.glob("cam_*/*.bmp")
    return read_named_crops(paths, lambda path: (path.name[:3], int(path.parent.name == "cam_b")))


def read_coco(root: Path) -> Iterator[AnnotatedImage]:
    """Read person boxes in YOLO text, which lists a crowd region last and does not flag it."""
    for path in sorted(root.glob("images/*.jpg")):
        pixels = read_image(path)
        rows = np.loadtxt(root / "labels" / f"{path.stem}.txt", np.float32, ndmin=2)
        xywh = rows[:, 1:] * np.tile(pixels.shape[1::-1], 2)
        xywh[:, :2] -= xywh[:, 2:] / 2
        is_crowd = np.zeros(len(rows), np.bool_)
        is_crowd[-1] = len(rows) >= COCO_CROWD_MIN_BOXES
        yield make_unlabelled_image(pixels, xywh_to_xyxy(xywh), is_crowd)


def read_inria(root: Path) -> Iterator[AnnotatedImage]:
    for path in sorted(root.glob("T*/pos/*.png")):
        text = (path.parents[1] / "annotations" / f"{path.stem}.txt").read_text("latin-1")
        corners = re.findall(r"\((\d+), (\d+)\) - \((\d+), (\d+)\)", text)
        boxes = np.array(corners, np.float32).reshape(-1, 4)
        yield make_unlabelled_image(read_image(path), boxes, None, SPARSE_BACKGROUND_WEIGHT)


def read_inria_negatives(root: Path) -> Iterator[AnnotatedImage]:
    for path in sorted(root.glob("T*/neg/*")):
        yield make_unlabelled_image(read_image(path), np.zeros((0, 4), np.float32))


def read_penn_fudan(root: Path) -> Iterator[AnnotatedImage]:
    for path in sorted(root.glob("PNGImages/*.png")):
        mask = np.array(Image.open(root / "PedMasks" / f"{path.stem}_mask.png"))
        corners = [Image.fromarray(mask == value).getbbox() for value in np.unique(mask)[1:]]
        boxes = np.array(corners, np.float32)
        yield make_unlabelled_image(read_image(path), boxes, None, PARTIAL_BACKGROUND_WEIGHT)


def crop_labelled_people(images: Iterable[AnnotatedImage]) -> Iterator[Crop]:
    for image in images:
        for box, identity in zip(image.boxes, image.identities.tolist(), strict=True):
            if identity != UNLABELLED:
                yield Crop(crop_image(image.pixels, box), identity, 0)
