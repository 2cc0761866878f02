from pathlib import Path

import numpy as np
import pytest

from person_search import Protocol, generate_scenes
from person_search.data.datasets.base import group_boxes_by_identity, make_scene
from person_search.data.datasets.registry import load_dataset
from person_search.data.splits import hold_out, sample_queries, split_by_identity
from person_search.evaluation.protocol import build_trials


def make_scenes(*identities):
    return [
        make_scene(str(frame), Path(), np.tile([0.0, 0, 9, 9], (len(labels), 1)), labels)
        for frame, labels in enumerate(identities)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_query_identities_are_disjoint_from_training(seed):
    rng = np.random.default_rng(seed)
    scenes = make_scenes(*(rng.choice(60, 2, replace=False) for _ in range(100)))

    train, test = split_by_identity(scenes)
    queries = sample_queries(train, test)

    assert len(train) + len(test) == 100
    assert 20 <= len(test) <= 30
    assert queries
    assert not {query.identity for query in queries} & set(group_boxes_by_identity(train))
    assert all(len(group_boxes_by_identity(test)[query.identity]) >= 2 for query in queries)
    assert split_by_identity(scenes) == (train, test)


def test_split_of_tiny_dataset_has_a_test_identity():
    train, test = split_by_identity(make_scenes([1], [1], [1], [2], [2]))
    assert {query.identity for query in sample_queries(train, test)} == {2}


def test_split_keeps_all_frames_for_training_if_identities_are_inseparable():
    assert split_by_identity(make_scenes([1, 2], [1, 2], [1, 2]))[1] == []


def test_hold_out_uses_only_training_frames(scenes):
    dataset = load_dataset(scenes)
    validation = hold_out(dataset, 0.3)
    assert set(validation.train) | set(validation.test) == set(dataset.train)
    assert not {query.identity for query in validation.queries} & set(
        group_boxes_by_identity(validation.train)
    )


def test_sampled_galleries_are_nested_and_keep_positives(scenes):
    dataset = load_dataset(scenes)
    sizes = (build_trials(dataset, Protocol(gallery_size=size)) for size in (2, 10, "all"))
    for small, large, full in zip(*sizes, strict=True):
        assert set(full.targets) <= set(small.gallery) <= set(large.gallery) <= set(full.gallery)
        assert len(small.gallery) == max(2, full.positives)
        assert len(large.gallery) == max(10, full.positives)


def test_generate_scenes_is_seeded(tmp_path):
    def generate_files(name, seed):
        root = generate_scenes(tmp_path / name, frames=6, people=6, seed=seed)
        return [path.read_bytes() for path in sorted(root.rglob("*.*"))]

    assert generate_files("a", seed=1) == generate_files("b", seed=1) != generate_files("c", seed=2)
