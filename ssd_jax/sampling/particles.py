"""Steers by rewards that have no gradient, by resampling, after FK Steering (arXiv 2501.06848).

A sample's particles are written a few tokens at a time. Between those stages, the host scores
their texts, and replaces the worse ones with copies of the better, which then go their own ways.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from ssd_jax.guidance.rewards import total_reward
from ssd_jax.protocols import Continuation
from ssd_jax.sampling.batching import Pipeline, Row, write
from ssd_jax.sampling.checks import disfluency, shortfalls, whole_texts

MAX_PARTICLES = 1000
DEFAULT_PARTICLES = 16
_TOKENS_PER_STAGE = 2
_PRESSURE = 1.0


def resampling_weights(rewards: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """exp(reward / deviation), so that the rewards' scale needs no tuning. -inf gets no weight."""
    if not (is_allowed := np.isfinite(rewards)).any():
        return np.ones(len(rewards))
    scaled = rewards / (np.abs(rewards[is_allowed]).max() or 1)  # or a square might overflow
    return np.exp(_PRESSURE * (scaled - scaled.max()) / (scaled[is_allowed].std() or 1))


def systematic_resample(weights: Float[np.ndarray, " n"], offset: float) -> Int[np.ndarray, " n"]:
    """The parent of each new particle. With equal weights, every particle is its own."""
    ends = np.cumsum(weights) * len(weights) / weights.sum()
    parents = np.searchsorted(ends, np.arange(len(weights)) + offset, side="right")
    return np.minimum(parents, np.flatnonzero(weights)[-1])


class _Population:
    """The particles of one sample."""

    def __init__(self, pipeline: Pipeline, wanted: Continuation) -> None:
        self._pipeline, count = pipeline, pipeline.request.particles
        self._rng = np.random.default_rng([pipeline.request.seed, wanted.prompt, wanted.sample])
        self._finished: list[tuple[Continuation, float]] = []
        self.rows = [
            Row.begin(pipeline, Continuation(wanted.prompt, wanted.sample * count + number))
            for number in range(count)
        ]

    def resample(self) -> None:
        """Sets the finished particles aside, and resamples the others among themselves."""
        rewards = self._rewards([row.continuation for row in self.rows])
        scored = list(zip(self.rows, rewards, strict=True))
        self._finished += [(row.continuation, x) for row, x in scored if row.is_finished]
        live = [row for row in self.rows if not row.is_finished]
        self.rows = []
        if live:
            weights = resampling_weights(rewards[[not row.is_finished for row, _ in scored]])
            parents = systematic_resample(weights, self._rng.random())
            self.rows = [row.copy_of(live[n]) for row, n in zip(live, parents, strict=True)]

    def best(self) -> Continuation:
        """The finished text with the highest reward. Of several, the first that passes checks."""
        finished = sorted(self._finished, key=lambda pair: pair[0].sample)
        highest = max(reward for _, reward in finished)
        tied = [each for each, reward in finished if reward == highest]
        chosen = tied[shortfalls(self._pipeline, tied).argmin() if len(tied) > 1 else 0]
        return dataclasses.replace(chosen, calls=sum(each.calls for each, _ in finished))

    def _rewards(self, written: Sequence[Continuation]) -> Float[np.ndarray, " texts"]:
        pipeline, request = self._pipeline, self._pipeline.request
        of_guides = [guide.text_scorer.score_texts for guide in request.guides if guide.text_scorer]
        if rewards := request.rewards or of_guides:
            return total_reward(rewards, whole_texts(pipeline, written))
        return -disfluency(pipeline, written)


def write_with_particles(pipeline: Pipeline, wanted: list[Continuation]) -> Iterator[Continuation]:
    """Writes all the samples' particles in shared batches, and yields each sample's best."""
    populations = [_Population(pipeline, each) for each in wanted]
    tokens = pipeline.request.resample_every or _TOKENS_PER_STAGE
    blocks = math.ceil(tokens / pipeline.sampler.block_size)
    while unfinished := [each for each in populations if each.rows]:
        write(pipeline, [row for each in unfinished for row in each.rows], blocks)
        for each in unfinished:
            each.resample()
    return (each.best() for each in populations)
