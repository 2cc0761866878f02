"""Construction of each query's gallery."""

from dataclasses import replace

import numpy as np

from person_search.config.options import Protocol
from person_search.data.datasets.base import (
    PersonSearchDataset,
    get_camera_indices,
    group_boxes_by_identity,
)
from person_search.errors import InputError
from person_search.structures import IntArray, Trial


def build_trials(dataset: PersonSearchDataset, protocol: Protocol) -> list[Trial]:
    """Return a trial for each query of the protocol, including those with no positive."""
    if dataset.is_crop_dataset or protocol.crops:
        raise InputError("This requires whole frames. Crops can be scored with `evaluate`.")
    if protocol.rerank:
        raise InputError("`rerank` applies to crops. Add `crops=True`, or use `context=True`.")
    if not dataset.queries:
        raise InputError(
            f"{dataset.root} has no queries. It needs an identity that is in two or more test "
            "frames and in no training frame."
        )
    if protocol.cross_camera and len({scene.camera for scene in dataset.test}) < 2:
        raise InputError(f"`cross_camera` requires two cameras, and {dataset.root} names fewer.")
    build = _load_fixed_trials if dataset.galleries else _build_open_trials
    trials = build(dataset, protocol)
    if not any(trial.positives for trial in trials):
        raise InputError(
            f"No query of {dataset.root} has a positive in its gallery"
            + (": no identity appears in two cameras." if protocol.cross_camera else ".")
        )
    return trials


def _load_fixed_trials(dataset: PersonSearchDataset, protocol: Protocol) -> list[Trial]:
    """Return the trials that the benchmark defines."""
    galleries = dataset.galleries
    assert galleries
    size = protocol.gallery_size or galleries.default_size
    if size == "all":
        trials = galleries.load_trials(protocol.subset or min(galleries.available_sizes))
        return [_expand_gallery(trial, dataset) for trial in trials]
    if not protocol.subset and size not in galleries.defined_sizes:
        raise InputError(
            f"{dataset.format} does not define `gallery_size={size}`. "
            f"Choose from: {', '.join(map(str, galleries.available_sizes))}, all."
        )
    return galleries.load_trials(protocol.subset or size)


def _expand_gallery(trial: Trial, dataset: PersonSearchDataset) -> Trial:
    """Return `trial` with every test frame but the query's as its gallery."""
    query_frame = dataset.queries[trial.query].frame
    targets = {frame: box for frame, box in trial.targets.items() if frame != query_frame}
    gallery = np.delete(np.arange(len(dataset.test), dtype=np.int32), query_frame)
    return Trial(trial.query, gallery, targets, trial.positives - (query_frame in trial.targets))


def _build_open_trials(dataset: PersonSearchDataset, protocol: Protocol) -> list[Trial]:
    """Search every test frame except the query's (or its camera's), up to the gallery size."""
    if protocol.subset:
        raise InputError(
            f"`subset={protocol.subset!r}` requires CUHK-SYSU, and {dataset.root} is "
            f"{dataset.format}."
        )
    identity_boxes = group_boxes_by_identity(dataset.test)
    groups: IntArray = np.arange(len(dataset.test))
    if protocol.cross_camera:
        groups = get_camera_indices(dataset.test)
    trials = []
    for index, query in enumerate(dataset.queries):
        in_gallery = groups != groups[query.frame]
        boxes = identity_boxes.get(query.identity, {})
        targets = {frame: box for frame, box in boxes.items() if in_gallery[frame]}
        gallery = np.flatnonzero(in_gallery).astype(np.int32)
        trials.append(Trial(index, gallery, targets, len(targets)))
    if isinstance(size := protocol.gallery_size, int):
        return [_subsample_gallery(trial, size) for trial in trials]
    return trials


def _subsample_gallery(trial: Trial, size: int) -> Trial:
    """Keep every positive frame and sample the rest. A larger gallery contains each smaller one."""
    shuffled = np.random.RandomState(trial.query).permutation(trial.gallery)
    is_positive = np.isin(shuffled, list(trial.targets))
    negatives = shuffled[~is_positive][: max(0, size - trial.positives)]
    return replace(trial, gallery=np.sort(np.concatenate([shuffled[is_positive], negatives])))
