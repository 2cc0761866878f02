"""Sampling and losses of the RPN and the RoI heads."""

import math

import pytest
import torch
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork

from person_search.config.loader import load_recipe
from person_search.models.factory import build_network
from person_search.models.roi_heads import BoxPredictions
from person_search.models.rpn import RPN

PERSON = torch.tensor([[0.0, 0, 20, 40]])
# At IoU 1, 0.55 and 0.4 with the person, then two boxes far from it.
BOXES = torch.tensor(
    [[0.0, 0, 20, 40], [0, 0, 20, 22], [0, 0, 20, 16], [100, 0, 120, 40], [200, 0, 220, 40]]
)
IGNORE_REGION = torch.tensor([[105.0, 0, 204, 40]])  # 75% of the fourth box and 20% of the fifth


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def build_rpn(**settings):
    return RPN(load_recipe("fast", {"model.proposals": settings}).model.proposals, 4)


def build_torchvision_rpn(rpn):
    config = rpn.config
    return RegionProposalNetwork(
        rpn.anchor_generator,
        lambda features: [[output] for output in rpn.head(features[0])],
        *(config.person_iou, 0.3, 256, 0.5),
        {"training": config.train_before_nms, "testing": config.test_before_nms},
        {"training": config.train_count, "testing": config.test_count},
        config.nms,
    )


def test_rpn_matches_torchvision_in_training():
    rpn = build_rpn()
    images, features = (
        ImageList(torch.empty(2, 3, 160, 192), [(160, 192)] * 2),
        torch.randn(2, 4, 10, 12),
    )
    targets = [{"boxes": PERSON + 30}, {"boxes": PERSON[:0]}]

    torch.manual_seed(1)
    actual = rpn(images, features, targets)
    torch.manual_seed(1)
    expected = build_torchvision_rpn(rpn)(images, {"0": features}, targets)

    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("spread", [3, 30, 300])
def test_early_stopping_nms_keeps_torchvision_proposals(spread):
    rpn = build_rpn().eval()
    corners = spread * torch.rand(2000, 2)
    boxes, logits = torch.cat([corners, corners + 40], 1), torch.randn(2000)

    reference = build_torchvision_rpn(rpn).eval()
    [expected], _ = reference.filter_proposals(boxes[None], logits, [(200, 300)], [2000])

    torch.testing.assert_close(rpn.filter_proposals(boxes, logits, (200, 300)), expected)


def test_proposal_multiplier_scales_both_nms_limits():
    rpn = build_rpn(test_before_nms=10, test_count=8).eval()
    boxes = PERSON + 50 * torch.arange(100)[:, None]
    counts = [
        len(rpn.filter_proposals(boxes, torch.randn(100), (9999, 9999), k)) for k in (0.5, 1, 4)
    ]
    assert counts == [4, 8, 32]


@pytest.mark.parametrize("loss", ["sampled", "focal"])
def test_rpn_skips_negatives_in_ignore_regions(loss):
    logits, deltas = torch.zeros(5, requires_grad=True), torch.zeros(5, 4)
    target = {"boxes": PERSON, "ignore_boxes": torch.cat([IGNORE_REGION, PERSON])}

    build_rpn(loss=loss).compute_losses(logits, deltas, BOXES, [target], None)[
        "loss_objectness"
    ].backward()

    assert logits.grad.sign().tolist() == [-1, -1, 0, 0, 1]


def test_rpn_focal_loss_sums_over_all_anchors_per_positive():
    anchors = torch.cat([BOXES[:2], BOXES[4:].expand(1000, 4)])
    logits = torch.cat([torch.zeros(2), torch.full((1000,), -math.log(9))])
    target = {"boxes": PERSON, "background_weight": torch.tensor(0.5)}

    losses = build_rpn(loss="focal").compute_losses(
        logits, torch.zeros(1002, 4), anchors, [target], None
    )

    expected = (2 * 0.5**2 * math.log(2) - 0.5 * 1000 * 0.1**2 * math.log(0.9)) / 2
    assert losses["loss_objectness"].item() == pytest.approx(expected, rel=1e-4)


def test_rpn_focal_loss_matches_near_best_anchors_below_iou_threshold():
    anchors = torch.tensor([[0.0, 0, 20, height] for height in (12, 11.5, 10)])
    assert build_rpn(loss="focal").match_anchors(anchors, PERSON).tolist() == [0, 0, -1]


@pytest.mark.parametrize(
    ("soft_labels", "labels"), [(False, [1, 1, 1, 0, 0]), (True, [1, 1, 2 / 3, 1 / 6, 0])]
)
def test_box_classifier_labels_weights_and_ignore_regions(tiny_config, soft_labels, labels):
    config = load_recipe(tiny_config, {"model.head.soft_labels": soft_labels}).model
    roi_heads = build_network(config).roi_heads
    target = {
        "boxes": PERSON,
        "ignore_boxes": IGNORE_REGION,
        "background_weight": torch.tensor(0.5),
    }

    samples = roi_heads.select_training_samples([BOXES], [target], [0])
    logits = samples.iou - 0.3
    losses = roi_heads.box_predictor.compute_losses(
        BoxPredictions(logits, torch.zeros(5, 4)), samples
    )

    assert sorted(samples.boxes[0][:, 0].tolist()) == [0, 0, 0, 0, 200]
    expected = functional.binary_cross_entropy_with_logits(
        logits.sort(descending=True).values,
        torch.tensor(labels).float(),
        torch.tensor([1, 1, 1, 0.5, 0.5]),
    )
    torch.testing.assert_close(losses["loss_classifier"], expected)


@pytest.mark.parametrize("loss", ["sampled", "focal"])
def test_fully_ignored_image_has_zero_losses(tiny_config, loss):
    network = build_network(load_recipe(tiny_config, {"model.proposals.loss": loss}).model)
    network.init_criterion(3)
    target = {"boxes": PERSON[:0], "ignore_boxes": torch.tensor([[-999.0, -999, 999, 999]])}

    losses = network([torch.rand(3, 96, 128)], [target], scale=1)
    sum(losses.values()).backward()

    assert {loss.item() for loss in losses.values()} == {0}
