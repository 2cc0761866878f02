"""Per-sample transforms of an image and its boxes, which run in the data loader."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from person_search.config.schema import DataConfig
from person_search.media.image import crop_image, resize_image
from person_search.structures import FloatArray, ImageArray, IntArray, box_area, clip_boxes

NO_BOXES = np.zeros((0, 4), np.float32)
MEAN_COLOR = 124, 116, 104  # of ImageNet
MIN_VISIBLE_FRACTION = 0.5  # `Sample.crop` drops a box with less of its area inside
# `random_window` turns a person who is more truncated, or shorter, into an ignore region.
WINDOW_MIN_VISIBLE_FRACTION = 0.35
WINDOW_MIN_PERSON_HEIGHT = 16
ERASE_AREA_RANGE = 0.02, 0.4
ERASE_ASPECT_RANGE = 0.3, 3.33
OCCLUDER_WIDTH_RANGE = 0.15, 0.45  # fractions of the crop's width
INNER_CROP_PROBABILITY = 0.5
MAX_ATTEMPTS = 64


def sample_log_uniform(limits: tuple[float, float], rng: Generator) -> float:
    """Return a factor within `limits`, for which halving is as probable as doubling."""
    return float(np.exp(rng.uniform(*np.log(sorted(limits)))))


class Sample(NamedTuple):
    """An image with annotations that follow it through each geometric transform."""

    pixels: ImageArray  # (H, W, 3)
    boxes: FloatArray  # (N, 4)
    identities: IntArray  # (N,)
    ignore_boxes: FloatArray = NO_BOXES  # (M, 4)
    background_weight: float = 1.0

    def resize(self, height: int, width: int, *, antialias: bool = True) -> Sample:
        scale = np.array([width / self.pixels.shape[1], height / len(self.pixels)] * 2, np.float32)
        return self._replace(
            pixels=resize_image(self.pixels, height, width, average=antialias),
            boxes=self.boxes * scale,
            ignore_boxes=self.ignore_boxes * scale,
        )

    def hflip(self) -> Sample:
        def flip_boxes(boxes: FloatArray) -> FloatArray:
            flipped = boxes.copy()
            flipped[:, [0, 2]] = self.pixels.shape[1] - boxes[:, [2, 0]]
            return flipped

        return self._replace(
            pixels=np.asarray(cv2.flip(self.pixels, 1), np.uint8),
            boxes=flip_boxes(self.boxes),
            ignore_boxes=flip_boxes(self.ignore_boxes),
        )

    def translate_boxes(self, top: int, left: int) -> Sample:
        offset = np.array([left, top] * 2, np.float32)
        return self._replace(boxes=self.boxes + offset, ignore_boxes=self.ignore_boxes + offset)

    def crop(self, top: int, left: int, height: int, width: int) -> Sample:
        """Return a window, shifted and shrunk as needed to lie inside the image."""
        height = min(height, self.pixels.shape[0])
        width = min(width, self.pixels.shape[1])
        top = min(max(top, 0), self.pixels.shape[0] - height)
        left = min(max(left, 0), self.pixels.shape[1] - width)
        translated = self.translate_boxes(-top, -left)
        boxes = clip_boxes(translated.boxes, height, width)
        keep = box_area(boxes) > MIN_VISIBLE_FRACTION * box_area(self.boxes)
        return self._replace(
            pixels=self.pixels[top : top + height, left : left + width],
            boxes=boxes[keep],
            identities=self.identities[keep],
            ignore_boxes=_clip_regions(translated.ignore_boxes, height, width),
        )

    def augment(self, config: DataConfig, rng: Generator) -> Sample:
        """Apply `config.flip` and `config.brightness`. The returned pixels are a copy."""
        sample = self.hflip() if config.flip and rng.random() < 0.5 else self
        gain = sample_log_uniform(config.brightness, rng)
        pixels = np.asarray(cv2.convertScaleAbs(sample.pixels, alpha=gain), np.uint8)
        return sample._replace(pixels=pixels)


def random_window(sample: Sample, size: tuple[int, int], rng: Generator) -> Sample:
    """Crop or pad `sample` to `size` (height, width) at a random offset."""
    height, width = size
    margins = np.subtract(sample.pixels.shape[:2], size)
    top, left = np.rint(rng.random(2) * margins).astype(int).tolist()
    visible = sample.pixels[max(top, 0) : top + height, max(left, 0) : left + width]
    pixels = np.full((*size, 3), MEAN_COLOR, np.uint8)
    pixels[max(-top, 0) :, max(-left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    sample = sample.translate_boxes(-top, -left)
    boxes = clip_boxes(sample.boxes, height, width)
    keep = box_area(boxes) > WINDOW_MIN_VISIBLE_FRACTION * box_area(sample.boxes)
    keep &= boxes[:, 3] - boxes[:, 1] >= WINDOW_MIN_PERSON_HEIGHT
    return sample._replace(
        pixels=pixels,
        boxes=boxes[keep],
        identities=sample.identities[keep],
        ignore_boxes=_clip_regions(np.vstack([sample.ignore_boxes, boxes[~keep]]), height, width),
    )


def augment_crop(crop: ImageArray, config: DataConfig, rng: Generator) -> ImageArray:
    """Return a copy of `crop` (H, W, 3) with flip, brightness, trim, shift and erase applied."""
    crop = Sample(crop, NO_BOXES, np.zeros(0, np.int64)).augment(config, rng).pixels
    if config.trim and rng.random() < INNER_CROP_PROBABILITY:
        crop = _random_inner_crop(crop, config.trim, rng)
    if padding := config.shift:
        top, left = rng.integers(2 * padding + 1, size=2)
        padded = np.pad(crop, ((padding, padding), (padding, padding), (0, 0)))
        crop = padded[top : top + crop.shape[0], left : left + crop.shape[1]].copy()
    if rng.random() < config.erase:
        _random_erase_(crop, rng)
    return crop


def paste_occluder(crop: ImageArray, occluder: ImageArray, rng: Generator) -> ImageArray:
    """Return a copy of `crop` with a strip of `occluder` over its left or right edge."""
    height, width = crop.shape[:2]
    strip_width = max(1, round(width * rng.uniform(*OCCLUDER_WIDTH_RANGE)))
    top = int(rng.integers(height // 4 + 1))
    start = width // 6  # skips the occluder's own background
    direction = rng.choice([-1, 1])
    strip = occluder[: height - top, start : start + strip_width]
    occluded = crop.copy()
    occluded[:, ::direction][top:, -strip_width:] = strip
    return occluded


def _clip_regions(boxes: FloatArray, height: int, width: int) -> FloatArray:
    clipped = clip_boxes(boxes, height, width)
    return clipped[box_area(clipped) > 0]


def _random_inner_crop(crop: ImageArray, max_fraction: float, rng: Generator) -> ImageArray:
    """Imitate a tighter box: remove up to `max_fraction` at each side, and resize back."""
    height, width = crop.shape[:2]
    left, top, right, bottom = rng.uniform(0, max_fraction, 4)
    box = np.array([left, top, 1 - right, 1 - bottom]) * [width, height, width, height]
    return resize_image(crop_image(crop, box), height, width)


def _random_erase_(crop: ImageArray, rng: Generator) -> None:
    """Apply random erasing (Zhong et al., 2020) in place."""
    height, width = crop.shape[:2]
    for _ in range(MAX_ATTEMPTS):
        area = rng.uniform(*ERASE_AREA_RANGE) * height * width
        aspect = sample_log_uniform(ERASE_ASPECT_RANGE, rng)
        rows, columns = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        if rows <= height and columns <= width:
            top, left = rng.integers([height - rows + 1, width - columns + 1])
            crop[top : top + rows, left : left + columns] = MEAN_COLOR
            return
