import pytest
import torch

from person_search.config.loader import load_recipe
from person_search.config.schema import CropAugmentationConfig
from person_search.data import batch_transforms
from person_search.engine.trainer import seed_rng

COUNT = 400


@pytest.fixture
def crops():
    """Copies of one image of noise."""
    with seed_rng(0, torch.device("cpu")):
        yield torch.rand(1, 3, 16, 8).expand(COUNT, -1, -1, -1)


def get_changed_mask(actual, original, tolerance=1e-4):
    return (actual - original).abs().amax((1, 2, 3)) > tolerance


@pytest.mark.parametrize(
    ("setting", "expected_fraction"),
    [
        ({}, 0),
        ({"box_jitter": True}, 1),
        ({"occlusion": 0.3}, 0.3),
        ({"erasing": 0.25}, 0.25),
        ({"color_jitter": 1}, 0.8),
        ({"grayscale": 0.1}, 0.1),
        ({"degradation": 0.5}, 1 - 0.75**3),  # two downscale factors, and noise
    ],
)
def test_augment_crops_changes_the_configured_fraction(crops, setting, expected_fraction):
    augmented = batch_transforms.augment_crops(crops, CropAugmentationConfig(**setting), 1)
    fraction = get_changed_mask(augmented, crops).float().mean().item()
    assert fraction == pytest.approx(expected_fraction, abs=0.07)
    assert augmented.shape == crops.shape
    assert 0 <= augmented.min() <= augmented.max() <= 1


def test_jitter_boxes_keeps_the_person_upright_and_sometimes_truncates_the_legs(crops):
    ramp = torch.linspace(0, 1, 16)[:, None].expand_as(crops)
    jittered = batch_transforms.jitter_boxes(ramp)
    assert jittered[:, :, 0].max() < 0.1
    assert 0.05 < (jittered[:, 0, -1, 0] < 0.85).float().mean() < 0.17


def test_occluder_is_another_identity_and_does_not_cover_the_head(crops):
    identities = (torch.arange(COUNT) // 4 % 2).float()[:, None, None, None].expand_as(crops)
    occluded = batch_transforms.augment_crops(identities, CropAugmentationConfig(occlusion=1), 4)
    assert get_changed_mask(occluded, identities).all()
    assert occluded[:, :, 0, 3:5].allclose(identities[:, :, 0, 3:5], atol=0.5)


def test_mix_appearances_changes_only_the_returned_mask(crops):
    crops = torch.rand_like(crops)
    mixed, is_selected = batch_transforms.mix_appearances(crops, 0.5, 4)
    assert is_selected.float().mean().item() == pytest.approx(0.5, abs=0.07)
    assert mixed[~is_selected].equal(crops[~is_selected])
    changed_fraction = get_changed_mask(mixed, crops)[is_selected].float().mean().item()
    assert changed_fraction == pytest.approx(1 - 0.7 * 0.65 * 0.7, abs=0.1)


def test_batch_transforms_read_no_tensor_values_on_the_host():
    """Meta tensors have no values, so any host synchronisation raises."""
    crops = torch.empty(8, 3, 16, 8, device="meta")
    config = load_recipe("vit").data.crop_augmentation
    mixed, _ = batch_transforms.mix_appearances(crops, 0.5, 4)
    assert batch_transforms.augment_crops(mixed, config, 4).is_meta
