"""Generated upright objects, such as signs and tripods, that a detector mistakes for people."""

import cv2
import numpy as np
from numpy.random import Generator

from person_search.data.datasets.coco import AnnotatedImage
from person_search.structures import ImageArray, box_intersection

MAX_OBJECT_COUNT, MAX_LEG_COUNT = 4, 4
HEIGHT_RANGE = 0.1, 0.55  # relative to the image


def add_hard_negatives(image: AnnotatedImage, probability: float, rng: Generator) -> AnnotatedImage:
    """With `probability`, draw a few objects where they cover no annotated box."""
    if rng.random() >= probability:
        return image
    pixels, occupied = image.pixels, np.concatenate([image.boxes, image.ignore_boxes])
    image_height, image_width = pixels.shape[:2]
    for _ in range(rng.integers(1, MAX_OBJECT_COUNT + 1)):
        height = image_height * np.exp(rng.uniform(*np.log(HEIGHT_RANGE)))
        x, y = rng.uniform(0, image_width), rng.uniform(0, image_height - height)
        box = np.array([x - 0.3 * height, y, x + 0.3 * height, y + height], np.float32)
        if not box_intersection(box, occupied).any():
            pixels = _blend_layer(pixels, _draw_object(pixels.copy(), x, y, height, rng), rng)
    return image._replace(pixels=pixels)


def _draw_object(
    canvas: ImageArray, x: float, y: float, height: float, rng: Generator
) -> ImageArray:
    """Draw a rectangle or an ellipse on a pole with legs, from its top centre (`x`, `y`)."""

    def to_point(right: float, down: float) -> tuple[int, int]:
        return int(x + right * height), int(y + down * height)

    color, thickness = _sample_color(rng), max(1, round(height * rng.uniform(0.01, 0.05)))
    joint = to_point(0, rng.uniform(0.08, 0.45))
    leg_count = rng.integers(1, MAX_LEG_COUNT + 1)
    spread = rng.uniform(0.08, 0.28) if leg_count > 1 else 0
    offsets = spread * (np.linspace(-1, 1, leg_count) + rng.normal(0, 0.2, leg_count))
    for end in (to_point(0, 0), *(to_point(offset, rng.uniform(0.88, 1)) for offset in offsets)):
        cv2.line(canvas, joint, end, color, thickness, cv2.LINE_AA)
    radius, depth, color = rng.uniform(0.03, 0.14), rng.uniform(0.06, 0.3), _sample_color(rng)
    if rng.random() < 0.6:
        cv2.rectangle(canvas, to_point(-radius, 0), to_point(radius, depth), color, cv2.FILLED)
    else:
        axes = int(radius * height), int(depth * height / 2)
        cv2.ellipse(canvas, to_point(0, depth / 2), axes, 0, 0, 360, color, cv2.FILLED, cv2.LINE_AA)
    return canvas


def _sample_color(rng: Generator) -> list[float]:
    """Return a colour that is more often dark than light, and grey half of the time."""
    color = 255 * rng.random() ** 2 + rng.normal(0, rng.choice([8, 50]), 3)
    return [float(value) for value in color.clip(0, 255)]


def _blend_layer(pixels: ImageArray, layer: ImageArray, rng: Generator) -> ImageArray:
    """Blur and add noise to what was drawn, so that sharpness does not identify it."""
    mask = (layer != pixels).any(2).astype(np.float32)
    alpha = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.4, 1.2))[..., None]
    noisy = cv2.GaussianBlur(layer, (3, 3), 0) + rng.normal(0, 5, alpha.shape)
    return np.asarray((pixels * (1 - alpha) + noisy * alpha).clip(0, 255), np.uint8)
