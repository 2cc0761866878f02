"""The dataset record that every reader returns, and operations on its scenes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from person_search.errors import InputError
from person_search.structures import UNLABELLED, FloatArray, IntArray, Query, Scene, Trial, box_area


@dataclass(frozen=True)
class FixedGalleries:
    """Galleries defined by a benchmark. `load_trials` takes a gallery size or a subset name."""

    defined_sizes: tuple[int, ...]
    available_sizes: tuple[int, ...]  # those whose protocol files exist
    default_size: int
    load_trials: Callable[[int | str], list[Trial]]


@dataclass(frozen=True)
class PersonSearchDataset:
    """A dataset's annotations. No image is held in memory.

    Attributes:
        root: The dataset's directory or annotation file.
        format: The name of its format.
        train: The training scenes.
        test: The test scenes.
        queries: The query people, each in a test scene.
        galleries: The benchmark's own galleries, if it defines any.
        is_crop_dataset: Whether each scene is one person's crop. Query crops are in no gallery.
        errors: Annotation errors that would invalidate every result. `load_dataset` raises the
            first, and `inspect` lists them.
    """

    root: Path
    format: str
    train: list[Scene]
    test: list[Scene]
    queries: list[Query] = field(default_factory=list)
    galleries: FixedGalleries | None = None
    is_crop_dataset: bool = False
    errors: Sequence[str] = ()


def xywh_to_xyxy(xywh: ArrayLike, origin: int = 0) -> FloatArray:
    """Convert rows of x, y, w, h, whose first pixel is numbered `origin`, to boxes (N, 4)."""
    boxes = np.array(xywh, np.float32).reshape(-1, 4)  # cast first, because uint8 sums overflow
    if not np.isfinite(boxes).all():
        raise ValueError("a box coordinate is not a finite number")
    boxes[:, 2:] += boxes[:, :2]
    return (boxes - origin).clip(min=0)


def make_scene(
    name: str,
    path: Path,
    boxes: FloatArray,
    identities: ArrayLike,
    camera: str | None = None,
    **fields: Any,
) -> Scene:
    """Build a `Scene` without degenerate boxes, mapping negative identities to `UNLABELLED`."""
    is_valid = box_area(boxes) > 0
    labels = np.array(identities, np.int64).clip(min=UNLABELLED)
    return Scene(name, path, boxes[is_valid], labels[is_valid], camera, **fields)


def group_boxes_by_identity(scenes: Sequence[Scene]) -> dict[int, dict[int, FloatArray]]:
    """Map each identity to {scene index: its first box in that scene}."""
    groups: dict[int, dict[int, FloatArray]] = defaultdict(dict)
    for frame, scene in enumerate(scenes):
        for identity, box in zip(scene.identities.tolist(), scene.boxes, strict=True):
            if identity != UNLABELLED:
                groups[identity].setdefault(frame, box)
    return dict(groups)


def get_camera_indices(scenes: Sequence[Scene]) -> IntArray:
    """Return an integer label (F,) for each scene's camera."""
    return np.unique([str(scene.camera) for scene in scenes], return_inverse=True)[1]


def relabel_identities(scenes: Sequence[Scene]) -> list[Scene]:
    """Return the scenes with their identities numbered consecutively from 0."""
    identities = sorted(group_boxes_by_identity(scenes))
    labels = {identity: label for label, identity in enumerate(identities)}
    labels[UNLABELLED] = UNLABELLED
    return [
        replace(scene, identities=np.array([labels[id_] for id_ in scene.identities], np.int64))
        for scene in scenes
    ]


def concat_datasets(datasets: Sequence[PersonSearchDataset]) -> PersonSearchDataset:
    """Append the other datasets' training scenes to the first, keeping identities disjoint."""
    first, *others = datasets
    scenes = list(first.train)
    for dataset_index, dataset in enumerate(others, start=1):
        offset = 1 + max(group_boxes_by_identity([*scenes, *first.test]), default=UNLABELLED)
        for scene in dataset.train:
            identities = scene.identities + offset * (scene.identities != UNLABELLED)
            scenes.append(replace(scene, identities=identities, dataset_index=dataset_index))
    return replace(first, train=scenes)


def require_frames(scenes: Sequence[Scene]) -> None:
    """Raise `InputError` if any scene's image file is missing."""
    if missing := [scene.path for scene in scenes if not scene.path.is_file()]:
        raise InputError(
            f"{len(missing)} of {len(scenes)} annotated frames are missing, such as "
            f"{missing[0].name}. Put them in {missing[0].parent}."
        )


def hash_annotations(scenes: Sequence[Scene]) -> str:
    """Return a SHA-256 of names, boxes and identities, which is independent of the location."""
    content = [[scene.name, scene.boxes.tolist(), scene.identities.tolist()] for scene in scenes]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
