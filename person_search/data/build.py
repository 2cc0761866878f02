"""The training data loader and its batches."""

import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from person_search.data.train_datasets import Target, TrainDataset
from person_search.utils import distributed

MAX_WORKERS = 8

type Frame = tuple[Tensor, Target]
type Crop = tuple[Tensor, int]


class PackedTensors(NamedTuple):
    """Tensors of different shapes in one buffer, which is pinned and transferred once."""

    buffer: Tensor
    shapes: list[tuple[int, ...]]

    @classmethod
    def pack(cls, tensors: Sequence[Tensor]) -> PackedTensors:
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        return cls(buffer, [tuple(tensor.shape) for tensor in tensors])

    def unpack(self, device: torch.device) -> list[Tensor]:
        sizes = [math.prod(shape) for shape in self.shapes]
        chunks = self.buffer.to(device, non_blocking=True).split(sizes)
        return [chunk.view(shape) for chunk, shape in zip(chunks, self.shapes, strict=True)]


class Batch(NamedTuple):
    """The inputs of one forward pass: frames, crops or both, all in uint8."""

    size: int  # the number of batch elements
    frames: dict[str, PackedTensors]  # "images", and each key of the targets
    crops: Tensor | None  # (N, 3, h, w)
    labels: Tensor | None  # (N,)

    def unpack_frames(self, device: torch.device) -> tuple[list[Tensor], list[Target]]:
        """Return the images (3, H, W) and their targets on `device`."""
        columns = {key: packed.unpack(device) for key, packed in self.frames.items()}
        images = [image.permute(2, 0, 1) for image in columns.pop("images", [])]
        rows = zip(*columns.values(), strict=True)
        return images, [dict(zip(columns, row, strict=True)) for row in rows]


class BatchElement(NamedTuple):
    """What `train.batch` counts: one frame, some crops, or both."""

    frame: Frame | None
    crops: Sequence[Crop] = ()


@dataclass(frozen=True)
class BatchElementDataset(Dataset[BatchElement]):
    """Pairs each of `frames`, if given, with `crops_per_element` of `crops`."""

    frames: TrainDataset[Frame] | None
    crops: TrainDataset[Crop]
    crops_per_element: int

    def __getitem__(self, position: int) -> BatchElement:
        start = position * self.crops_per_element
        return BatchElement(
            None if self.frames is None else self.frames.get_sample(position),
            [self.crops.get_sample(start + offset) for offset in range(self.crops_per_element)],
        )


def collate_micro_batches(elements: Sequence[BatchElement], micro_batch_size: int) -> list[Batch]:
    """Collate one optimiser step's `elements` into batches of at most `micro_batch_size`."""
    return [_collate(chunk) for chunk in batched(elements, micro_batch_size, strict=False)]


def build_train_loader(
    dataset: BatchElementDataset,
    *,
    start_step: int,
    local_batch_size: int,
    micro_batch_size: int,
    device: torch.device,
) -> Iterable[list[Batch]]:
    """Return an infinite loader of this rank's micro-batches for each step from `start_step`."""
    global_batch_size = local_batch_size * distributed.get_world_size()
    first_position = start_step * global_batch_size + distributed.get_rank() * local_batch_size
    starts = count(first_position, global_batch_size)
    is_cpu = device.type == "cpu"  # there, workers would only take cores from the network
    worker_count = 0 if is_cpu else min(MAX_WORKERS, os.cpu_count() or 1)
    return DataLoader(
        dataset,
        batch_sampler=(list(range(start, start + local_batch_size)) for start in starts),
        collate_fn=partial(collate_micro_batches, micro_batch_size=micro_batch_size),
        num_workers=worker_count,
        pin_memory=not is_cpu,
        # Python's default start method would rerun the user's script in each worker.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        worker_init_fn=_leave_process_group,
        generator=torch.Generator(),  # otherwise the loader draws a seed from the global RNG
    )


def _collate(elements: Sequence[BatchElement]) -> Batch:
    # Images are stored as (H, W, 3), so that they reach the network in channels-last format.
    rows = [{"images": frame[0].permute(1, 2, 0), **frame[1]} for frame, _ in elements if frame]
    frames = (
        {key: PackedTensors.pack([row[key] for row in rows]) for key in rows[0]} if rows else {}
    )
    if not (crops := [crop for element in elements for crop in element.crops]):
        return Batch(len(elements), frames, None, None)
    images = torch.stack([image.permute(1, 2, 0) for image, _ in crops]).permute(0, 3, 1, 2)
    return Batch(len(elements), frames, images, torch.tensor([label for _, label in crops]))


def _leave_process_group(_: int) -> None:
    """A signal to the POSIX process group must not kill the workers before a checkpoint."""
    if sys.platform != "win32":
        os.setpgrp()
