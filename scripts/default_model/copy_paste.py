"""Copy-paste augmentation: segmented people pasted into other images."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from default_model.source_datasets import compute_coverage
from person_search.data.transforms import Sample, sample_log_uniform
from person_search.media.image import crop_image, resize_image
from person_search.structures import UNLABELLED, BoolArray, FloatArray, ImageArray

HEIGHT_RANGE = 40, 150  # pixels
CROP_SIZE = 128, 52  # of a Market-1501 crop at its original aspect ratio
CROP_BOX = 4, 2, 48, 126  # the typical box of the person in it
PERSON_ATTEMPTS, DISTRACTOR_ATTEMPTS = 8, 4  # in each image
MAX_OCCLUSION = 0.45
MARGIN = 12  # pixels of new background around a cutout


class Cutout(NamedTuple):
    pixels: ImageArray  # (H, W, 3)
    alpha: FloatArray  # (H, W)
    box: Sequence[float]


def extract_cutouts(sample: Sample, masks: Sequence[BoolArray]) -> list[Cutout]:
    """Return the people in `sample` who are tall and overlap nobody."""
    is_usable = compute_coverage(sample.boxes, sample.boxes).sum(1) < 1.1
    is_usable &= sample.boxes[:, 3] - sample.boxes[:, 1] >= HEIGHT_RANGE[1]
    return [
        Cutout(pixels, crop_image(mask.astype(np.uint8), box) * 1.0, (0, 0, *pixels.shape[1::-1]))
        for box, mask, keep in zip(sample.boxes, masks, is_usable, strict=True)
        if keep
        for pixels in [crop_image(sample.pixels, box)]
    ]


def feather_crop(crop: ImageArray) -> Cutout:
    """Return a cutout whose alpha falls to zero at the edges, since a crop has no mask."""
    y, x = (np.abs(np.linspace(-1, 1, side)) for side in CROP_SIZE)
    alpha = (4 * (1 - y[:, None] ** 12 - x**2.5)).clip(0, 1) * (1 - x**4)
    return Cutout(resize_image(crop, *CROP_SIZE), alpha, CROP_BOX)


def paste_people(
    scene: Sample, people: Sequence[Cutout], backgrounds: Sequence[Sample], rng: Generator
) -> Sample:
    """Paste `people`, and patches of `backgrounds` so that a seam does not indicate a person."""
    canvas, boxes = scene.pixels.copy(), scene.boxes
    for attempt in range(DISTRACTOR_ATTEMPTS + PERSON_ATTEMPTS):
        if attempt < DISTRACTOR_ATTEMPTS:
            top, left = rng.integers(250, size=2).tolist()
            cutout = feather_crop(_choose_item(backgrounds, rng).crop(top, left, *CROP_SIZE).pixels)
        else:
            cutout = _choose_item(people, rng)
        height = min(round(sample_log_uniform(HEIGHT_RANGE, rng)), len(canvas) - 1)
        scale = height / len(cutout.pixels)
        width = min(max(1, round(scale * cutout.pixels.shape[1])), canvas.shape[1] - 1)
        top, left = rng.integers([len(canvas) - height, canvas.shape[1] - width]).tolist()
        box = scale * np.array([cutout.box], np.float32) + [left, top, left, top]
        if compute_coverage(boxes, box).max(initial=0) > MAX_OCCLUSION:
            continue
        if attempt >= DISTRACTOR_ATTEMPTS:
            boxes = np.concatenate([boxes, box])
        _paste(cutout, canvas[top : top + height, left : left + width])
    return Sample(canvas, boxes, np.full(len(boxes), UNLABELLED))


def replace_background(
    person: Cutout, identity: int, scenes: Sequence[Sample], rng: Generator
) -> Sample:
    """Return a new view of `person`, at a random size on a patch of one of `scenes`."""
    height = round(sample_log_uniform((70, 140), rng))
    width = round(height * person.pixels.shape[1] / len(person.pixels))
    top, left = rng.integers(384, size=2).tolist()
    size = height + 2 * MARGIN, width + 2 * MARGIN
    canvas = resize_image(_choose_item(scenes, rng).crop(top, left, *size).pixels, *size)
    _paste(person, canvas[MARGIN:-MARGIN, MARGIN:-MARGIN])
    box = MARGIN + np.array([[0, 0, width, height]], np.float32)
    return Sample(canvas, box, np.array([identity]))


def _paste(cutout: Cutout, region: ImageArray) -> None:
    height, width = region.shape[:2]
    alpha = cv2.resize(cutout.alpha, (width, height), interpolation=cv2.INTER_AREA)[..., None]
    region[:] = alpha * resize_image(cutout.pixels, height, width) + (1 - alpha) * region


def _choose_item[T](items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]
