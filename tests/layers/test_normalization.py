import pytest
import torch
from torch import nn
from torch.nn import functional

from person_search.layers.batch_norm import BatchRenorm1d, enable_small_batch_norm
from person_search.layers.whitening import Whitening


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def test_batch_renormalization_matches_its_formula():
    enable_small_batch_norm(norm := BatchRenorm1d(3), pretrained=False)
    nn.init.normal_(norm.weight)
    first_batch, x = torch.randn(6, 3) + 4, (0.2 * torch.randn(6, 3)).requires_grad_()
    norm(first_batch)

    actual = norm(x)

    variance, mean = torch.var_mean(torch.cat([first_batch, x.detach()]), 0, correction=0)
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))
    batch_std, running_std = ((v + norm.eps).sqrt() for v in (x.var(0, correction=0), variance))
    ratio, shift = (batch_std / running_std).detach(), ((x.mean(0) - mean) / running_std).detach()
    expected = ((x - x.mean(0)) / batch_std * ratio + shift) * norm.weight + norm.bias
    inputs, output_gradient = (x, norm.weight, norm.bias), torch.randn(6, 3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected))
    )
    torch.testing.assert_close(actual, norm.eval()(x))


def test_whitening_matches_damped_inverse_square_root_of_covariance():
    groups = [torch.randn(16) + torch.randn(5, 16) * torch.logspace(1, -1, 16) for _ in range(9)]
    whitening, embeddings = Whitening(16), functional.normalize(torch.randn(4, 16))
    torch.testing.assert_close(whitening(embeddings), embeddings)

    whitening.fit(groups, damping=3)

    scatter = sum(group.T.cov() for group in groups)
    metric = torch.linalg.inv(scatter + 3 * scatter.trace() / 16 * torch.eye(16))
    centered = embeddings - torch.cat(groups).mean(0)
    products = centered @ metric @ centered.T
    expected = products / products.diag().sqrt().outer(products.diag().sqrt())
    torch.testing.assert_close(whitening(embeddings) @ whitening(embeddings).T, expected)
