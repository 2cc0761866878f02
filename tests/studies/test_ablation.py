import numpy as np
import pytest

import person_search
from person_search import InputError
from person_search.data.datasets.registry import load_dataset
from person_search.engine.trainer import Trainer
from person_search.inference.detectors import PrecomputedDetector
from person_search.studies.ablation import build_embedder_dataset
from person_search.studies.variants import SeparateTraining, get_built_in_lists, load_variants

ABLATION_LIST = """
title: An ablation
base: bnneck-quick
variants:
  first: {curve: true}
  copy: {curve: true}
  f_t: {model.embedder.feature: f_t, curve: true}
"""


@pytest.fixture
def step_calls(monkeypatch):
    calls, step = [], Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda *args: calls.append(1) or step(*args))
    return calls


def test_equal_variants_share_runs_and_have_zero_gain(
    small_crops, crops, scenes, step_calls, tmp_path
):
    (tmp_path / "list.yaml").write_text(ABLATION_LIST)
    options = {"seeds": 2, "across": [scenes], "overrides": small_crops, "precision": "fp32"}
    rows = person_search.ablation(tmp_path / "list.yaml", crops, tmp_path, **options)

    assert len(step_calls) == 2 * 3  # seeds and steps, of one run for all three
    assert [row["test_set"] for row in rows] == [crops.name] * 3 + [scenes.name] * 3
    first, copy, other, *_ = rows
    assert copy["map_gain_low"] == copy["map_gain_high"] == 0 < first["seed_spread"]
    assert other["map_gain"] == pytest.approx(other["map"] - first["map"]) != 0
    assert len(list(tmp_path.glob("runs/*/snapshots/*"))) == 2 * 2

    assert person_search.ablation(tmp_path / "list.yaml", crops, tmp_path, **options) == rows
    assert len(step_calls) == 2 * 3


@pytest.mark.parametrize("name", get_built_in_lists())
def test_each_built_in_variant_differs_from_its_baseline(name):
    _, variants = load_variants(name, None, {})
    recipes = {variant.name: (variant.test_recipe, variant.separate) for variant in variants}
    assert all(recipes[variant.name] != recipes[variant.after] for variant in variants[1:])


@pytest.mark.parametrize("name", get_built_in_lists())
def test_each_built_in_list_runs(name, thorough, crops, scenes, tmp_path):
    if not thorough:
        pytest.skip("PERSON_SEARCH_THOROUGH is not set")
    _, variants = load_variants(name, None, {})
    overrides = {"train.steps": 2, "model.backbone.pretrained": None}
    if is_joint := variants[0].train_recipe.model.kind == "joint":
        overrides |= {
            "data.collage": [128, 128],
            "model.proposals.test_count": 4,
            "model.head.rois": 8,
        }
        overrides |= {"model.frames.short_side": 96, "model.crops": [48, 24]}
    data = scenes if is_joint else crops
    rows = person_search.ablation(
        name, data, tmp_path, seeds=1, overrides=overrides, precision="fp32"
    )

    assert [row["variant"] for row in rows] == [variant.name for variant in variants]
    assert (tmp_path / f"ablation-{name}.pdf").exists()


def test_embedder_dataset_has_configured_boxes_and_classes(scenes):
    data = load_dataset(scenes)
    frames = {
        scene.path.resolve(): (
            np.vstack([scene.boxes + 2, [0, 0, 9, 9]]),
            np.ones(len(scene.boxes) + 1),
        )
        for scene in data.train
    }
    config = SeparateTraining(boxes="detected", background=True, unlabelled=True)
    relabelled = build_embedder_dataset(data, PrecomputedDetector("", frames), config).train

    background = relabelled[0].identities[-1]
    for before, after in zip(data.train, relabelled, strict=True):
        assert (after.boxes[:-1] == before.boxes + 2).all()
        expected = np.where(before.identities < 0, background + 1, before.identities)
        assert after.identities.tolist() == [*expected, background]


def test_load_variants_reports_invalid_list(tmp_path):
    (tmp_path / "list.yaml").write_text(ABLATION_LIST.replace("copy: {", "copy: {after: later, "))
    with pytest.raises(InputError, match="'later', which is not above it"):
        load_variants(tmp_path / "list.yaml", None, {})
    with pytest.raises(InputError, match="Did you mean 'bnneck'"):
        load_variants("bneck", None, {})
