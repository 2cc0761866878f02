from typing import NamedTuple

import pytest
from training_hooks import assert_resume_is_exact, read_csv

import person_search
from person_search import InputError
from person_search.engine.trainer import Trainer


class StepRecord(NamedTuple):
    stage_name: str
    crop_count: int
    changed_keys: set


@pytest.fixture
def step_records(monkeypatch):
    records, run_step = [], Trainer.run_step

    def run_and_record_step(trainer, micro_batches):
        state = trainer.network.state_dict()
        previous = {key: tensor.clone() for key, tensor in state.items()}
        metrics = run_step(trainer, micro_batches)
        changed_keys = {key for key, tensor in state.items() if not tensor.equal(previous[key])}
        crop_count = sum(len(batch.crops) for batch in micro_batches if batch.crops is not None)
        records.append(StepRecord(trainer.stage.name, crop_count, changed_keys))
        return metrics

    monkeypatch.setattr(Trainer, "run_step", run_and_record_step)
    return records


@pytest.mark.parametrize("joint", [False, True])
def test_rpp_second_phase_trains_only_the_part_classifier(
    step_records, tiny_config, small_crops, scenes, tmp_path, joint
):
    recipe = tiny_config if joint else "pcb-rpp"
    overrides = {"model.embedder.kind": "rpp"} if joint else small_crops
    person_search.train(recipe, scenes, tmp_path, overrides=overrides | {"train.steps": 1})

    first, second, third = (record.changed_keys for record in step_records)
    classifier = {"embedder.part_classifier.weight", "embedder.part_classifier.bias"}
    assert second == classifier
    assert not first & classifier
    assert {"backbone.body.conv1.weight", "backbone.body.bn1.running_mean"} <= first & third
    assert classifier < third
    assert {path.name for path in tmp_path.glob("parts*")} == {"parts-pcb.png", "parts-rpp.png"}


def test_resume_between_stages_is_bit_identical(small_crops, crops, tmp_path):
    assert_resume_is_exact(5, "pcb-rpp", crops, tmp_path, small_crops)


def test_crop_stage_trains_classifier_before_detector(step_records, tiny_config, scenes, tmp_path):
    softmax = {"background": True, "sampled": 5}
    embedder = {"kind": "projection", "oim": None, "softmax": softmax}
    overrides = {"model.embedder": embedder, "train": {"crop_stage": 0.5, "steps": 4}}
    person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)

    assert [record[:2] for record in step_records] == 2 * [("crops", 32)] + 2 * [("frames", 0)]
    expected = [False, False, True, True]
    assert ["rpn.head.conv.weight" in record.changed_keys for record in step_records] == expected
    assert all("criterion.0.classifier.weight" in record.changed_keys for record in step_records)
    assert ["loss_box_reg" in row for row in read_csv(tmp_path / "curves.csv")] == expected


def test_one_step_network_rejects_crop_datasets(tiny_config, scenes, crops, tmp_path):
    with pytest.raises(InputError, match=r"model\.embed_crops"):
        person_search.train(tiny_config, [scenes, crops], tmp_path)
