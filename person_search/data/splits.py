"""Seeded identity-disjoint splits and queries, for datasets that define none."""

from collections.abc import Sequence

import numpy as np

from person_search.data.datasets.base import PersonSearchDataset, group_boxes_by_identity
from person_search.errors import InputError
from person_search.structures import Query, Scene

TEST_FRACTION = 0.3
QUERIES_PER_IDENTITY = 3
# RandomState's streams are fixed across NumPy releases, which keeps the protocols reproducible.
SEED = 0


def split_by_identity(
    scenes: Sequence[Scene], test_fraction: float = TEST_FRACTION
) -> tuple[list[Scene], list[Scene]]:
    """Return training and test scenes. Every frame that contains a test identity is a test frame.

    Identities are sampled while their frames fit in `test_fraction` of the labelled frames. If none
    fits, the one with the fewest frames is taken, provided that a labelled training frame remains.
    """
    rng = np.random.RandomState(SEED)
    tracks = [set(frames) for frames in group_boxes_by_identity(scenes).values()]
    labelled_frames = set().union(*tracks)
    candidates = [track for track in tracks if 2 <= len(track) < len(labelled_frames)]
    max_frame_count = test_fraction * len(labelled_frames)
    test_frames: set[int] = set()
    for index in rng.permutation(len(candidates)):
        if len(test_frames) + len(candidates[index] - test_frames) <= max_frame_count:
            test_frames |= candidates[index]
    test_frames = test_frames or min(candidates, key=len, default=set())
    unlabelled = [frame for frame in range(len(scenes)) if frame not in labelled_frames]
    test_frames |= set(
        rng.permutation(unlabelled)[: round(test_fraction * len(unlabelled))].tolist()
    )
    return (
        [scene for frame, scene in enumerate(scenes) if frame not in test_frames],
        [scene for frame, scene in enumerate(scenes) if frame in test_frames],
    )


def sample_queries(train: Sequence[Scene], test: Sequence[Scene]) -> list[Query]:
    """Sample queries of each identity that is in two or more test scenes and no training scene."""
    rng = np.random.RandomState(SEED)
    train_identities = group_boxes_by_identity(train)
    return [
        Query(frame, boxes[frame], identity)
        for identity, boxes in group_boxes_by_identity(test).items()
        if identity not in train_identities and len(boxes) >= 2
        for frame in sorted(rng.permutation(list(boxes))[:QUERIES_PER_IDENTITY].tolist())
    ]


def hold_out(dataset: PersonSearchDataset, fraction: float) -> PersonSearchDataset:
    """Split `dataset.train` again, and return a dataset whose test split is the validation part."""
    train, test = split_by_identity(dataset.train, fraction)
    if not (queries := sample_queries(train, test)):
        raise InputError(
            f"{dataset.root} has too few training identities for data.holdout={fraction:g}. Set it "
            "to 0."
        )
    return PersonSearchDataset(
        dataset.root, dataset.format, train, test, queries, is_crop_dataset=dataset.is_crop_dataset
    )
