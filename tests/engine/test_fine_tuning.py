import pytest
import torch
from safetensors.torch import load_file
from training_hooks import load_checkpoint

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe
from person_search.engine.fine_tuning import initialize_weights
from person_search.models.factory import build_network
from person_search.models.weights import load_weights, read_provenance, save_weights

TINY_VIT = {"name": "timm/test_vit", "pretrained": None}


def create_network(recipe, **model_overrides):
    return build_network(load_recipe(recipe, {"model": model_overrides}).model)


def save_network(path, network, threshold=None):
    network.threshold = threshold
    save_weights(path, network, {})
    return str(path)


def assert_same_parameters(actual, expected, atol=0):
    state, parameters = actual.state_dict(), dict(expected.named_parameters())
    # A frozen batch norm holds its scale and shift as buffers.
    torch.testing.assert_close(
        {key: state[key] for key in parameters}, parameters, rtol=0, atol=atol
    )


def test_start_from_keeps_weights_and_resizes_the_lookup_table(
    cli, run_directory, scratch_config, scenes, tmp_path
):
    assignments = "train.steps=1", "train.lr=1e-9", "model.backbone.pretrained=absent.pth"
    options = [argument for assignment in assignments for argument in ("--set", assignment)]
    options += ["--data", scenes, "--out", tmp_path, "--from", run_directory]

    output = cli("train", scratch_config, *options)

    assert output.code == 0, output.err
    assert_same_parameters(
        load_weights(tmp_path).network, load_weights(run_directory).network, 1e-6
    )
    old_rows, new_rows = (
        len(load_checkpoint(directory)["network"]["criterion.0.lookup_table"])
        for directory in (run_directory, tmp_path)
    )
    assert old_rows != new_rows == person_search.inspect(scenes)["train"]["identities"]
    provenance = read_provenance(tmp_path / "model.safetensors")
    assert provenance["recipe"]["train"]["start_from"] == run_directory.name


def test_fine_tuning_on_few_identities_keeps_whitening_and_threshold(
    model, run_directory, scratch_config, tmp_path
):
    data = person_search.generate_scenes(tmp_path / "data", frames=9, people=9)
    fine_tuned = person_search.train(
        scratch_config,
        data,
        tmp_path / "run",
        start_from=run_directory,
        overrides={"train.steps": 1},
    )

    actual, expected = (
        load_file(directory / "model.safetensors")
        for directory in (tmp_path / "run", run_directory)
    )
    for key in ("whitening.center", "whitening.directions"):
        assert expected[key].any()
        assert actual[key].equal(expected[key])
    assert fine_tuned.threshold == model.threshold > 0


def test_changed_embedder_drops_whitening_and_threshold(run_directory, scratch_config):
    network = create_network(scratch_config, embedder={"stripes": 2})
    initialize_weights(network, str(run_directory))
    assert not network.whitening.directions.any()
    assert network.threshold is None


@pytest.mark.parametrize(
    ("trained", "requested", "expected"),
    [
        ({"whitening": True}, {"whitening": True}, 0.5),
        ({"whitening": False}, {"whitening": True}, 0.5),
        ({"whitening": True}, {"whitening": False}, None),
        ({"adaptations": 1}, {"adaptations": 0}, None),
    ],
)
def test_threshold_is_dropped_with_a_whitening_layer(
    scratch_config, tmp_path, trained, requested, expected
):
    source = create_network(scratch_config, **trained)
    network = create_network(scratch_config, **requested)
    initialize_weights(network, save_network(tmp_path / "source.safetensors", source, 0.5))
    assert network.threshold == expected


def test_mismatched_layers_are_named_and_res5_is_copied(run_directory, scratch_config, caplog):
    first_head = {"nms": 0.4, "box_weight": 1}
    network = create_network(
        scratch_config, first_head=first_head, proposals={"anchor_sizes": [64]}
    )

    initialize_weights(network, str(run_directory))

    trained = load_weights(run_directory).network
    assert_same_parameters(network.rpn.head.conv, trained.rpn.head.conv)
    assert_same_parameters(network.roi_heads.first_res5, trained.backbone.res5)
    assert "rpn.head.cls_logits" in caplog.text
    assert "res5" not in caplog.text


