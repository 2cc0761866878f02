import itertools
import math

import pytest
import torch

from person_search.config.schema import SoftmaxConfig
from person_search.losses.cross_entropy import SoftmaxLoss
from person_search.losses.metric import CenterLoss, smooth_triplet_loss, triplet_loss
from person_search.structures import BACKGROUND, UNLABELLED

LABELS = [0, 0, 0, 1, 1, 2, UNLABELLED, BACKGROUND]


@pytest.fixture
def embeddings():
    torch.manual_seed(0)
    return torch.randn(len(LABELS), 5, requires_grad=True)


def make_softmax_loss(**settings):
    loss = SoftmaxLoss(SoftmaxConfig(**settings), 6, 5, bias=True)
    torch.nn.init.normal_(loss.classifier.weight)
    return loss


def test_softmax_loss_with_label_smoothing(embeddings):
    loss = make_softmax_loss(smoothing=0.1)
    log_probabilities = loss.classifier(embeddings).log_softmax(1)
    sample_losses = [
        -0.9 * log_probabilities[row, LABELS[row]] - 0.1 * log_probabilities[row].mean()
        for row in range(6)
    ]
    torch.testing.assert_close(loss(embeddings, torch.tensor(LABELS)), sum(sample_losses) / 6)


@pytest.mark.parametrize(("row", "target"), [(3, 1), (7, 6)], ids=["person", "background"])
def test_sampled_softmax_uses_target_background_and_random_classes(embeddings, row, target):
    loss, sampled_classes = make_softmax_loss(background=True, sampled=4), set()
    logits = loss.classifier(embeddings[row])
    for _ in range(20):
        value = loss(embeddings[[row]], torch.tensor([LABELS[row]]))
        classes = torch.autograd.grad(value, loss.classifier.bias)[0].nonzero()[:, 0].tolist()
        assert len(classes) == 4
        assert {target, 6} <= set(classes)
        torch.testing.assert_close(value, logits[classes].logsumexp(0) - logits[target])
        sampled_classes |= set(classes)
    assert sampled_classes == set(range(7))


@pytest.mark.parametrize(
    ("margin", "hinge"),
    [(0.3, lambda gap: max(0, gap + 0.3)), ("soft", lambda gap: math.log1p(math.exp(gap)))],
)
def test_triplet_loss_uses_hardest_positive_and_negative(embeddings, margin, hinge):
    points, gaps = embeddings.tolist(), []
    for anchor in range(5):  # the sixth sample has no positive
        distances = [
            (math.dist(points[anchor], points[index]), LABELS[index]) for index in range(6)
        ]
        positive = max(distance for distance, label in distances if label == LABELS[anchor])
        negative = min(distance for distance, label in distances if label != LABELS[anchor])
        gaps.append(hinge(positive - negative))

    loss = triplet_loss(embeddings, torch.tensor(LABELS), margin)

    assert loss.item() == pytest.approx(sum(gaps) / 5, abs=1e-5)
    assert torch.autograd.grad(loss, embeddings)[0].isfinite().all()


def test_center_loss_and_center_update(embeddings):
    loss = CenterLoss(3, 5)
    initial_centers = loss.centers.normal_().clone()

    value = loss(embeddings, torch.tensor(LABELS))

    offsets = embeddings[:6] - initial_centers[LABELS[:6]]
    torch.testing.assert_close(value, offsets.square().sum(1).mean())
    torch.testing.assert_close(loss.centers[0], initial_centers[0] + 0.5 * offsets[:3].sum(0) / 4)


@pytest.mark.parametrize("sampled", [None, 4])
def test_softmax_loss_scores_only_identities_of_same_dataset_and_background(embeddings, sampled):
    loss = make_softmax_loss(smoothing=0.1, background=True, sampled=sampled)
    loss.identity_datasets = torch.tensor([0, 1, 1, 0, 1, 1])

    actual = loss(embeddings[:1], torch.tensor([3]))

    logits = loss.classifier(embeddings[:1])[:, [3, 0, 6]]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1)
    torch.testing.assert_close(actual, expected)
    assert torch.autograd.grad(actual, embeddings)[0].isfinite().all()


def test_smooth_triplet_loss_sums_over_all_triplets(embeddings):
    unit_embeddings = torch.nn.functional.normalize(embeddings)
    cosines = (unit_embeddings @ unit_embeddings.T).tolist()
    triplet_sums = [
        sum(
            math.exp(16 * (cosines[anchor][negative] - cosines[anchor][positive]))
            for positive, negative in itertools.product(range(6), repeat=2)
            if LABELS[anchor] == LABELS[positive] != LABELS[negative]
        )
        for anchor in range(5)
    ]

    loss = smooth_triplet_loss(unit_embeddings, torch.tensor(LABELS))

    assert loss.item() == pytest.approx(sum(map(math.log1p, triplet_sums)) / 5, rel=1e-5)
    assert smooth_triplet_loss(unit_embeddings[:3], torch.tensor(LABELS[:3])) == 0
