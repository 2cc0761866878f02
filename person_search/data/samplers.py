"""Stateless samplers: each maps a position in an infinite sample stream to an instance index.

They depend only on the seed and the position, so a run resumes exactly and ranks need no
coordination.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from person_search.config.schema import PerDatasetConfig

type Sampler = Callable[[int], int]


class Stream(IntEnum):
    """Independent random streams. Changing a value changes the samples of a resumed run."""

    AUGMENTATION = 0
    EPOCH_ORDER = 1
    INSTANCES = 2
    BOX_JITTER = 3
    IDENTITY_GROUPS = 4


def create_rng(seed: int, stream: Stream, position: int) -> Generator:
    return np.random.default_rng([seed, stream, position])


def get_shuffled_index(position: int, count: int, seed: int) -> int:
    """Return the index at `position` when `count` indices are reshuffled for each epoch."""
    epoch, offset = divmod(position, count)
    return int(_get_epoch_order(count, seed, epoch)[offset])


@lru_cache(4)
def _get_epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return create_rng(seed, Stream.EPOCH_ORDER, epoch).permutation(count)


def _group_indices(keys: Iterable[int]) -> list[list[int]]:
    """Return the indices of each distinct key, in order of first occurrence."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


@dataclass(frozen=True)
class ShuffledSampler:
    """Samples each of `indices` once an epoch."""

    indices: range
    seed: int

    def __call__(self, position: int) -> int:
        return self.indices[get_shuffled_index(position, len(self.indices), self.seed)]


class IdentitySampler:
    """P x K sampling: `instance_count` consecutive instances of each identity in shuffled order."""

    def __init__(self, identities: list[int], instance_count: int, seed: int) -> None:
        self.instances_by_identity = _group_indices(identities)
        self.instance_count = instance_count
        self.seed = seed

    def __call__(self, position: int) -> int:
        slot, offset = divmod(position, self.instance_count)
        identity = get_shuffled_index(slot, len(self.instances_by_identity), self.seed)
        instances = self.instances_by_identity[identity]
        shuffled = create_rng(self.seed, Stream.INSTANCES, slot).permutation(instances)
        return int(shuffled[offset % len(instances)])


class PerDatasetSampler(IdentitySampler):
    """P x K sampling in which each group of P identities comes from one data set.

    Negatives then share the anchor's domain, so the domain is no shortcut to the identity.
    """

    def __init__(
        self,
        identities: list[int],
        dataset_indices: list[int],
        instance_count: int,
        config: PerDatasetConfig,
        seed: int,
    ) -> None:
        super().__init__(identities, instance_count, seed)
        self.group_size = config.identities
        self.identities_by_dataset = _group_indices(
            dataset_indices[instances[0]] for instances in self.instances_by_identity
        )
        weights = np.array([len(group) for group in self.identities_by_dataset]) ** config.exponent
        self.dataset_probabilities = weights / weights.sum()

    def __call__(self, position: int) -> int:
        slot, offset = divmod(position, self.instance_count)
        group, slot_in_group = divmod(slot, self.group_size)
        rng = create_rng(self.seed, Stream.IDENTITY_GROUPS, group)
        dataset = rng.choice(len(self.dataset_probabilities), p=self.dataset_probabilities)
        candidates = self.identities_by_dataset[dataset]
        chosen = rng.choice(len(candidates), min(self.group_size, len(candidates)), replace=False)
        instances = self.instances_by_identity[candidates[chosen[slot_in_group % len(chosen)]]]
        # Stratified sampling spreads an identity's instances over its cameras or its track.
        jitter = create_rng(self.seed, Stream.INSTANCES, position).random()
        return instances[int((offset + jitter) / self.instance_count * len(instances))]


@dataclass(frozen=True)
class InterleavedSampler:
    """Takes `secondary_fraction` of all runs of `run_length` positions from `secondary`."""

    primary: Sampler
    secondary: Sampler
    secondary_fraction: float
    run_length: int

    def __call__(self, position: int) -> int:
        run, offset = divmod(position, self.run_length)
        secondary_run = int(run * self.secondary_fraction)
        if int((run + 1) * self.secondary_fraction) > secondary_run:
            return self.secondary(secondary_run * self.run_length + offset)
        return self.primary((run - secondary_run) * self.run_length + offset)
