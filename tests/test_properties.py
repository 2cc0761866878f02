"""Property tests on seeded random inputs."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from person_search import InputError, People, Protocol
from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.data.datasets.coco import AnnotatedImage, write_coco
from person_search.data.datasets.registry import load_dataset
from person_search.data.splits import sample_queries
from person_search.data.transforms import Sample
from person_search.evaluation.metrics import compute_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import Results

IDENTITY_COUNT = 8


@pytest.fixture(params=range(8))
def rng(request):
    return np.random.default_rng(request.param)


def sample_disjoint_boxes(rng, count):
    starts = np.column_stack([50 * np.arange(count), np.zeros(count)]) + rng.integers(
        0, 10, (count, 2)
    )
    return np.hstack([starts, starts + rng.integers(20, 40, (count, 2))]).astype(np.float32)


@pytest.fixture
def dataset(rng):
    frame_labels = [rng.permutation(IDENTITY_COUNT)[: rng.integers(5)] for _ in range(20)]
    test = [
        make_scene(str(index), Path(), sample_disjoint_boxes(rng, len(labels)), labels)
        for index, labels in enumerate(frame_labels)
    ]
    return PersonSearchDataset(Path(), "synthetic", [], test, sample_queries([], test))


def compute_all_metrics(dataset, detections):
    queries = np.eye(IDENTITY_COUNT)[[query.identity for query in dataset.queries]]
    results = Results.gather([scene.name for scene in dataset.test], detections, queries)
    return asdict(compute_metrics(results, dataset, build_trials(dataset, Protocol()), Protocol()))


def make_perfect_detections(dataset):
    return [
        People(s.boxes, np.ones(len(s.boxes)), np.eye(IDENTITY_COUNT)[s.identities])
        for s in dataset.test
    ]


def test_perfect_results_score_one(dataset):
    fractions = {
        key: value
        for key, value in compute_all_metrics(dataset, make_perfect_detections(dataset)).items()
        if "queries" not in key
    }
    assert fractions == pytest.approx(dict.fromkeys(fractions, 1))


def test_metrics_are_independent_of_detection_order(dataset, rng):
    def perturb(people):
        boxes = people.boxes.repeat(2, 0) + rng.uniform(-8, 8, (2 * len(people), 4))
        embeddings = people.embeddings.repeat(2, 0) + rng.integers(
            2, size=(len(boxes), IDENTITY_COUNT)
        )
        return People(boxes, rng.uniform(0.3, 1, len(boxes)), embeddings)

    detections = [perturb(people) for people in make_perfect_detections(dataset)]
    shuffled = [people[rng.permutation(len(people))] for people in detections]
    assert 0 < compute_all_metrics(dataset, detections)["map"] < 1
    assert compute_all_metrics(dataset, shuffled) == pytest.approx(
        compute_all_metrics(dataset, detections)
    )


def test_all_tied_ranking_scores_chance(dataset):
    tied = [
        replace(people, embeddings=np.ones_like(people.embeddings))
        for people in make_perfect_detections(dataset)
    ]
    detection_count = sum(map(len, tied))
    chance_ap = [
        trial.positives / (detection_count - len(tied[dataset.queries[trial.query].frame]))
        for trial in build_trials(dataset, Protocol())
    ]
    assert (
        compute_all_metrics(dataset, tied)["map"],
        compute_all_metrics(dataset, tied)["top1"],
    ) == pytest.approx((np.mean(chance_ap), 0))


def draw_sample(rng):
    pixels, boxes = np.zeros((60, 250, 3), np.uint8), sample_disjoint_boxes(rng, 5)
    for number, (left, top, right, bottom) in enumerate(boxes.astype(int)):
        pixels[top:bottom, left:right] = 50 * (number + 1)
    return Sample(pixels, boxes, np.arange(5))


def test_boxes_follow_pixels_through_transforms(rng):
    sample = draw_sample(rng).resize(*rng.integers((60, 250), (200, 600)).tolist()).hflip()
    pixels, boxes, identities, *_ = sample.crop(*rng.integers(-5, 9, 2).tolist(), 170, 300)

    assert len(boxes)
    for box, identity in zip(boxes, identities, strict=True):
        inside = pixels[..., 0] == 50 * (identity + 1)
        [rows], [columns] = (inside.sum(1) > 8).nonzero(), (inside.sum(0) > 8).nonzero()
        middle = pixels[round(box[1::2].mean()), round(box[::2].mean()), 0]
        assert middle == 50 * (identity + 1)
        assert np.isin(np.round([box[1] + 4, box[3] - 4]), rows).all()
        assert np.isin(np.round([box[0] + 4, box[2] - 4]), columns).all()


def test_coco_round_trips_and_rejects_corrupt_bytes(rng, tmp_path):
    samples = [AnnotatedImage(*draw_sample(rng)[:3]) for _ in range(3)]
    for split in ("train", "test"):
        write_coco(tmp_path, split, samples)
    for sample, scene in zip(samples, load_dataset(tmp_path).train, strict=True):
        assert (scene.boxes == sample.boxes).all()
        assert (scene.identities == sample.identities).all()

    content, error_count = (tmp_path / "train.json").read_bytes(), 0
    for index in rng.integers(len(content), size=40):
        (tmp_path / "train.json").write_bytes(content[:index] + rng.bytes(1) + content[index + 1 :])
        try:
            assert len(load_dataset(tmp_path).train) == 3
        except InputError:
            error_count += 1
    assert error_count > 10
