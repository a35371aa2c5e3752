"""Percentile intervals for any metric that is a function of sums over samples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

DRAWS = 1000
FEWEST_PROMPTS = 10  # to resample; with fewer, the samples are resampled


class Metric(NamedTuple):
    parts: Float[np.ndarray, "samples parts"]
    from_sums: Callable[[Float[np.ndarray, " parts"]], float]  # NaN where it is undefined


class Estimate(NamedTuple):
    value: float
    draws: Float[np.ndarray, " draws"] | None = None

    def as_dict(self) -> dict[str, float]:
        draws = np.array([]) if self.draws is None else self.draws[np.isfinite(self.draws)]
        if not draws.size:
            return {"value": float(self.value)}
        low, high = np.percentile(draws, [2.5, 97.5]).tolist()
        return {"value": float(self.value), "low": low, "high": high}


def ratio(
    above: ArrayLike | Sequence[float],
    below: ArrayLike | Sequence[float] = 1,
    then: Callable[[float], float] = float,
) -> Metric:
    """Σ above / Σ below, which by default is a mean."""
    parts = np.stack(np.broadcast_arrays(above, below), axis=1).astype(float)
    return Metric(parts, lambda sums: then(sums[0] / sums[1]) if sums[1] else np.nan)


def percent(above: Sequence[float], below: Sequence[float] | int = 1) -> Metric:
    return ratio(above, below, lambda share: 100 * share)


def estimate(metric: Metric, units: Sequence[Sequence[int]] | None) -> Estimate:
    """Resamples `units`, each a list of samples. With None, there is no interval.

    The draws depend only on the number of units, so those of samples and of their gold pair up.
    """
    value = metric.from_sums(metric.parts.sum(axis=0))
    if units is None or len(units) < 2:
        return Estimate(value)
    sums = np.stack([metric.parts[list(unit)].sum(axis=0) for unit in units])
    rng, count = np.random.default_rng(0), len(units)
    repeats = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(DRAWS))
    return Estimate(value, np.array([metric.from_sums(each @ sums) for each in repeats]))
