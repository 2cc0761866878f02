"""Drawing boxes, thumbnails, image grids, part maps and ranked lists."""

from collections.abc import Iterable, Sequence
from math import ceil

import cv2
import numpy as np

from person_search.data.datasets.base import PersonSearchDataset
from person_search.data.transforms import Sample
from person_search.evaluation.results import Results
from person_search.media.image import crop_image, read_image, resize_image
from person_search.structures import BACKGROUND, UNLABELLED, Box, FloatArray, ImageArray, IntArray

Color = tuple[int, int, int]

GREEN = 22, 163, 74
BLUE = 37, 99, 235
RED = 220, 38, 38
GRAY = 130, 130, 130
WHITE = 255, 255, 255
FONT = cv2.FONT_HERSHEY_SIMPLEX
FONT_SCALE = 0.45
GRID_PADDING = 6
BATCH_GRID_WIDTH = 1400
NUMBERED_IMAGE_HEIGHT = 720
TILE_SIZE = 128, 56  # height, width
SPECIAL_LABEL_NAMES = {UNLABELLED: "?", BACKGROUND: "none"}


def resize_to_height(pixels: ImageArray, height: int) -> ImageArray:
    """Resize `pixels` (H, W, 3) to `height`, keeping the aspect ratio."""
    return resize_image(pixels, height, max(1, round(pixels.shape[1] * height / len(pixels))))


def crop_thumbnail(pixels: ImageArray, box: Box, height: int) -> ImageArray:
    """Crop `box` from `pixels` (H, W, 3) and resize the crop to `height`."""
    return resize_to_height(crop_image(pixels, box), height)


def draw_box(canvas: ImageArray, box: Box, label: str, color: Color) -> None:
    """Draw `box` and its `label` on `canvas` (H, W, 3), in place."""
    left, top, right, bottom = map(round, box)
    cv2.rectangle(canvas, (left, top), (right, bottom), color, 2)
    (width, height), _ = cv2.getTextSize(label, FONT, FONT_SCALE, 1)
    left = max(0, min(left - 1, canvas.shape[1] - width - 4))
    top = max(top, height + 4)
    cv2.rectangle(canvas, (left, top - height - 4), (left + width + 4, top), color, cv2.FILLED)
    cv2.putText(canvas, label, (left + 2, top - 3), FONT, FONT_SCALE, WHITE, 1, cv2.LINE_AA)


def draw_frame(pixels: ImageArray, box: Box, label: str, color: Color, height: int) -> ImageArray:
    """Return a copy of `pixels` (H, W, 3), resized to `height`, with one labelled box."""
    canvas = resize_to_height(pixels, height)
    left, top, right, bottom = (coordinate * height / len(pixels) for coordinate in box)
    draw_box(canvas, (left, top, right, bottom), label, color)
    return canvas


def draw_numbered_boxes(pixels: ImageArray, boxes: FloatArray) -> ImageArray:
    """Return a resized copy of `pixels` (H, W, 3) with `boxes` (N, 4) numbered from 1."""
    canvas = resize_to_height(pixels, NUMBERED_IMAGE_HEIGHT)
    for number, box in enumerate((boxes * NUMBERED_IMAGE_HEIGHT / len(pixels)).tolist(), start=1):
        draw_box(canvas, box, str(number), BLUE)
    return canvas


def make_grid(tiles: Sequence[ImageArray], columns: int) -> ImageArray:
    """Arrange `tiles` of any sizes in a grid with a white background."""
    height, width = (max(tile.shape[axis] for tile in tiles) + GRID_PADDING for axis in (0, 1))
    columns = min(columns, len(tiles))
    shape = ceil(len(tiles) / columns) * height + GRID_PADDING, columns * width + GRID_PADDING, 3
    canvas = np.full(shape, 255, np.uint8)
    for index, tile in enumerate(tiles):
        top = GRID_PADDING + index // columns * height
        left = GRID_PADDING + index % columns * width
        canvas[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return canvas


def draw_batch(samples: Sequence[Sample]) -> ImageArray:
    """Return a grid of augmented training `samples`, each box labelled with its identity index."""
    tiles = [sample.pixels.copy() for sample in samples]
    for tile, sample in zip(tiles, samples, strict=True):
        for box, identity in zip(sample.boxes.tolist(), sample.identities.tolist(), strict=True):
            if identity >= 0:
                draw_box(tile, box, str(identity), GREEN)
            else:
                draw_box(tile, box, SPECIAL_LABEL_NAMES[identity], GRAY)
    return make_grid(tiles, columns=max(4, BATCH_GRID_WIDTH // tiles[0].shape[1]))


def draw_part_maps(crops: Sequence[ImageArray], part_maps: IntArray, part_count: int) -> ImageArray:
    """Return a row of crops above a row of the same crops, tinted by part.

    Args:
        crops: N person crops.
        part_maps: (N, h, w), the part index of each feature map location.
        part_count: The number of parts.
    """
    levels = np.linspace(15, 240, part_count).astype(np.uint8)
    palette = cv2.applyColorMap(levels[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1]
    tiles = [resize_image(crop, *TILE_SIZE) for crop in crops]
    overlays = []
    for tile, colors in zip(tiles, palette[part_maps], strict=True):
        tint = cv2.resize(colors, TILE_SIZE[::-1], interpolation=cv2.INTER_NEAREST)
        overlays.append((0.4 * tile + 0.6 * tint).astype(np.uint8))
    return make_grid(tiles + overlays, columns=len(tiles))


def draw_ranked_list(query: ImageArray, matches: Sequence[tuple[ImageArray, bool]]) -> ImageArray:
    """Return one row with the `query` crop and each (crop, is_correct) in `matches`."""
    entries = [(query, "query", BLUE)]
    for crop, is_correct in matches:
        entries.append((crop, "right", GREEN) if is_correct else (crop, "wrong", RED))
    tiles = []
    for crop, label, color in entries:
        tiles.append(resize_image(crop, *TILE_SIZE))
        draw_box(tiles[-1], (1, 0, TILE_SIZE[1] - 1, TILE_SIZE[0] - 1), label, color)
    return make_grid(tiles, columns=len(tiles))


def draw_query_ranking(
    dataset: PersonSearchDataset,
    query_index: int,
    results: Results,
    rows: IntArray,
    is_positive: Iterable[bool],
) -> ImageArray:
    """Draw a query's crop followed by those of the detections in `rows` of `results`."""

    def read_crop(frame: int, box: FloatArray) -> ImageArray:
        return crop_image(read_image(dataset.test[frame].path), box)

    query = dataset.queries[query_index]
    matches = [
        (read_crop(results.frame[row], results.people.boxes[row]), bool(flag))
        for row, flag in zip(rows, is_positive, strict=True)
    ]
    return draw_ranked_list(read_crop(query.frame, query.box), matches)
