"""Map-style training data sets of augmented frames and crops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from person_search.config.schema import DataConfig, JointConfig
from person_search.data.mosaic import Mosaic
from person_search.data.samplers import (
    IdentitySampler,
    InterleavedSampler,
    PerDatasetSampler,
    Sampler,
    ShuffledSampler,
    Stream,
    create_rng,
    get_shuffled_index,
)
from person_search.data.transforms import (
    MAX_ATTEMPTS,
    NO_BOXES,
    Sample,
    augment_crop,
    paste_occluder,
    random_window,
    sample_log_uniform,
)
from person_search.media.image import crop_image, read_image, resize_image
from person_search.structures import (
    BACKGROUND,
    UNLABELLED,
    FloatArray,
    ImageArray,
    Scene,
    box_iou,
    clip_boxes,
)

type Target = dict[str, Tensor]
type Instance = tuple[int, int]  # a scene's index, and a row of its boxes

FRAME_CACHE_SIZE = 1024  # mosaics revisit frames; this is under 1 GB at the CPU recipes' sizes
CROP_CACHE_BYTES = 2**29  # in each loader worker
MIN_JITTERED_IOU = 0.7
MAX_BACKGROUND_IOU = 0.3
# An unlabelled box is used as a crop if it is at least this tall and upright.
MIN_UNLABELLED_HEIGHT = 64
MIN_UNLABELLED_ASPECT = 1.3


class TrainDataset[T](Dataset[T], ABC):
    """An infinite stream of samples, each a function of the seed and its position.

    Indexing and iteration cover one epoch of the stream. Identities in `scenes` must be
    consecutive from 0, as `relabel_identities` makes them.
    """

    def __init__(self, scenes: Sequence[Scene], data_config: DataConfig, seed: int) -> None:
        self.scenes = scenes
        self.data_config = data_config
        self.seed = seed
        self.epoch = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_sample(self, position: int) -> T:
        """Return the sample at `position` in the stream, which may exceed the length."""

    @property
    def identity_count(self) -> int:
        return 1 + max(int(scene.identities.max(initial=UNLABELLED)) for scene in self.scenes)

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch's order and augmentation, as with `DistributedSampler`."""
        self.epoch = epoch

    def __getitem__(self, index: int) -> T:
        return self.get_sample(self.epoch * len(self) + range(len(self))[index])

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


class FrameDataset(TrainDataset[tuple[Tensor, Target]]):
    """Frames or mosaics at the network's scale, as a uint8 image (3, H, W) and its target."""

    def __init__(
        self, scenes: Sequence[Scene], model_config: JointConfig, data_config: DataConfig, seed: int
    ) -> None:
        super().__init__(scenes, data_config, seed)
        self.model_config = model_config

    def __len__(self) -> int:
        return len(self.scenes)

    def get_sample(self, position: int) -> tuple[Tensor, Target]:
        return convert_to_tensors(self._augment_frame(position))

    @cached_property
    def load_cached_frame(self) -> Callable[[int], Sample]:
        """Created on first use, in the loader worker, because an LRU cache cannot be pickled."""
        return lru_cache(FRAME_CACHE_SIZE)(self._load_frame)

    def _augment_frame(self, position: int) -> Sample:
        config = self.data_config
        rng = create_rng(self.seed, Stream.AUGMENTATION, position)
        if config.blank and rng.random() < config.blank:
            square = (self.model_config.frames.short_side,) * 2
            return _create_blank_sample(config.collage or config.window or square, rng)
        if self._mosaic and position < (config.collages or math.inf):
            return self._mosaic(rng)
        index = get_shuffled_index(position, len(self.scenes), self.seed)
        scale = sample_log_uniform(config.scale, rng)
        stretch = sample_log_uniform(config.stretch, rng) if config.stretch else 1
        if config.window:
            # One resize from the source keeps the detail that upscaled windows need.
            frame = self._load_frame(index, scale / stretch, scale * stretch)
            return random_window(frame, config.window, rng).augment(config, rng)
        frame = self._load_frame(index)
        size = _scale_size(frame.pixels.shape[:2], scale / stretch, scale * stretch)
        # Cropping to the whole frame drops boxes that were outside it.
        return frame.resize(*size).crop(0, 0, *size).augment(config, rng)

    @cached_property
    def _mosaic(self) -> Mosaic | None:
        if not (size := self.data_config.collage):
            return None
        return Mosaic(
            self.scenes, self.load_cached_frame, size, self.data_config, self.model_config
        )

    def _load_frame(self, index: int, y_scale: float = 1, x_scale: float = 1) -> Sample:
        """Load a scene at the size that `model.frames` gives it, times the two scales."""
        scene, frame_config = self.scenes[index], self.model_config.frames
        pixels = read_image(scene.path)
        boxes = clip_boxes(scene.boxes, *pixels.shape[:2])
        sample = Sample(
            pixels, boxes, scene.identities, scene.ignore_boxes, scene.background_weight
        )
        size = _scale_size(frame_config.get_input_size(*pixels.shape[:2]), y_scale, x_scale)
        return sample.resize(*size, antialias=frame_config.resize == "area")


