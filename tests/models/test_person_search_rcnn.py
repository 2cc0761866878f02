import copy
import pickle

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from person_search import InputError, create_model, optimize_for_cpu
from person_search.media.image import read_image
from person_search.models.person_search_rcnn import CachedImage

BOX = [[20.0, 10, 50, 90]]
TWO_STEP = {"model": {"embed_crops": True, "crop_tail": True, "crops": [64, 32]}}


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


@pytest.fixture
def create_tiny(tiny_config):
    return lambda overrides=None: create_model(tiny_config, identity_count=3, overrides=overrides)


def make_image(height=96, width=128):
    return torch.rand(3, height, width)


def make_target(person_ids=(1,)):
    boxes = torch.tensor(BOX * len(person_ids)).reshape(-1, 4)
    return {"boxes": boxes, "person_ids": torch.tensor(person_ids, dtype=torch.long)}


def test_oim_recipe_has_published_architecture():
    network = create_model("oim", overrides={"model.backbone.pretrained": None}).eval()
    image = CachedImage(make_image())
    with torch.no_grad():
        [output] = network([image], scale=1, boxes=[torch.tensor(BOX)])

    assert len(network.backbone.body.layer3) == len(network.backbone.res5.layer3) == 3
    assert image.encodings[1].features["layer3"].shape == (1, 1024, 6, 8)
    assert network.rpn.head.conv.weight.shape == (512, 1024, 3, 3)
    assert network.rpn.head.cls_logits.out_channels == 9
    assert output["embeddings"].shape == (1, 256)
    assert output["embeddings"].norm().item() == pytest.approx(1)


@pytest.mark.parametrize("overrides", [None, TWO_STEP], ids=["one_step", "two_step"])
@torch.no_grad()
def test_mixed_size_batch_matches_single_images(create_tiny, overrides):
    network = create_tiny(overrides).eval()
    images = [make_image(), make_image(210, 75)]

    outputs = network(images, score_threshold=0)

    torch.testing.assert_close(outputs, [network([x], score_threshold=0)[0] for x in images])
    assert all(len(output["embeddings"]) == len(output["boxes"]) > 0 for output in outputs)


@torch.no_grad()
def test_float_input_matches_uint8_input(scenes):
    network = create_model("default")
    image = torch.from_numpy(read_image(scenes / "images/test/00000.jpg")).permute(2, 0, 1)
    boxes = [torch.tensor([[100.0, 20, 200, 380]])]

    [expected], [actual] = (network([x], boxes=boxes) for x in (image, image / 255))

    assert (expected["embeddings"] @ actual["embeddings"].T).item() > 0.995


@pytest.mark.parametrize("second_look", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (500, 40), (40, 900)])
@torch.no_grad()
def test_boxes_lie_within_images_of_any_shape(create_tiny, second_look, size):
    network = create_tiny({"model.head.second_look": second_look}).eval()
    images = [CachedImage(make_image(*size))]

    [output], [empty] = (network(images, score_threshold=threshold) for threshold in (0, 2))

    assert len(output["boxes"]) > 0
    assert ((output["boxes"] >= 0) & (output["boxes"] <= torch.tensor(size[::-1] * 2))).all()
    assert empty["embeddings"].shape == (0, 64)


@torch.no_grad()
def test_scale_maps_boxes_between_source_and_input_pixels(create_tiny):
    network = create_tiny().eval()
    image = make_image()
    doubled = image.repeat_interleave(2, 1).repeat_interleave(2, 2)

    [expected] = network([image], scale=1, score_threshold=0)
    [actual] = network([doubled], scale=0.5, score_threshold=0)

    torch.testing.assert_close(
        actual, expected | {"boxes": 2 * expected["boxes"]}, atol=1e-2, rtol=0
    )


