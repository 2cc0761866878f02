"""Dataset statistics and validation, as `inspect` reports them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from person_search.data.datasets.base import (
    PersonSearchDataset,
    group_boxes_by_identity,
    require_frames,
)
from person_search.data.datasets.cuhk_sysu import SUBSET_FILES, read_protocol
from person_search.data.datasets.parsing import wrap_parse_errors
from person_search.errors import InputError
from person_search.structures import UNLABELLED, Scene


def describe_dataset(dataset: PersonSearchDataset) -> dict[str, Any]:
    """Return a dataset's statistics, and its problems as messages."""
    count = _count_crops if dataset.is_crop_dataset else _count_frames
    galleries = dataset.galleries
    return {
        "kind": "data set",
        "format": dataset.format,
        "train": count(dataset.train),
        "test": count(dataset.test),
        "queries": len(dataset.queries),
        "cameras": len({scene.camera for scene in dataset.train + dataset.test} - {None}),
        **({"gallery_sizes": list(galleries.available_sizes)} if galleries else {}),
        "problems": [*dataset.errors, *_find_problems(dataset)],
    }


def describe_protocol_file(path: Path) -> dict[str, Any]:
    """Return the statistics of a CUHK-SYSU protocol file."""
    with wrap_parse_errors(path, "CUHK-SYSU's queries and galleries, as in TestG100.mat"):
        arrays = read_protocol(path, dict(SUBSET_FILES.values()).get(path.stem, path.stem))
    galleries = arrays.split_galleries()
    return {
        "kind": "CUHK-SYSU protocol",
        "queries": len(galleries),
        "frames": len(arrays.names),
        "positives": len(arrays.positives),
        "queries_listing_a_frame_twice": sum(
            len(set(gallery)) < len(gallery) for gallery in galleries
        ),
        "queries_listing_their_own_frame": sum(
            frame in gallery for frame, gallery in zip(arrays.query_frames, galleries, strict=True)
        ),
        "problems": [],
    }


def _count_frames(scenes: Sequence[Scene]) -> dict[str, int]:
    heights = [bottom - top for scene in scenes for _, top, _, bottom in scene.boxes.tolist()]
    ignore_count = sum(len(scene.ignore_boxes) for scene in scenes)
    return {
        "frames": len(scenes),
        "boxes": len(heights),
        "labelled": sum(int((scene.identities != UNLABELLED).sum()) for scene in scenes),
        "identities": len(group_boxes_by_identity(scenes)),
        "median_height": round(np.median(heights or [0])),
        **({"ignore_regions": ignore_count} if ignore_count else {}),
    }


def _count_crops(scenes: Sequence[Scene]) -> dict[str, int]:
    junk = sum(not len(scene.boxes) for scene in scenes)
    return {"crops": len(scenes), "junk": junk, "identities": len(group_boxes_by_identity(scenes))}


def _find_problems(dataset: PersonSearchDataset) -> Iterator[str]:
    train, test, queries = dataset.train, dataset.test, dataset.queries
    try:
        require_frames(train + test)
    except InputError as error:
        yield f"{error} Without them only `score` works."
    train_boxes, test_boxes = group_boxes_by_identity(train), group_boxes_by_identity(test)
    if not train_boxes:
        yield "No training frame has a labelled person, so `train` cannot learn identities."
    if not queries:
        yield "There are no queries: no identity is in two test frames and in no training frame."
    if paths := {scene.path for scene in train} & {scene.path for scene in test}:
        yield f"{len(paths)} frames are both training and test frames, such as {min(paths).name}."
    if count := sum(query.identity in train_boxes for query in queries):
        yield f"{count} queries have identities from the training frames, which inflates metrics."
    if count := sum(set(test_boxes.get(query.identity, ())) <= {query.frame} for query in queries):
        yield f"{count} queries have an identity that is in no other test frame, and are skipped."
    if names := [scene.name for scene in train + test if _has_duplicate_identity(scene)]:
        yield f"{len(names)} frames give one identity to two boxes, such as {names[0]}."


def _has_duplicate_identity(scene: Scene) -> bool:
    identities = scene.identities[scene.identities != UNLABELLED].tolist()
    return len(set(identities)) < len(identities)