class CropDataset(TrainDataset[tuple[Tensor, int]]):
    """Person crops, as a uint8 image (3, *size) and its label.

    `unlabelled_fraction` of the samples are people without an identity, if `scenes` have any.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        size: tuple[int, int],
        data_config: DataConfig,
        seed: int,
        unlabelled_fraction: float = 0,
    ) -> None:
        super().__init__(scenes, data_config, seed)
        self.size = size
        labelled = find_labelled_instances(scenes)
        unlabelled = find_unlabelled_instances(scenes) if unlabelled_fraction else []
        self.instances = labelled + unlabelled
        self.sampler = self._build_sampler(labelled)
        if unlabelled:
            self.sampler = InterleavedSampler(
                self.sampler,
                ShuffledSampler(range(len(labelled), len(self.instances)), seed),
                unlabelled_fraction if labelled else 1,
                data_config.per_identity or 1,
            )

    def __len__(self) -> int:
        return len(self.instances)

    def get_sample(self, position: int) -> tuple[Tensor, int]:
        config = self.data_config
        rng = create_rng(self.seed, Stream.AUGMENTATION, position)
        index = self.sampler(position)
        crop = self._load_cached_crop(index)
        if config.neighbours and rng.random() < config.neighbours:
            crop = paste_occluder(crop, self._load_cached_crop(int(rng.integers(len(self)))), rng)
        scene_index, row = self.instances[index]
        label = int(self.scenes[scene_index].identities[row])
        return convert_image(augment_crop(crop, config, rng)), label

    def load_crop(self, index: int) -> ImageArray:
        """Return instance `index` as an array (*size, 3), without augmentation."""
        scene_index, row = self.instances[index]
        scene = self.scenes[scene_index]
        return resize_image(crop_image(read_image(scene.path), scene.boxes[row]), *self.size)

    @cached_property
    def _load_cached_crop(self) -> Callable[[int], ImageArray]:
        return lru_cache(CROP_CACHE_BYTES // (3 * math.prod(self.size)))(self.load_crop)

    def _build_sampler(self, instances: list[Instance]) -> Sampler:
        config = self.data_config
        identities = [int(self.scenes[index].identities[row]) for index, row in instances]
        if config.per_dataset and instances:
            datasets = [self.scenes[index].dataset_index for index, _ in instances]
            instance_count = config.per_identity or 1
            return PerDatasetSampler(
                identities, datasets, instance_count, config.per_dataset, self.seed
            )
        if config.per_identity:
            return IdentitySampler(identities, config.per_identity, self.seed)
        return ShuffledSampler(range(len(instances)), self.seed)


class JitteredCropDataset(TrainDataset[tuple[Tensor, int]]):
    """Crops at proposal-like boxes, for the crop stage of a one-step network.

    With `include_background`, every second sample is a background box.
    """

    def __init__(self, frames: FrameDataset, *, include_background: bool) -> None:
        super().__init__(frames.scenes, frames.data_config, frames.seed)
        self.frames = frames
        self.samples_per_instance = 2 if include_background else 1
        self.instances = find_labelled_instances(frames.scenes)

    def __len__(self) -> int:
        return self.samples_per_instance * len(self.instances)

    def get_sample(self, position: int) -> tuple[Tensor, int]:
        slot, is_background = divmod(position, self.samples_per_instance)
        rng = create_rng(self.seed, Stream.BOX_JITTER, position)
        scene_index, row = self.instances[get_shuffled_index(slot, len(self.instances), self.seed)]
        frame = self.frames.load_cached_frame(scene_index)
        box, label = _jitter_box(frame.boxes[row], rng), int(frame.identities[row])
        if is_background and (background := _sample_background_box(frame, row, rng)) is not None:
            box, label = background, BACKGROUND
        crop = resize_image(crop_image(frame.pixels, box), *self.frames.model_config.crops)
        return convert_image(augment_crop(crop, self.data_config, rng)), label


def convert_image(pixels: ImageArray) -> Tensor:
    """Return `pixels` (H, W, 3) as a tensor (3, H, W) that shares their memory."""
    return torch.from_numpy(pixels).permute(2, 0, 1)


def convert_to_tensors(sample: Sample) -> tuple[Tensor, Target]:
    """Return `sample` as the image and target that a network takes."""
    return convert_image(sample.pixels), {
        "boxes": torch.tensor(sample.boxes, dtype=torch.float32),
        "person_ids": torch.tensor(sample.identities, dtype=torch.int64),
        "ignore_boxes": torch.tensor(sample.ignore_boxes, dtype=torch.float32),
        "background_weight": torch.tensor(sample.background_weight, dtype=torch.float32),
    }


def find_labelled_instances(scenes: Sequence[Scene]) -> list[Instance]:
    return [
        (index, row)
        for index, scene in enumerate(scenes)
        for row in np.flatnonzero(scene.identities >= 0).tolist()
    ]


def find_unlabelled_instances(scenes: Sequence[Scene]) -> list[Instance]:
    """Return the people without an identity whose boxes make usable crops."""
    instances = []
    for index, scene in enumerate(scenes):
        widths, heights = (scene.boxes[:, 2:] - scene.boxes[:, :2]).T
        is_upright = heights >= np.maximum(MIN_UNLABELLED_HEIGHT, MIN_UNLABELLED_ASPECT * widths)
        usable = (scene.identities == UNLABELLED) & (is_upright | scene.is_crop)
        instances += [(index, row) for row in np.flatnonzero(usable).tolist()]
    return instances


def _scale_size(size: Sequence[int], y_scale: float, x_scale: float) -> tuple[int, int]:
    return max(1, round(y_scale * size[0])), max(1, round(x_scale * size[1]))


def _create_blank_sample(size: tuple[int, int], rng: Generator) -> Sample:
    """Return a uniform image, as in a fade or behind a covered lens. No data set has these."""
    color = rng.choice([0, 255, rng.uniform(0, 255)]) + rng.normal(0, 10, 3)
    pixels = (color + rng.normal(0, rng.choice([0, 2]), (*size, 1))).clip(0, 255)
    return Sample(pixels.astype(np.uint8), NO_BOXES, np.zeros(0, np.int64))


def _jitter_box(box: FloatArray, rng: Generator) -> FloatArray:
    candidates = box + rng.uniform(-0.15, 0.15, (MAX_ATTEMPTS, 4)) * np.tile(box[2:] - box[:2], 2)
    return np.asarray(next(iter(candidates[box_iou(candidates, box) > MIN_JITTERED_IOU]), box))


def _sample_background_box(frame: Sample, row: int, rng: Generator) -> FloatArray | None:
    """Return a box of the size of `frame.boxes[row]`, clear of people and ignore regions."""
    size = frame.boxes[row, 2:] - frame.boxes[row, :2]
    origins = rng.random((MAX_ATTEMPTS, 2)) * (np.array(frame.pixels.shape[1::-1]) - size)
    candidates = np.hstack([origins, origins + size])[:, None]
    is_clear = box_iou(candidates, frame.boxes).max(1) < MAX_BACKGROUND_IOU
    is_clear &= ~box_iou(candidates, frame.ignore_boxes).any(1)
    return next(iter(candidates[is_clear, 0]), None)
