import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import ndimage

from person_search.config.loader import load_recipe
from person_search.models.multi_scale import MAX_TILE_SIDE, detect_multi_scale, plan_levels
from person_search.models.transform import ImageTransform
from person_search.structures import box_iou


def get_config(min_height=60):
    return load_recipe("small", {"model.frames.min_height": min_height}).model


def detect_rectangles(tile, area_ratio):
    """Find white rectangles, as a detector that sees only heights from 32 to 500 pixels."""
    assert max(tile.shape) <= MAX_TILE_SIDE + 384
    assert area_ratio >= 1
    slices = ndimage.find_objects(ndimage.label(tile[0].numpy() > 127)[0])
    boxes = [[x.start, y.start, x.stop, y.stop] for y, x in slices if 32 <= y.stop - y.start <= 500]
    return torch.tensor(boxes).float().reshape(-1, 4), torch.ones(len(boxes))


def draw_rectangles(height, width):
    """Return an image with rectangles from 60 pixels to its own height, and their boxes."""
    rng, boxes = np.random.default_rng(0), []
    image = np.zeros((height, width, 3), np.uint8)
    for box_height in [height - 10, *np.geomspace(height, 60, 3000).astype(int)]:
        box_width = box_height // 3
        x, y = rng.integers([width - box_width + 1, height - box_height + 1])
        if not image[
            max(0, y - 40) : y + box_height + 40, max(0, x - 40) : x + box_width + 40
        ].any():
            image[y : y + box_height, x : x + box_width] = 255
            boxes.append([x, y, x + box_width, y + box_height])
    return torch.from_numpy(image).permute(2, 0, 1), np.array(boxes, np.float32)


@pytest.mark.parametrize(
    "size", [(576, 768), (1080, 1920), (1920, 1080), (2160, 3840), (576, 12000), (4000, 8000)]
)
def test_detect_multi_scale_finds_every_height_once_and_whole(size):
    image, gt_boxes = draw_rectangles(*size)
    transform = ImageTransform([0, 0, 0], [1, 1, 1])
    boxes, _ = detect_multi_scale(image, get_config(), transform, detect_rectangles)

    assert len(boxes) == len(gt_boxes) >= 4
    assert box_iou(gt_boxes[:, None], boxes.numpy()).max(1).min() > 0.8


def test_detect_multi_scale_merges_people_on_tile_borders():
    image = torch.zeros(3, 640, 8000, dtype=torch.uint8)
    border = 8000 // 3
    for index, offset in enumerate((-45, -15, 0)):
        image[:, 200 * index : 200 * index + 120, border + offset : border + offset + 40] = 255
    transform = ImageTransform([0, 0, 0], [1, 1, 1])
    boxes, _ = detect_multi_scale(image, get_config(), transform, detect_rectangles)

    assert (boxes[:, 2:] - boxes[:, :2]).tolist() == [pytest.approx([40, 120], abs=3)] * 3


@pytest.mark.parametrize("size", [(240, 320), (480, 640), (576, 768)])
def test_plan_levels_keeps_single_scale_for_small_frames(size):
    config = get_config()
    assert plan_levels(config, *size) == [(config.frames.get_scale(*size), 0, math.inf)]


def test_plan_levels_overlap_in_source_heights():
    levels = plan_levels(get_config(), 12000, 12000)
    assert len(levels) == 3
    for fine, coarse in pairwise(levels):
        assert coarse.min_height / coarse.scale < fine.max_height / fine.scale


def test_plan_levels_scale_is_inverse_to_min_height():
    scales = [plan_levels(get_config(height), 2160, 3840)[0].scale for height in (60, 120)]
    assert scales[0] == pytest.approx(2 * scales[1])
