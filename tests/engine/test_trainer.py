import numpy as np
import pytest
import torch

from person_search.config.loader import load_recipe
from person_search.data.build import BatchElement, collate_micro_batches
from person_search.data.datasets.base import (
    concat_datasets,
    group_boxes_by_identity,
    relabel_identities,
)
from person_search.data.datasets.registry import load_dataset
from person_search.data.train_datasets import convert_image, convert_to_tensors
from person_search.data.transforms import Sample
from person_search.engine.trainer import Trainer
from person_search.inference.device import Runtime

CPU = Runtime.from_options("cpu")
SMALL_NETWORK = {
    "model.backbone": {"name": "resnet18", "pretrained": None},
    "model.proposals.channels": 16,
    "model.head": {"roi_size": [4, 4], "rois": 8},
}


def create_element(*identities, crop_count=0, **annotations):
    pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    boxes = np.tile(np.float32([20, 10, 50, 90]), (len(identities), 1))
    sample = Sample(pixels, boxes, np.array(identities, np.int64), **annotations)
    crops = [(convert_image(pixels[:, start : start + 48]), start) for start in range(crop_count)]
    return BatchElement(convert_to_tensors(sample), crops)


def create_trainer(recipe, overrides=None, identity_datasets=(0, 0, 0)):
    return Trainer(load_recipe(recipe, SMALL_NETWORK | (overrides or {})), identity_datasets, CPU)


def run_step(trainer, *elements):
    return trainer.run_step(collate_micro_batches(elements, trainer.config.batch))


def test_uneven_micro_batches_accumulate_the_mean_gradient():
    trainer = create_trainer("seqnet", {"train": {"batch": 2, "clip_norm": None}})
    weight, batch_sizes = trainer.network.embedder.length_norm.weight, []

    def compute_mean_identity(images, targets, **_):
        batch_sizes.append(len(images))
        identities = torch.cat([target["person_ids"] for target in targets])
        return {"mean": weight.sum() * identities.float().mean()}

    trainer.model = compute_mean_identity
    metrics = run_step(trainer, *map(create_element, (1, 2, 3, 4, 10)))

    assert batch_sizes == [2, 2, 1]
    assert (metrics["mean"], weight.grad.item()) == pytest.approx((4, 4))


@pytest.mark.parametrize("batch", [5, 1])
def test_small_micro_batch_switches_to_running_statistics(batch):
    network = create_trainer("seqnet", {"train": {"batch": batch, "start_from": "a model"}}).network
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert {norm.training for norm in norms} == {batch == 5}
    assert network.embedder.length_norm.renormalize == (batch == 1)


@pytest.mark.parametrize("recipe", ["nae", "seqnet"])
@pytest.mark.parametrize("roi_count", [1, 8])
def test_step_is_finite_with_one_roi_or_no_labelled_person(recipe, roi_count):
    trainer = create_trainer(recipe, {"train.batch": 1, "model.head.rois": roi_count})

    steps = [run_step(trainer, create_element(*identities)) for identities in ([1], [-1], [])]

    assert [step["loss_oim"] > 0 for step in steps] == [True, False, False]
    assert ("loss_first_box_reg" in steps[0]) == (recipe == "seqnet")
    assert all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values())


def test_seqnet_second_stage_sends_no_gradient_to_first_stage():
    trainer = create_trainer("seqnet")
    [batch] = collate_micro_batches([create_element(1)], 1)
    losses = trainer.network(**trainer.prepare_inputs(batch))
    (losses["loss_oim"] + losses["loss_classifier"] + losses["loss_box_reg"]).backward()
    gradients = [p.grad for name, p in trainer.network.named_parameters() if "first" in name]
    assert gradients
    assert all(gradient is None for gradient in gradients)


def test_ignore_regions_reach_the_detection_losses():
    whole_frame = np.float32([[-1000, -1000, 1000, 1000]])
    plain = run_step(create_trainer("nae"), create_element())
    ignored = run_step(create_trainer("nae"), create_element(ignore_boxes=whole_frame))
    assert plain["loss_objectness"] > 0.5
    assert ignored["loss_objectness"] == 0


