"""Unsupervised adaptation of embeddings to an index's scenes, by within-track whitening.

Two views of one track are a positive pair, and two tracks that share a frame are a negative pair.
Other pairs may be one person who left and came back, so they are not used.
"""

import math
import time
from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from person_search.errors import InputError
from person_search.layers.whitening import MAX_ADAPTATION_RANK, Whitening
from person_search.retrieval.index import Index

MIN_TRACK_COUNT, MAX_TRACK_COUNT = 20, 2000
MAX_VIEWS_PER_TRACK = 12
TRACK_GROUP_SIZE = 16  # consecutive tracks are sampled together, because they share frames
BLOCK_COUNT, HELD_OUT_BLOCKS = 10, (2, 7)  # of consecutive tracks, for the same reason
DAMPING_CANDIDATES = 1, 4, 16


class TrackViews(NamedTuple):
    embeddings: Tensor  # (N, D)
    frames: set[tuple[int, float]]  # the source id and time of every detection


class Adaptation(NamedTuple):
    """A layer for a model's embeddings, and the held-out pairs' average precision around it."""

    whitening: Whitening
    before: float
    after: float


def read_tracks(index: Index, deadline: float) -> list[TrackViews]:
    """Return a sample of an index's tracks in order, as many as can be read by `deadline`."""
    tracks = []
    with index.transaction():
        groups = list(batched(index.list_tracks(), TRACK_GROUP_SIZE, strict=False))
        selected = _select_evenly(groups, math.ceil(MAX_TRACK_COUNT / TRACK_GROUP_SIZE))
        for source_id, track_id in chain.from_iterable(selected):
            detections = index.list_track_detections(source_id, track_id)
            ids = [view[0] for view in _select_evenly(detections, MAX_VIEWS_PER_TRACK)]
            embeddings = torch.from_numpy(index.read_embeddings(np.array(ids))[1])
            tracks.append(TrackViews(embeddings, {(source_id, view[1]) for view in detections}))
            if len(tracks) >= MIN_TRACK_COUNT and time.monotonic() > deadline:
                break
    return tracks


def fit_adaptation(tracks: Sequence[TrackViews]) -> Adaptation:
    """Choose the damping on held-out tracks, then fit the whitening to all of `tracks`."""
    remedy = "Index more video with several people in view, or use a higher `rate`."
    if len(tracks) < MIN_TRACK_COUNT:
        raise InputError(
            f"Expected at least {MIN_TRACK_COUNT} tracks of two or more frames in the index, got "
            f"{len(tracks)}. {remedy}"
        )
    train: list[TrackViews] = []
    held_out: list[TrackViews] = []
    for index, track in enumerate(tracks):
        (held_out if index * BLOCK_COUNT // len(tracks) in HELD_OUT_BLOCKS else train).append(track)
    is_positive, is_negative = get_pair_masks(held_out)
    if not is_negative.any():
        raise InputError(f"No two of the {len(held_out)} held-out tracks share a frame. {remedy}")

    def compute_precision(embeddings: Tensor) -> float:
        similarities, is_known = embeddings @ embeddings.T, is_positive | is_negative
        return float(average_precision_score(is_positive[is_known], similarities[is_known]))

    embeddings = torch.cat([track.embeddings for track in held_out])
    after, damping = max(
        (compute_precision(_fit_whitening(train, damping)(embeddings)), damping)
        for damping in DAMPING_CANDIDATES
    )
    return Adaptation(_fit_whitening(tracks, damping), compute_precision(embeddings), after)


def get_pair_masks(tracks: Sequence[TrackViews]) -> tuple[Tensor, Tensor]:
    """Return which pairs (N, N) of the tracks' views are positive, and which are negative."""
    labels = torch.repeat_interleave(torch.tensor([len(track.embeddings) for track in tracks]))
    co_occurs = torch.tensor([[not a.frames.isdisjoint(b.frames) for b in tracks] for a in tracks])
    is_same = labels[:, None] == labels
    is_negative = co_occurs[labels][:, labels] & ~is_same
    return is_same.fill_diagonal_(False), is_negative


def _fit_whitening(tracks: Sequence[TrackViews], damping: float) -> Whitening:
    whitening = Whitening(tracks[0].embeddings.shape[1], MAX_ADAPTATION_RANK)
    whitening.fit([track.embeddings for track in tracks], damping)
    return whitening


def _select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]
