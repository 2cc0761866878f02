import logging
import math

import numpy as np
import pytest
from safetensors.torch import load_file

import person_search
from person_search.data.datasets.registry import load_dataset
from person_search.engine.calibration import (
    TARGET_FALSE_POSITIVE_RATE,
    compute_match_threshold,
    fit_match_threshold,
    fit_whitening,
)
from person_search.inference.device import Runtime
from person_search.inference.predictor import build_predictor
from person_search.models.weights import load_weights
from person_search.structures import l2_normalize


def test_match_threshold_gives_the_target_false_positive_rate():
    rng = np.random.default_rng(0)

    def sample_embeddings():
        return l2_normalize(rng.normal(size=(200, 1, 32)) + rng.normal(size=(200, 5, 32)))

    threshold = compute_match_threshold(list(sample_embeddings()))
    queries, gallery = (sample_embeddings().reshape(-1, 32) for _ in range(2))
    rate = ((queries @ gallery.T).max(1) >= threshold).mean()
    assert TARGET_FALSE_POSITIVE_RATE / 3 < rate < TARGET_FALSE_POSITIVE_RATE * 3


def test_stored_threshold_separates_unseen_identities(model, run_directory, scenes):
    test_scenes = load_dataset(scenes).test
    embeddings = np.concatenate([model.embed(scene.path, scene.boxes) for scene in test_scenes])
    identities = np.concatenate([scene.identities for scene in test_scenes])
    is_likely = embeddings @ embeddings.T >= model.threshold
    is_same = identities[:, None] == identities

    assert person_search.inspect(run_directory)["threshold"] == model.threshold
    assert is_likely[~is_same].mean() < 0.02 < 0.3 < is_likely[is_same].mean()


def test_whitening_is_fitted_after_the_last_step(run_directory):
    assert load_file(run_directory / "model.safetensors")["whitening.directions"].any()


@pytest.mark.parametrize(
    ("scene_count", "max_image_count", "timeout", "cause"),
    [
        (2, 1000, math.inf, "the data has"),
        (None, 1000, 0, "time limit leaves for it. Raise `max_minutes`"),
        (None, 1, math.inf, "Raise train.steps"),
    ],
)
def test_skipped_threshold_names_its_cause(
    run_directory, more_scenes, caplog, scene_count, max_image_count, timeout, cause
):
    caplog.set_level(logging.INFO, "person_search")
    predictor = build_predictor(load_weights(run_directory).network, Runtime.from_options("cpu"))
    test_scenes = load_dataset(more_scenes).test[:scene_count]
    fit_match_threshold(predictor, test_scenes, set(), max_image_count, timeout)
    assert cause in caplog.text


def test_whitening_is_unchanged_after_a_timeout(run_directory, more_scenes, caplog):
    caplog.set_level(logging.INFO, "person_search")
    network = load_weights(run_directory).network
    expected = network.whitening.directions.clone()
    predictor = build_predictor(network, Runtime.from_options("cpu"))
    fit_whitening(predictor, load_dataset(more_scenes).train, timeout=0)
    assert network.whitening.directions.equal(expected)
    assert "`max_minutes`" in caplog.text
