import pytest
import torch
from torch.nn.functional import normalize

from person_search.config.schema import OIMConfig
from person_search.losses.oim import OIMLoss

TEMPERATURE = 0.1


def make_loss(identity_count=5, queue=4, subsample=None, momentum=0.5):
    torch.manual_seed(0)
    config = OIMConfig(temperature=TEMPERATURE, momentum=momentum, queue=queue, subsample=subsample)
    loss = OIMLoss(config, identity_count, dim=8).double()
    loss.lookup_table.copy_(make_unit_vectors(identity_count))
    loss.queue.copy_(make_unit_vectors(queue))
    return loss


def make_unit_vectors(count):
    return normalize(torch.randn(count, 8, dtype=torch.float64))


def test_oim_loss_and_gradient_match_published_formulas():
    loss, embeddings = make_loss(), make_unit_vectors(4).requires_grad_()
    table, queue = loss.lookup_table.clone(), loss.queue.clone()
    labels = [2, -1, 0, 2]

    value = loss(embeddings, torch.tensor(labels))
    value.backward()

    expected, gradient = 0, torch.zeros_like(embeddings)
    for row, (x, identity) in enumerate(zip(embeddings.detach(), labels, strict=True)):
        if identity >= 0:
            p, q = (table @ x / TEMPERATURE).exp(), (queue @ x / TEMPERATURE).exp()
            p, q = p / (p.sum() + q.sum()), q / (p.sum() + q.sum())
            expected -= p[identity].log() / 3
            gradient[row] = (p @ table + q @ queue - table[identity]) / TEMPERATURE / 3
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(embeddings.grad, gradient)
    assert not loss.lookup_table.requires_grad
    assert not loss.queue.requires_grad


def test_oim_updates_lookup_table_sequentially():
    loss, embeddings = make_loss(momentum=0.7), make_unit_vectors(5)
    expected, labels = loss.lookup_table.clone(), [3, 1, 3, -1, 3]
    for x, identity in zip(embeddings, labels, strict=True):
        if identity >= 0:
            expected[identity] = normalize(0.7 * expected[identity] + 0.3 * x, dim=0)

    loss(embeddings, torch.tensor(labels))

    torch.testing.assert_close(loss.lookup_table, expected)


@pytest.mark.parametrize(
    ("batches", "order", "pointer"),
    [([3, 3], [4, 5, 2, 3], 2), ([4], [0, 1, 2, 3], 0), ([1, 10], [8, 9, 10, 7], 3)],
)
def test_oim_queue_overwrites_oldest_entries(batches, order, pointer):
    loss, embeddings = make_loss(queue=4), make_unit_vectors(sum(batches))
    for batch in embeddings.split(batches):
        loss(batch, torch.full((len(batch),), -1))

    assert torch.equal(loss.queue, embeddings[order])
    assert loss.state_dict()["queue_pointer"] == pointer


@pytest.mark.parametrize("sample_count", [0, 3])
@pytest.mark.parametrize("subsample", [None, 3])
def test_oim_loss_is_zero_without_labelled_samples(sample_count, subsample):
    loss, embeddings = (
        make_loss(subsample=subsample),
        make_unit_vectors(sample_count).requires_grad_(),
    )
    table = loss.lookup_table.clone()

    value = loss(embeddings, torch.full((sample_count,), -1))
    value.backward()

    assert value == 0
    assert not embeddings.grad.any()
    assert torch.equal(loss.lookup_table, table)


def test_oim_loss_without_queue():
    loss, embeddings = make_loss(queue=0), make_unit_vectors(2)
    expected = -(loss.lookup_table @ embeddings[0] / TEMPERATURE).log_softmax(0)[1]
    torch.testing.assert_close(loss(embeddings, torch.tensor([1, -1])), expected)


def test_oim_subsampling_uses_target_and_random_entries_of_table_and_queue():
    loss, x = make_loss(subsample=2).eval(), make_unit_vectors(1)
    logits = torch.cat([loss.lookup_table, loss.queue]) @ x[0] / TEMPERATURE
    expected_losses = {
        other: -logits[[3, other]].log_softmax(0)[0] for other in range(9) if other != 3
    }

    sampled_classes = set()
    for _ in range(200):
        value = loss(x, torch.tensor([3]))
        [other] = [other for other, expected in expected_losses.items() if value.isclose(expected)]
        sampled_classes.add(other)

    assert sampled_classes == set(expected_losses)


def test_oim_subsampling_keeps_all_targets():
    loss, embeddings, labels = (
        make_loss(subsample=1).eval(),
        make_unit_vectors(3),
        torch.tensor([4, 0, 2]),
    )
    logits = embeddings @ loss.lookup_table[labels].T / TEMPERATURE
    torch.testing.assert_close(loss(embeddings, labels), -logits.log_softmax(1).diag().mean())


def test_oim_scores_only_identities_of_same_dataset_and_queue():
    loss, x = make_loss().eval(), make_unit_vectors(1)
    loss.identity_datasets = torch.tensor([0, 1, 1, 0, 1])
    logits = torch.cat([loss.lookup_table[[3, 0]], loss.queue]) @ x[0] / TEMPERATURE
    torch.testing.assert_close(loss(x, torch.tensor([3])), -logits.log_softmax(0)[0])
