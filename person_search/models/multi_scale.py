"""Detection in frames of any size, on an image pyramid whose large levels are tiled."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import nms

from person_search.config.schema import FrameConfig, JointConfig
from person_search.models.transform import ImageTransform, get_box_scale

LEVEL_RATIO = 4  # between the scales of consecutive levels
ANCHOR_MARGIN = 1.15  # the minimum reliably detected height, over the smallest anchor's height
# Relative to `frames.short_side`, which bounds the height of people in training.
LAST_LEVEL_HEIGHT = 1.3  # a level that is taller may hold people who need a coarser one
SHARED_HEIGHTS = 0.6, 0.85  # people in this range are detected on the next level too
MAX_TILE_SIDE = 2304  # bounds memory, and holds a 4K frame at a scale of 0.6
TILE_TOLERANCE = 16  # pixels by which two tiles may disagree on a person's centre

type Detections = tuple[Tensor, Tensor]  # boxes (N, 4) and scores (N,)
type DetectTile = Callable[[Tensor, float], Detections]


class Level(NamedTuple):
    """A scale, and the range of person heights, in resized pixels, that is detected at it."""

    scale: float
    min_height: float
    max_height: float


def detect_multi_scale(
    image: Tensor, config: JointConfig, transform: ImageTransform, detect_tile: DetectTile
) -> Detections:
    """Detect people of every height from `config.frames.min_height` up.

    Args:
        image: The source image (3, H, W).
        config: The network's settings.
        transform: The network's transform.
        detect_tile: A function from a resized tile (3, h, w), and its area in units of the largest
            single-scale input, to its detections.

    Returns:
        Boxes in source pixels and descending scores, without duplicates.
    """
    source_size = image.shape[1], image.shape[2]
    detections = []
    for level in plan_levels(config, *source_size):
        size = config.frames.get_input_size(*source_size, level.scale)
        pixels = transform.resize(image, size, config.frames.resize)
        for boxes, scores in _detect_in_tiles(pixels, config.frames, detect_tile):
            heights = boxes[:, 3] - boxes[:, 1]
            keep = (level.min_height <= heights) & (heights <= level.max_height)
            box_scale = get_box_scale(source_size, size, boxes.device)
            detections.append((boxes[keep] / box_scale, scores[keep]))
    boxes, scores = map(torch.cat, zip(*detections, strict=True))
    keep = nms(boxes, scores, config.head.nms)
    return boxes[keep], scores[keep]


def plan_levels(config: JointConfig, height: int, width: int) -> list[Level]:
    """Return the pyramid for an image of this size, finest level first."""
    frames, proposals = config.frames, config.proposals
    assert frames.min_height
    anchor_height = min(proposals.anchor_sizes) * math.sqrt(max(proposals.anchor_ratios))
    # A portrait image is fitted by its height, because one person may fill it.
    base_scale = min(frames.get_scale(height, width), frames.short_side / height)
    scale = max(base_scale, ANCHOR_MARGIN * anchor_height / frames.min_height)
    shared_min, shared_max = (frames.short_side * ratio for ratio in SHARED_HEIGHTS)
    levels, min_height = [], 0.0
    while scale * height > LAST_LEVEL_HEIGHT * frames.short_side:
        levels.append(Level(scale, min_height, shared_max))
        scale, min_height = scale / LEVEL_RATIO, shared_min / LEVEL_RATIO
    return [*levels, Level(scale, min_height, math.inf)]


def _detect_in_tiles(
    pixels: Tensor, frames: FrameConfig, detect_tile: DetectTile
) -> Iterator[Detections]:
    """Yield, in the coordinates of `pixels` (3, H, W), the people centred in each tile."""
    margin = frames.short_side // 2  # so that a tile does not truncate its people
    for (top, bottom), (left, right) in product(*map(_split_axis, pixels.shape[1:])):
        x, y = max(0, left - margin), max(0, top - margin)
        tile = pixels[:, y : bottom + margin, x : right + margin]
        area_ratio = tile[0].numel() / (frames.short_side * frames.long_side)
        boxes, scores = detect_tile(tile, max(1, area_ratio))
        boxes = boxes + boxes.new_tensor([x, y, x, y])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        keep = (centers >= boxes.new_tensor([left, top]) - TILE_TOLERANCE).all(1)
        keep &= (centers <= boxes.new_tensor([right, bottom]) + TILE_TOLERANCE).all(1)
        yield boxes[keep], scores[keep]


def _split_axis(length: int) -> list[tuple[int, int]]:
    count = math.ceil(length / MAX_TILE_SIDE)
    return list(pairwise(index * length // count for index in range(count + 1)))