def test_scale_applies_to_targets(create_tiny):
    network = create_tiny()
    image, target = (
        make_image(),
        make_target() | {"ignore_boxes": torch.tensor([[60.0, 0, 128, 96]])},
    )
    doubled_image = image.repeat_interleave(2, 1).repeat_interleave(2, 2)
    doubled_target = target | {key: 2 * target[key] for key in ("boxes", "ignore_boxes")}

    expected = copy.deepcopy(network)([image], [target], scale=1, seeds=[0])
    actual = network([doubled_image], [doubled_target], scale=0.5, seeds=[0])

    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_embedding_boxes_skips_rpn_and_reuses_cached_features(create_tiny):
    network = create_tiny({"model.person_height": None}).eval()
    images = [CachedImage(make_image())]
    network(images)
    for module in (network.rpn, network.backbone.body):
        module.register_forward_pre_hook(lambda module, _: pytest.fail(f"ran {type(module)}"))

    assert network(images, boxes=[torch.tensor(BOX)])[0]["embeddings"].shape == (1, 64)


@torch.no_grad()
def test_only_tall_people_are_embedded_from_rescaled_windows(create_tiny):
    network, plain = (create_tiny({"model.person_height": height}).eval() for height in (64, None))
    plain.load_state_dict(network.state_dict())
    images, boxes = [make_image(192, 256)], [torch.tensor([[90, 5, 150, 185], *BOX])]

    actual, expected = (model(images, boxes=boxes)[0]["embeddings"] for model in (network, plain))

    assert not torch.allclose(actual[0], expected[0], atol=1e-3)
    torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.parametrize("embedder", ["pyramid", "projection", "pcb", "mspn", "bnneck"])
@pytest.mark.parametrize(
    "person_ids",
    [[[], []], [[-1], [-1]], [[1], []]],
    ids=["no_people", "no_labels", "one_empty_image"],
)
def test_sparse_batches_give_finite_losses_and_gradients(create_tiny, embedder, person_ids):
    network = optimize_for_cpu(create_tiny({"model.embedder": {"kind": embedder, "triplet": 0.3}}))

    losses = network([make_image(), make_image(120, 70)], [*map(make_target, person_ids)], scale=1)
    sum(losses.values()).backward()

    assert all(loss.isfinite() for loss in losses.values())
    assert (losses["loss_oim"] > 0) == ([1] in person_ids)
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
    assert all(buffer.isfinite().all() for buffer in network.buffers())


def test_roi_losses_do_not_reach_rpn(create_tiny):
    network = create_tiny()
    losses = network([make_image()], [make_target()], scale=1)

    (losses["loss_oim"] + losses["loss_classifier"] + losses["loss_box_reg"]).backward()

    assert all(parameter.grad is None for parameter in network.rpn.parameters())
    assert network.backbone.body.conv1.weight.grad.any()


def test_crop_losses_train_reid_res5_only(create_tiny):
    network = create_tiny(TWO_STEP | {"model.embedder.oim": None})
    crops = torch.rand(2, 3, 64, 32)

    network(crops=crops, labels=torch.arange(2))["loss_softmax"].backward()

    assert network.extract_crop_features(crops)["res5"].shape == (2, 512, 4, 2)
    assert network.reid_res5.layer4[0].conv1.weight.grad.any()
    assert all(parameter.grad is None for parameter in network.backbone.res5.parameters())


def test_two_step_network_crops_targets_only_if_they_have_person_ids(create_tiny):
    network, images = create_tiny(TWO_STEP), [make_image()]

    assert "loss_oim" in network(images, [make_target()], scale=1)
    assert "loss_oim" not in network(images, [{"boxes": torch.tensor(BOX)}], scale=1)


def test_frames_beside_crops_do_not_update_shared_running_stats(create_tiny):
    network = create_tiny(TWO_STEP)
    crops_only = copy.deepcopy(network)
    crops = {"crops": torch.rand(2, 3, 64, 32), "labels": torch.arange(2)}

    network([make_image()], [make_target()], scale=1, **crops)
    crops_only(**crops)

    torch.testing.assert_close(network.state_dict(), crops_only.state_dict())


def test_embedding_loss_replaces_identity_losses_without_labels(create_tiny):
    network = create_tiny(TWO_STEP)

    losses = network(crops=torch.rand(2, 3, 80, 40), embedding_loss=lambda x: {"norm": x.norm()})

    assert {name: loss.item() for name, loss in losses.items()} == {"norm": pytest.approx(2**0.5)}
    assert losses["norm"].requires_grad
    assert not network.criterion[0].lookup_table.any()


