"""Steers by rewards that have no gradient, by resampling, after FK Steering (arXiv 2501.06848)."""

import numpy as np
from jaxtyping import Float, Int

from ssd_jax.config.rules import NOT_NEGATIVE, POSITIVE, setting
from ssd_jax.sampling.search.base import Search
from ssd_jax.sampling.search.scores import Scores


class Particles(Search):
    """Writes `particles` candidates together, and replaces the worse by copies of the better."""

    pressure: float = setting(
        2.0, POSITIVE, "The nats of weight for each standard deviation of the rewards."
    )
    widening: float = setting(
        0.5,
        NOT_NEGATIVE,
        "K particles divide the model's min-p, and what its top-p leaves out, by K to this power.",
    )
    finalists: int = setting(
        8, POSITIVE, "So many of the best finished texts are checked, and as many from all ranks."
    )
    max_loss_ratio: float = setting(
        1.25, POSITIVE, "A finalist's loss may be so many times the least rate of loss among them,"
    )
    loss_margin: float = setting(15.0, NOT_NEGATIVE, "plus so many nats.")

    def parents(
        self, scores: Scores, count: int, rng: np.random.Generator
    ) -> Int[np.ndarray, " n"]:
        """The unfinished candidate that each of up to `count` particles goes on from."""
        rewards, finished = scores.rewards, scores.finished
        live = np.flatnonzero(~finished)
        # A finished text's place is worth using again only while the others can match it.
        count = count if rewards[live].max() >= rewards.max() else len(live)
        weights = np.exp(self.pressure * standardized(rewards[live]))
        return live[systematic_resample(weights, count, rng.random())]

    def best(self, scores: Scores) -> int:
        """Weighs the rewards against the checks. If they tie, the more fluent text wins."""
        # The best texts may all be copies of one that is not fluent, so others set the standard.
        order = np.argsort(-scores.rewards, kind="stable")
        spread = order[:: -(-len(order) // self.finalists)]
        chosen = np.array(list(dict.fromkeys([*order[: self.finalists], *spread])))
        finalists = scores[chosen]
        rewards, losses, lengths = finalists.rewards, finalists.losses, finalists.lengths.clip(1)
        # Once a text has lost its way no token of it is a surprise, but its whole loss is high.
        most = self.max_loss_ratio * (losses / lengths).min() * lengths + self.loss_margin
        merits = self.pressure * standardized(rewards) - finalists.violations
        ranks = -finalists.surprises, merits, losses <= most, rewards > -np.inf
        return int(chosen[np.lexsort((-np.arange(len(chosen)), *ranks))[-1]])


def standardized(rewards: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The standard deviations below the best, so that a reward's scale needs no tuning."""
    if not (is_allowed := np.isfinite(rewards)).any():
        return np.zeros(len(rewards))
    scaled = rewards / (np.abs(rewards[is_allowed]).max() or 1)  # or a square might overflow
    return (scaled - scaled.max()) / (scaled[is_allowed].std() or 1)


def systematic_resample(
    weights: Float[np.ndarray, " n"], count: int, offset: float
) -> Int[np.ndarray, " {count}"]:
    """The parent of each of `count` new particles, in proportion to the weights."""
    ends = np.cumsum(weights) * count / weights.sum()
    parents = np.searchsorted(ends, np.arange(count) + offset, side="right")
    return np.minimum(parents, np.flatnonzero(weights)[-1])
