import pytest
import torch
from torch.nn import functional

from person_search.config.loader import load_recipe
from person_search.models.factory import build_network
from person_search.structures import BACKGROUND, IGNORE_LABEL

RESNET18 = {"model.backbone": {"name": "resnet18", "pretrained": None}}


def build_embedder(recipe, **settings):
    overrides = RESNET18 | {"model.embedder": settings}
    return build_network(load_recipe(recipe, overrides).model).embedder


@pytest.mark.parametrize(
    ("recipe", "settings", "res5_size", "part_dims", "dim"),
    [
        ("pcb", {}, (24, 8), 6 * [256], 1536),
        ("pcb", {"stripes": 4, "descriptor": "g"}, (24, 8), 4 * [256], 8192),
        ("pcb-rpp", {}, (24, 8), 6 * [256], 1536),
        ("bnneck", {}, (16, 8), [2048], 2048),
        ("mspn", {}, (12, 4), 11 * [256], 2048),
        ("mspn", {"vertical": False}, (12, 4), 8 * [256], 1536),
    ],
)
def test_recipes_have_published_shapes(recipe, settings, res5_size, part_dims, dim):
    with torch.device("meta"):  # shapes without arithmetic
        network = build_network(load_recipe(recipe, {"model.embedder": settings}).model).eval()
        crops = torch.zeros(2, 3, *network.config.crops)
        network.init_criterion(751)
    embedder = network.embedder
    embedder.refined = torch.tensor(True)
    features = network.extract_crop_features(crops)

    assert features["res5"].shape == (2, 2048, *res5_size)
    assert embedder(features).shape == (2, dim) == (2, embedder.dim)
    assert [part.shape[1] for part in embedder.forward_parts(features)] == part_dims
    classifiers = [p.shape for name, p in network.criterion.named_parameters() if "weight" in name]
    assert classifiers == [(751, part_dim) for part_dim in part_dims]
    for branch in network.get_res5_copies().values():
        assert branch(features["roi_input"]).shape == (2, 2048, 24, 8)


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_crop_embeddings_have_unit_length_unless_euclidean(distance):
    overrides = RESNET18 | {"model": {"crops": [64, 32], "distance": distance, "mirror": True}}
    network = build_network(load_recipe("bnneck", overrides).model).eval()
    crop = torch.rand(3, 64, 32)

    embeddings = network([crop, crop.flip(2)])

    torch.testing.assert_close(embeddings[0], embeddings[1])
    assert torch.allclose(embeddings.norm(dim=1), torch.ones(2)) == (distance == "cosine")
    assert network([]).shape == (0, 512)


def test_mspn_max_pools_horizontal_and_vertical_strips():
    embedder = build_embedder("mspn")
    embedder.branches = torch.nn.ModuleList(3 * [torch.nn.Identity()])
    embedder.reducers = torch.nn.ModuleList(11 * [torch.nn.Identity()])
    feature_map = torch.arange(12.0).view(1, 1, 6, 2)
    parts = embedder.forward_parts({"roi_input": feature_map, "res5": feature_map})
    assert [part.item() for part in parts] == [5.5, 5, 11, 3, 7, 11, 10, 11, 11, 11, 11]


def test_rpp_pools_stripes_first_and_soft_parts_later():
    rpp, feature_map = build_embedder("pcb-rpp"), torch.randn(2, 512, 12, 4)

    assert rpp.set_phase(0) is None
    expected = feature_map[:, :, 2:4].mean((2, 3))
    torch.testing.assert_close(rpp.pool_parts(feature_map)[:, 1], expected)

    assert rpp.set_phase(1) is rpp.part_classifier
    weights = rpp.part_classifier(feature_map).softmax(1)[:, [1]]
    expected = (weights * feature_map).sum((2, 3)) / weights.sum((2, 3))
    torch.testing.assert_close(rpp.pool_parts(feature_map)[:, 1], expected)


def test_pcb_sums_part_cross_entropies():
    pcb, features = build_embedder("pcb"), {"res5": torch.randn(3, 512, 6, 2)}
    criterion, labels = pcb.build_criterion(4), torch.tensor([0, 3, 1])
    pairs = zip(criterion, pcb.forward_parts(features), strict=True)
    expected = sum(functional.cross_entropy(loss.classifier(part), labels) for loss, part in pairs)
    actual = pcb.compute_losses(features, labels, criterion)
    torch.testing.assert_close(actual, {"loss_softmax": expected})


@pytest.mark.parametrize(
    ("feature", "triplet", "losses_after_neck"),
    [("f_i", 0.3, {"loss_softmax"}), ("f_t", "smooth", {"loss_softmax", "loss_triplet"})],
)
def test_bnneck_applies_each_loss_on_its_side_of_neck(feature, triplet, losses_after_neck):
    embedder = build_embedder("bnneck", feature=feature, triplet=triplet)
    features = {"res5": torch.rand(4, 512, 2, 2, requires_grad=True)}
    criterion = embedder.build_criterion(2)

    losses = embedder.compute_losses(features, torch.tensor([0, 0, 1, 1]), criterion)

    for name, loss in losses.items():
        [gradient] = torch.autograd.grad(loss, embedder.neck.weight, None, True, allow_unused=True)
        assert (gradient is not None) == (name in losses_after_neck)
    assert set(losses) == {"loss_softmax", "loss_triplet", "loss_center"}
    assert criterion[0].classifier.bias is None
    assert not embedder.neck.bias.requires_grad
    assert embedder(features).equal(features["res5"].mean((2, 3))) == (feature == "f_t")


def test_triplet_weight_scales_triplet_loss():
    features, labels = {"res5": torch.rand(4, 512, 2, 2)}, torch.tensor([0, 0, 1, 1])
    full, half = (
        embedder.compute_losses(features, labels, embedder.build_criterion(2))["loss_triplet"]
        for embedder in (build_embedder("bnneck", triplet_weight=weight) for weight in (1, 0.5))
    )
    assert half == full / 2 > 0


def test_norm_aware_uses_norm_as_logit_and_direction_as_identity():
    embedder = build_embedder("nae").eval()
    features = {"roi_input": torch.randn(4, 256, 3, 3), "res5": torch.randn(4, 512, 2, 2)}
    [oim] = criterion = embedder.build_criterion(3)
    vectors = torch.cat([embedder.levels[name](x.amax((2, 3))) for name, x in features.items()], 1)
    logits = embedder.length_norm(vectors.norm(dim=1, keepdim=True))[:, 0]

    losses = embedder.compute_losses(
        features, torch.tensor([2, -1, IGNORE_LABEL, BACKGROUND]), criterion
    )

    embeddings = functional.normalize(vectors)
    torch.testing.assert_close(embedder(features), embeddings)
    torch.testing.assert_close(embedder.compute_person_logits(features), logits)
    probabilities = torch.cat([logits[:3].sigmoid(), 1 - logits[3:].sigmoid()])
    torch.testing.assert_close(losses["loss_classifier"], -probabilities.log().mean())
    torch.testing.assert_close((oim.lookup_table[2], oim.queue[0]), (embeddings[0], embeddings[1]))
    assert oim.queue_pointer == 1
