"""Closed-form fits after the last step: the whitening and the match threshold."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import batched

import numpy as np
import torch

from person_search.data.datasets.base import group_boxes_by_identity
from person_search.data.transforms import Sample
from person_search.errors import InputError
from person_search.inference.predictor import ReIDPredictor
from person_search.inference.protocols import Predictor
from person_search.media.image import read_image
from person_search.structures import UNLABELLED, FloatArray, Scene, l2_normalize
from person_search.utils.logging import logger

# Fractions of a run's time limit.
WHITENING_TIME_FRACTION = 0.04
THRESHOLD_TIME_FRACTION = 0.02
MAX_FRAMES = 1000
MAX_CROPS = 6000
WHITENING_VIEWS_PER_IDENTITY = 8
THRESHOLD_VIEWS_PER_IDENTITY = 32
CROP_BATCH_SIZE = 32
MIN_IDENTITY_COUNT = 10  # with fewer, either fit would overfit to those identities
TARGET_FALSE_POSITIVE_RATE = 0.02


def fit_whitening(predictor: ReIDPredictor, scenes: Sequence[Scene], timeout: float) -> None:
    """Fit the network's whitening to training identities, embedded for at most `timeout` seconds.

    With too few identities the current whitening, such as a fine-tuned model's, is kept. Training
    batches would be cheaper to use, but their variance is mostly that of the augmentation.
    """
    whitening = predictor.network.whitening
    assert whitening is not None
    previous_state = deepcopy(whitening.state_dict())
    whitening.reset()
    selected = _select_scenes(scenes, WHITENING_VIEWS_PER_IDENTITY)
    embeddings, timed_out = _embed_identities(predictor, selected, timeout)
    groups = [torch.from_numpy(group) for group in embeddings.values() if len(group) > 1]
    if len(groups) >= MIN_IDENTITY_COUNT:
        whitening.fit(groups, predictor.network.config.damping)
        return
    whitening.load_state_dict(previous_state)
    logger.info(
        "The whitening is unchanged: it needs %d training identities with two views, but %s.",
        MIN_IDENTITY_COUNT,
        _describe_timeout(len(groups), timeout) if timed_out else f"the data has {len(groups)}",
    )


def fit_match_threshold(
    predictor: ReIDPredictor,
    scenes: Sequence[Scene],
    training_identities: set[int],
    max_image_count: int,
    timeout: float,
) -> None:
    """Set the network's match threshold from the identities in `scenes` that it did not train on.

    With too few identities the current threshold, such as a fine-tuned model's, is kept.
    """
    network = predictor.network
    selected = _select_scenes(scenes, THRESHOLD_VIEWS_PER_IDENTITY)
    embeddings, timed_out = _embed_identities(predictor, selected[:max_image_count], timeout)
    groups = [group for key, group in embeddings.items() if key not in training_identities]
    if len(groups) >= MIN_IDENTITY_COUNT:
        network.threshold = compute_match_threshold(groups)
        logger.info(
            "The match threshold is %.3f, from %d held-out identities.",
            network.threshold,
            len(groups),
        )
        return
    if timed_out:
        cause = _describe_timeout(len(groups), timeout)
    elif len(selected) > max_image_count:
        cause = (
            f"only {len(groups)} were found in {max_image_count} images, as many as the run "
            "trained on. Raise train.steps or `max_minutes`"
        )
    else:
        cause = f"the data has {len(groups)}"
    logger.info(
        "A match threshold needs %d held-out identities, but %s. %s",
        MIN_IDENTITY_COUNT,
        cause,
        "No match will be marked likely."
        if network.threshold is None
        else f"The starting model's threshold, {network.threshold:.3f}, is kept.",
    )


def embed_labelled_identities(predictor: Predictor, scenes: Sequence[Scene]) -> list[FloatArray]:
    """Return each identity's embeddings (N_i, D), from as many images as a threshold's fit uses."""
    selected = _select_scenes(scenes, THRESHOLD_VIEWS_PER_IDENTITY)
    return list(_embed_identities(predictor, selected, math.inf)[0].values())


def compute_match_threshold(embeddings_by_identity: Sequence[FloatArray]) -> float:
    """Return the similarity that the best impostor exceeds for `TARGET_FALSE_POSITIVE_RATE`.

    Each of an identity's embeddings (N_i, D) is a query against those of all other identities.
    """
    gallery = np.concatenate(embeddings_by_identity)
    counts = [len(group) for group in embeddings_by_identity]
    labels = np.repeat(range(len(counts)), counts)
    impostor_similarities = [
        (queries @ gallery.T)[:, labels != label].max(1)
        for label, queries in enumerate(embeddings_by_identity)
    ]
    return float(np.quantile(np.concatenate(impostor_similarities), 1 - TARGET_FALSE_POSITIVE_RATE))


def _describe_timeout(identity_count: int, timeout: float) -> str:
    return (
        f"only {identity_count} were embedded in the {timeout:.2g} s that the time limit leaves "
        "for it. Raise `max_minutes`"
    )


def _embed_identities(
    predictor: Predictor, scenes: Sequence[Scene], timeout: float
) -> tuple[dict[int, FloatArray], bool]:
    """Return each identity's embeddings (N_i, D) at its boxes, and whether `timeout` expired."""
    deadline, timed_out = time.monotonic() + timeout, False
    embeddings_by_identity = defaultdict(list)
    are_crops = all(scene.is_crop for scene in scenes)
    for batch in batched(_load_samples(scenes), CROP_BATCH_SIZE if are_crops else 1, strict=False):
        if timed_out := time.monotonic() > deadline:
            break
        if are_crops:
            embeddings = l2_normalize(predictor.embed_crops([sample.pixels for sample in batch]))
        else:
            embeddings = predictor.encode_image(batch[0].pixels).embed(batch[0].boxes)
        identities = np.concatenate([sample.identities for sample in batch]).tolist()
        for identity, embedding in zip(identities, embeddings, strict=True):
            embeddings_by_identity[identity].append(embedding)
    return {key: np.stack(group) for key, group in embeddings_by_identity.items()}, timed_out


def _load_samples(scenes: Sequence[Scene]) -> Iterator[Sample]:
    """Yield each scene with its labelled boxes. An unreadable test frame must not fail the run."""
    for scene in scenes:
        labelled = scene.identities != UNLABELLED
        with suppress(InputError):
            yield Sample(read_image(scene.path), scene.boxes[labelled], scene.identities[labelled])


def _select_scenes(scenes: Sequence[Scene], views_per_identity: int) -> list[Scene]:
    """Order scenes by identity, so that any prefix holds several views of its identities."""
    rng = np.random.default_rng(0)
    tracks = [list(boxes) for boxes in group_boxes_by_identity(scenes).values() if len(boxes) > 1]
    indices = [
        index
        for track in rng.permutation(len(tracks))
        for index in rng.permutation(tracks[track])[:views_per_identity].tolist()
    ]
    selected = [scenes[index] for index in dict.fromkeys(indices)]
    return selected[: MAX_CROPS if all(scene.is_crop for scene in selected) else MAX_FRAMES]
