"""Person-centred mosaic augmentation.

People cover a few percent of a street frame. A mosaic of windows around them holds several times
as many people for the same compute, at the scale that they have in whole frames.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from person_search.config.schema import DataConfig, JointConfig
from person_search.data.transforms import Sample, sample_log_uniform
from person_search.structures import Scene

BACKGROUND_PROBABILITY = 0.15  # of a tile at a random position, which supplies negatives
TILE_HEIGHT_RANGE = 1.05, 1.3  # multiples of the person's height
TILE_WIDTH_RANGE = 1.2, 2.1
MIN_TILE_SIZE = 32  # pixels; a tile expands rather than leave a narrower region
MIN_PERSON_HEIGHT = 80  # pixels; any person may be downscaled to this height to fit a region
# The fraction of tall people shown at `model.person_height`. The detector also needs full size.
RESCALE_PROBABILITY = 0.5
MAX_ATTEMPTS = 4
FIRST_TILE_CANDIDATE_COUNT = 3


class Mosaic:
    """Builds mosaics of `size` (height, width) from `scenes`, which `load_frame` loads by index."""

    def __init__(
        self,
        scenes: Sequence[Scene],
        load_frame: Callable[[int], Sample],
        size: tuple[int, int],
        data_config: DataConfig,
        model_config: JointConfig,
    ) -> None:
        self.frame_count = len(scenes)
        self.load_frame = load_frame
        self.size = size
        self.data_config = data_config
        self.model_config = model_config
        self._instances = [
            (index, row) for index, scene in enumerate(scenes) for row in range(len(scene.boxes))
        ]
        self._heights = np.concatenate([scene.boxes[:, 3] - scene.boxes[:, 1] for scene in scenes])
        # Square-root sampling keeps long tracks from dominating.
        identities = np.concatenate([scene.identities for scene in scenes])
        _, inverse, counts = np.unique(identities, return_inverse=True, return_counts=True)
        self._cumulative_weights = (counts[inverse] ** -0.5).cumsum()

    def __call__(self, rng: Generator) -> Sample:
        """Fill the canvas by guillotine packing: each tile leaves two smaller free regions."""
        canvas = np.zeros((*self.size, 3), np.uint8)
        tiles = []
        free_regions = [(0, 0, *self.size)]
        while free_regions:
            top, left, height, width = free_regions.pop()
            if not height or not width:
                continue
            tile = self._sample_tile(height, width, rng).augment(self.data_config, rng)
            rows, columns = tile.pixels.shape[:2]
            canvas[top : top + rows, left : left + columns] = tile.pixels
            tiles.append(tile.translate_boxes(top, left))
            free_regions.append((top + rows, left, height - rows, width))
            free_regions.append((top, left + columns, rows, width - columns))
        _, boxes, identities, ignore_boxes, background_weights = zip(*tiles, strict=True)
        return Sample(
            canvas,
            np.concatenate(boxes),
            np.concatenate(identities),
            np.concatenate(ignore_boxes),
            min(background_weights),
        )

    def _sample_tile(self, height: int, width: int, rng: Generator) -> Sample:
        """Return a window around a person who fits the region, or else at a random position."""
        if rng.random() > BACKGROUND_PROBABILITY:
            for _ in range(MAX_ATTEMPTS):
                if tile := self._sample_person_tile(height, width, rng):
                    return tile
        frame = self.load_frame(int(rng.integers(self.frame_count)))
        rows = _fit_to_region(rng.uniform(0.2, 0.4) * self.size[0], height)
        columns = _fit_to_region(rng.uniform(0.2, 0.4) * self.size[1], width)
        top = rng.uniform(-rows / 2, frame.pixels.shape[0] - rows / 2)
        left = rng.uniform(-columns / 2, frame.pixels.shape[1] - columns / 2)
        return frame.crop(round(top), round(left), rows, columns)

    def _sample_person_tile(self, height: int, width: int, rng: Generator) -> Sample | None:
        # Tall people fit only an empty canvas, so the first tile takes the tallest candidate.
        is_first = (height, width) == self.size
        candidate_count = FIRST_TILE_CANDIDATE_COUNT if is_first else 1
        random_values = rng.uniform(0, self._cumulative_weights[-1], candidate_count)
        candidates = self._cumulative_weights.searchsorted(random_values)
        frame_index, row = self._instances[max(candidates, key=self._heights.__getitem__)]
        frame = self.load_frame(frame_index)
        left, top, right, bottom = frame.boxes[row].tolist()
        box_height, box_width = max(bottom - top, 1), max(right - left, 1)

        base_scale, model = 1.0, self.model_config
        is_tall = box_height > model.rescale_height_threshold
        if model.person_height and is_tall and rng.random() < RESCALE_PROBABILITY:
            base_scale = model.person_height / box_height
        max_scale = min(height / box_height, width / box_width)
        min_scale = min(base_scale * min(self.data_config.scale), MIN_PERSON_HEIGHT / box_height)
        if max_scale < min_scale and not is_first:
            return None
        scale = min(base_scale * sample_log_uniform(self.data_config.scale, rng), max_scale)
        rows = _fit_to_region(scale * box_height * rng.uniform(*TILE_HEIGHT_RANGE), height)
        columns = _fit_to_region(scale * box_width * rng.uniform(*TILE_WIDTH_RANGE), width)
        window = frame.crop(
            round(top - rng.random() * (rows / scale - box_height)),
            round(left - rng.random() * (columns / scale - box_width)),
            max(1, round(rows / scale)),
            max(1, round(columns / scale)),
        )
        return window.resize(rows, columns)


def _fit_to_region(length: float, region_length: int) -> int:
    return region_length if region_length - length < MIN_TILE_SIZE else max(1, round(length))