@pytest.mark.parametrize(("trained", "requested"), [(None, 1), (2, None), (None, 2), (2, 3)])
def test_last_blocks_compares_actual_block_counts(scratch_config, tmp_path, trained, requested):
    source = create_network(scratch_config, backbone={"last_blocks": trained})
    network = create_network(scratch_config, backbone={"last_blocks": requested})
    initialize_weights(network, save_network(tmp_path / "source.safetensors", source))
    assert_same_parameters(network.backbone.res5.layer4[0], source.backbone.res5.layer4[0])


@pytest.mark.parametrize(
    ("source_backbone", "message"),
    [
        ({"last_blocks": 1}, "'model.backbone.last_blocks': 1"),
        ({"name": "resnet34"}, "'model.backbone.name': 'resnet34'"),
        ({"split": "layer3.0"}, "'model.backbone.split': 'layer3.0'"),
    ],
)
def test_incompatible_backbone_is_rejected(scratch_config, tmp_path, source_backbone, message):
    source = create_network(scratch_config, backbone=source_backbone)
    path = save_network(tmp_path / "source.safetensors", source)
    with pytest.raises(InputError, match=message):
        initialize_weights(create_network(scratch_config), path)


def test_vit_of_another_input_size_is_rejected(tmp_path):
    source = create_network("vit", backbone=TINY_VIT, crops=[64, 32])
    path = save_network(tmp_path / "vit.safetensors", source)
    with pytest.raises(InputError, match=r"'model\.crops': \[64, 32\]"):
        initialize_weights(create_network("vit", backbone=TINY_VIT, crops=[32, 32]), path)


def test_default_starts_from_a_small_detector_and_a_vit_embedder(scenes, tmp_path, caplog):
    small = create_network("small")
    vit = create_network("vit", backbone=TINY_VIT, crops=[64, 32])
    overrides = {
        "model.backbone.pretrained": "absent.pth",
        "model.crop_backbone": TINY_VIT | {"pretrained": "absent.pth"},
        "model.crops": [64, 32],
        "train": {"steps": 1, "lr": 1e-9},
        "train.embedder_from": save_network(tmp_path / "vit.safetensors", vit, threshold=0.5),
    }
    small_path = save_network(tmp_path / "small.safetensors", small, threshold=0.9)

    directory = tmp_path / "run"
    person_search.train("default", scenes, directory, start_from=small_path, overrides=overrides)

    weights = load_weights(directory)
    for name in ("backbone", "rpn", "roi_heads"):
        assert_same_parameters(getattr(weights.network, name), getattr(small, name), 1e-6)
    assert_same_parameters(weights.network.crop_backbone, vit.backbone, 1e-6)
    assert_same_parameters(weights.network.embedder, vit.embedder, 1e-6)
    assert weights.network.threshold == 0.5
    assert weights.provenance["recipe"]["train"]["embedder_from"] == "vit.safetensors"
    assert "no matching weights" not in caplog.text


def test_backbone_without_a_counterpart_loads_its_pretrained_weights(tmp_path, caplog):
    path = save_network(tmp_path / "small.safetensors", create_network("small"))
    network = create_network(
        "default", crop_backbone=TINY_VIT | {"pretrained": "absent.pth"}, crops=[64, 32]
    )
    with pytest.raises(InputError, match=r"absent\.pth"):
        initialize_weights(network, path)
    assert "crop_backbone, embedder.neck" in caplog.text


def test_embedder_from_needs_a_crop_backbone(scratch_config, run_directory):
    with pytest.raises(InputError, match=r"model\.crop_backbone"):
        initialize_weights(create_network(scratch_config), embedder_from=str(run_directory))