def test_seeds_fix_sampling_without_touching_global_rng(create_tiny):
    network = create_tiny()
    inputs = [make_image(256, 256)], [make_target()]
    rng_state = torch.get_rng_state()

    first, repeated, other = (
        copy.deepcopy(network)(*inputs, scale=1, seeds=[seed])["loss_objectness"]
        for seed in (1, 1, 2)
    )

    assert first == repeated != other
    assert torch.get_rng_state().equal(rng_state)


@torch.no_grad()
def test_trained_network_loads_and_runs_without_touching_global_rng():
    images = [make_image()]
    rng_state = torch.get_rng_state()
    create_model("default")(images, scale=1)
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize("overrides", [None, TWO_STEP], ids=["one_step", "two_step"])
def test_network_survives_pickle_and_state_dict_round_trips(create_tiny, overrides):
    network, images = optimize_for_cpu(create_tiny(overrides)), [make_image()]
    network([*images, make_image()], [make_target(), make_target((2,))], scale=1)
    reloaded = create_tiny(overrides)
    reloaded.load_state_dict(network.state_dict())

    with torch.no_grad():
        expected, *outputs = (
            model.eval()(images, scale=1, score_threshold=0)
            for model in (network, pickle.loads(pickle.dumps(network)), reloaded)
        )

    torch.testing.assert_close(outputs, [expected] * 2, atol=1e-3, rtol=1e-3)
    assert reloaded.criterion[0].lookup_table[1].any()


@pytest.mark.parametrize(
    "overrides",
    [
        None,
        TWO_STEP,
        {"model.first_head": {"nms": 0.5, "box_weight": 1}, "model.embedder.oim": None},
    ],
    ids=["one_step", "two_step", "seqnet_softmax"],
)
def test_network_trains_in_distributed_data_parallel(create_tiny, overrides):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        network = DistributedDataParallel(create_tiny(overrides))
        for _ in range(2):  # the second step raises if the first left a parameter unused
            sum(network([make_image()], [make_target((1, 2))], scale=1).values()).backward()
    finally:
        distributed.destroy_process_group()

    assert all(p.grad is not None for p in network.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mirror": True}, r"need model\.embed_crops"),
        ({"crop_tail": True}, r"need model\.embed_crops"),
        ({"crop_backbone": {"name": "resnet18", "pretrained": None}}, r"need model\.embed_crops"),
        ({"embed_crops": True, "embedder.kind": "norm_aware"}, "scores RoIs"),
        ({"head.soft_labels": True, "embedder.kind": "norm_aware"}, "soft_labels does not apply"),
        ({"backbone.split": "layer2"}, "goes past the split"),
    ],
)
def test_incompatible_settings_raise_input_error(create_tiny, overrides, message):
    with pytest.raises(InputError, match=message):
        create_tiny({"model": overrides})


def test_invalid_inputs_raise_input_error(create_tiny, tiny_config):
    network, images = create_tiny(), [make_image()]
    for arguments, options, message in [
        ((images,), {}, r"call eval\(\) first"),
        ((images[0], [make_target()]), {}, r"shape \(3, H, W\)"),
        (([images[0].numpy()], [make_target()]), {}, "to hold tensors"),
        (([images[0].permute(1, 2, 0)], [make_target()]), {}, r"shape \(96, 128, 3\)"),
        ((images, [{"boxes": torch.zeros(4)}]), {}, r"shape \(N, 4\)"),
        ((images, [{"boxes": torch.zeros(1, 4)}]), {}, "x1 < x2"),
        ((images, [make_target() | {"person_ids": torch.arange(2)}]), {}, r"shape \(1,\)"),
        ((images, [make_target((3,))]), {}, "below `identity_count=3`, got 3"),
        (([], []), {}, "at least one image"),
        ((images, [make_target()]), {"seeds": [1, 2]}, "one of `seeds` for each"),
        ((images, [make_target()]), {"scale": 0}, "`scale` to be a positive number"),
    ]:
        with pytest.raises(InputError, match=message):
            network(*arguments, **options)
    with pytest.raises(InputError, match="Pass `identity_count`"):
        create_model(tiny_config)(images, [make_target()])
