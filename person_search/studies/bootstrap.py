"""Bootstrap confidence intervals. Queries of one identity are correlated, so it is the unit."""

import numpy as np

from person_search.structures import FloatArray, IntArray

RESAMPLE_COUNT = 2000
QUANTILES = 0.025, 0.975
METHOD = (
    "Intervals are 95% bootstrap intervals from 2,000 resamples of identities. With one identity "
    "they span the metric's whole range."
)


def estimate_mean(name: str, values: FloatArray, identities: IntArray) -> dict[str, float]:
    """Return the mean of per-query `values` and its interval, as `name`, `name`_low, `name`_high.

    Args:
        name: The metric's key.
        values: Shape (Q,), or (S, Q) for S training seeds, which are then resampled too.
        identities: Each query's identity (Q,).
    """
    return _bootstrap(name, values, identities, value_range=(0.0, 1.0))


def estimate_gain(
    name: str, differences: FloatArray, identities: IntArray, *, is_same_model: bool
) -> dict[str, float]:
    """Like `estimate_mean`, for paired `differences` between two models' per-query values."""
    value_range = (0.0, 0.0) if is_same_model else (-1.0, 1.0)
    return _bootstrap(name, differences, identities, value_range)


def _bootstrap(
    name: str, values: FloatArray, identities: IntArray, value_range: tuple[float, float]
) -> dict[str, float]:
    values = np.atleast_2d(values).astype(float)
    _, groups, group_sizes = np.unique(identities, return_inverse=True, return_counts=True)
    low, high = value_range  # one identity has no variance to estimate
    if len(group_sizes) > 1:
        rng = np.random.default_rng(0)
        sums = np.array([np.bincount(groups, seed_values) for seed_values in values])
        seed_weights, group_weights = (
            rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
            for count in sums.shape
        )
        totals = (seed_weights @ sums * group_weights).sum(1)
        means = totals / (len(values) * group_weights @ group_sizes)
        low, high = np.quantile(means, QUANTILES).tolist()
    return {name: float(values.mean()), f"{name}_low": low, f"{name}_high": high}
