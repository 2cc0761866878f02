from dataclasses import astuple

import pytest

from person_search.config.loader import load_recipe
from person_search.engine.lr_scheduler import ScaledSchedule, TrainingState, get_lr_multiplier


def simulate_schedule(step_count, get_step_seconds, max_seconds=None):
    config, state = load_recipe("oim").train, TrainingState(max_seconds=max_seconds)
    multipliers = []
    while not state.finished:
        multipliers.append(get_lr_multiplier(config, state.progress))
        state.advance_step(step_count, get_step_seconds(state.step))
    return multipliers, state


def test_oim_schedule_decays_at_step_40000():
    multipliers, _ = simulate_schedule(50000, lambda _: 1)
    assert multipliers == [1] * 40000 + [0.1] * 10000


def test_schedule_completes_within_time_limit_when_steps_slow_down():
    multipliers, state = simulate_schedule(50000, lambda step: 1 if step < 40 else 2, 100)
    assert multipliers == [1] * 60 + [0.1] * 10
    assert state.seconds == 100


def test_schedule_is_unchanged_by_a_time_limit_that_is_not_reached():
    assert simulate_schedule(100, lambda _: 1, 1000)[0] == simulate_schedule(100, lambda _: 1)[0]


def test_lr_multiplier_with_warmup_and_cosine_decay():
    config = load_recipe("fast", {"train.warmup": 0.1}).train
    multipliers = [get_lr_multiplier(config, progress) for progress in (0.05, 0.5, 1)]
    assert multipliers == pytest.approx([0.497, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize(("batch", "expected"), [(64, False), (32, False), (16, False), (8, True)])
def test_micro_batch_is_small_below_16(batch, expected):
    config = load_recipe("bnneck", {"train.batch": batch}).train
    assert ScaledSchedule.from_config(config).has_small_micro_batch is expected


@pytest.mark.parametrize(
    ("recipe", "overrides", "world_size", "expected"),
    [
        ("seqnet", {}, 1, (44820, 5, 0.003, False)),
        ("seqnet", {"batch": 2}, 1, (44820, 5, 0.003, True)),
        ("seqnet", {"batch": 1, "accumulate": False}, 1, (224100, 1, 0.0006, True)),
        ("seqnet", {"batch": 10}, 1, (22410, 10, 0.006, False)),
        ("seqnet", {"batch": 1}, 3, (37350, 6, 0.0036, True)),
        ("oim-cpu", {"batch": 8}, 1, (1000, 8, 0.002, False)),
    ],
)
def test_scaled_schedule_preserves_sample_count(recipe, overrides, world_size, expected):
    config = load_recipe(recipe, {"train": overrides}).train
    assert astuple(ScaledSchedule.from_config(config, world_size)) == pytest.approx(expected)
