import numpy as np
import pytest

from person_search.config.schema import PerDatasetConfig
from person_search.data.samplers import InterleavedSampler, PerDatasetSampler, ShuffledSampler


def test_shuffled_sampler_visits_each_index_once_per_epoch():
    sampler = ShuffledSampler(range(10, 20), seed=0)
    first, second = np.reshape([sampler(position) for position in range(20)], (2, 10)).tolist()
    assert sorted(first) == sorted(second) == list(range(10, 20))
    assert first != second


def test_per_dataset_sampler_draws_each_group_from_one_weighted_dataset():
    identities = np.repeat(range(16 + 81), 8)
    datasets = (identities >= 16).astype(int)
    config = PerDatasetConfig(identities=3)
    sampler = PerDatasetSampler(identities.tolist(), datasets.tolist(), 2, config, seed=0)

    indices = np.reshape([sampler(position) for position in range(6000)], (1000, 3, 2))

    assert (identities[indices[..., 0]] == identities[indices[..., 1]]).all()
    assert all(len(set(group)) == 3 for group in identities[indices[..., 0]])
    assert (datasets[indices] == datasets[indices[:, :1, :1]]).all()
    assert datasets[indices].mean() == pytest.approx(27 / (8 + 27), abs=0.04)
    assert (indices % 8 // 4 == [0, 1]).all()  # one instance from each half of a track


def test_per_dataset_sampler_repeats_identities_of_a_small_dataset():
    sampler = PerDatasetSampler([0, 1], [0, 0], 2, PerDatasetConfig(identities=4), seed=0)
    assert sorted(sampler(position) for position in range(8)) == 4 * [0] + 4 * [1]


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0.25, [0, 1, 2, 3, 4, 5, 100, 101, 6, 7]), (1, list(range(100, 110)))],
)
def test_interleaved_sampler_keeps_runs_whole(fraction, expected):
    sampler = InterleavedSampler(int, lambda position: 100 + position, fraction, run_length=2)
    assert [sampler(position) for position in range(10)] == expected