@pytest.mark.parametrize("embed_crops", [False, True])
def test_gradient_checkpointing_saves_memory_with_identical_results(embed_crops):
    overrides = {"model": {"embed_crops": True, "embedder.kind": "bnneck"}} if embed_crops else {}
    elements = [create_element(identity, crop_count=2 * embed_crops) for identity in (1, 2)]
    saved_totals, states = [], []
    for recompute in (False, True):
        trainer = create_trainer("seqnet", overrides | {"train.recompute": recompute})
        sizes = []

        def record_size(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            run_step(trainer, *elements)
        saved_totals.append(sum(sizes))
        states.append(trainer.network.state_dict())

    assert saved_totals[1] < saved_totals[0] / 4
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_trainer_leaves_the_global_rng_unchanged(tiny_config, scenes):
    train_scenes = relabel_identities(load_dataset(scenes).train)
    recipe = load_recipe(tiny_config, {"data.frame_augmentation.color_jitter": 1})
    expected = torch.get_rng_state()

    trainer = Trainer(recipe, [0] * len(group_boxes_by_identity(train_scenes)), CPU)
    trainer.run_step(next(iter(trainer.build_loader(train_scenes))))

    assert torch.get_rng_state().equal(expected)


def test_batch_norm_statistics_freeze_at_freeze_norm_at():
    trainer = create_trainer("nae", {"train.freeze_norm_at": 0.5})
    running_mean, changed = trainer.network.backbone.body.layer1[0].bn1.running_mean, []
    for trainer.state.progress in (0.4, 0.5):
        previous = running_mean.clone()
        run_step(trainer, create_element(1))
        changed.append(not running_mean.equal(previous))
    assert changed == [True, False]


def test_only_crops_update_batch_statistics(tiny_config, scenes, crops):
    overrides = {"model.embed_crops": True, "data": {"crops_per_picture": 4, "neighbours": 0.5}}
    recipe = load_recipe(tiny_config, overrides)
    train_scenes = relabel_identities(concat_datasets([*map(load_dataset, (scenes, crops))]).train)
    running_means = []
    for frame_gain in (1, 0):
        trainer = Trainer(recipe, [0] * len(group_boxes_by_identity(train_scenes)), CPU)
        [batch] = next(iter(trainer.build_loader(train_scenes)))
        assert batch.frames["images"].shapes == 2 * [(160, 160, 3)]
        assert batch.crops.shape == (8, 3, 96, 48)
        batch.frames["images"].buffer.mul_(frame_gain)
        assert {"loss_oim", "loss_objectness", "loss_box_reg"} <= set(trainer.run_step([batch]))
        running_means.append(trainer.network.backbone.body.bn1.running_mean)
    assert running_means[0].any()
    torch.testing.assert_close(*running_means, rtol=0, atol=0)


@pytest.mark.parametrize(("per_dataset", "class_count"), [(None, 8), ({}, 3)])
def test_per_dataset_masks_identities_of_other_datasets(small_crops, per_dataset, class_count):
    """With an empty lookup table, the OIM loss is the logarithm of the number of classes."""
    embedder = {"oim": {"queue": 0}}
    overrides = small_crops | {"model.embedder": embedder, "data.per_dataset": per_dataset}
    trainer = Trainer(load_recipe("bnneck", overrides), 3 * [0] + 5 * [1], CPU)
    metrics = run_step(trainer, BatchElement(None, create_element(crop_count=3).crops))
    assert metrics["loss_oim"] == pytest.approx(np.log(class_count))


def test_layer_decay_and_weight_decay_filter():
    backbone = {"name": "timm/test_vit", "pretrained": None}
    overrides = {
        "model": {"crops": [32, 32], "backbone": backbone},
        "train": {"backbone_lr_scale": 0.1, "layer_decay": 0.5, "weight_decay": 0.05},
    }
    trainer = Trainer(load_recipe("vit-teacher", overrides), [0], CPU)
    settings = {
        name: (group["lr_scale"], group["weight_decay"])
        for group in trainer.optimizer.param_groups
        for name in group["param_names"]
    }

    def get_settings(suffix):
        return [
            settings[name]
            for name, parameter in trainer.network.named_parameters()
            if name.endswith(suffix) and parameter.requires_grad
        ]

    assert get_settings("qkv.weight") == [(0.1 * 0.5**depth, 0.05) for depth in range(5, -1, -1)]
    assert {decay for _, decay in get_settings(("bias", "norm1.weight"))} == {0}
    assert get_settings(("cls_token", "pos_embed")) == 2 * [(0.1 * 0.5**6, 0)]
    assert get_settings("neck.weight") == [(1, 0)]
