"""Steers by rewards that have no gradient, by resampling, after FK Steering (arXiv 2501.06848).

A sample's particles are written a token or a block at a time. Between those stages, the host scores
their texts, and replaces the worse ones with copies of the better, which then go their own ways.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from ssd_jax.config.rules import updated
from ssd_jax.guidance.rewards import total_reward
from ssd_jax.protocols import Continuation, GenerationRequest
from ssd_jax.sampling.batching import Pipeline, Row, write
from ssd_jax.sampling.checks import can_check, disfluency, rambles, shortfalls, whole_texts
from ssd_jax.sampling.ranking import warn_of_ruled_out

MAX_PARTICLES = 1000
DEFAULT_PARTICLES = 16
_PRESSURE = 2.0  # in nats for each standard deviation of the rewards


def with_wider_choice(request: GenerationRequest) -> GenerationRequest:
    """Loosens the model's own min-p and top-p, which cut the rare tokens that a reward may need."""
    settings, factor = request.settings, math.sqrt(request.particles)
    wider = {"min_p": settings.min_p / factor, "top_p": 1 - (1 - settings.top_p) / factor}
    if factor == 1 or request.chosen & wider.keys():
        return request
    return dataclasses.replace(request, settings=updated(settings, wider))


def without_idle_drafts(request: GenerationRequest) -> GenerationRequest:
    """A draft is of no use to particles that pause after each token. Their text is the same."""
    is_idle = request.particles > 1 and request.settings.verify and not request.resample_every
    if not is_idle or request.chosen & {"verify", "draft_length"}:
        return request
    plain = updated(request.settings, {"verify": False, "next_token": True})
    return dataclasses.replace(request, settings=plain)


def log_weights(rewards: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Depends on standardized rewards, so their scale needs no tuning. -inf gets no weight."""
    if not (is_allowed := np.isfinite(rewards)).any():
        return np.zeros(len(rewards))
    scaled = rewards / (np.abs(rewards[is_allowed]).max() or 1)  # or a square might overflow
    return _PRESSURE * (scaled - scaled.max()) / (scaled[is_allowed].std() or 1)


def systematic_resample(
    weights: Float[np.ndarray, " n"], count: int, offset: float
) -> Int[np.ndarray, " {count}"]:
    """The parent of each of `count` new particles, in proportion to the weights."""
    ends = np.cumsum(weights) * count / weights.sum()
    parents = np.searchsorted(ends, np.arange(count) + offset, side="right")
    return np.minimum(parents, np.flatnonzero(weights)[-1])


class _Population:
    """The particles of one sample."""

    def __init__(self, pipeline: Pipeline, wanted: Continuation) -> None:
        self._pipeline, count = pipeline, pipeline.request.particles
        self._rng = np.random.default_rng([pipeline.request.seed, wanted.prompt, wanted.sample])
        self._finished: list[tuple[Continuation, float]] = []
        self._idle: list[Row] = []
        self.rows = [
            Row.begin(pipeline, Continuation(wanted.prompt, wanted.sample * count + number))
            for number in range(count)
        ]

    def resample(self) -> None:
        """Sets the finished texts aside, and resamples the others among themselves."""
        rewards = self._rewards([row.continuation for row in self.rows])
        for row, reward in zip(self.rows, rewards, strict=True):
            if row.is_finished:
                self._finished.append((row.continuation, reward))
                blank = Continuation(row.continuation.prompt, row.continuation.sample)
                self._idle.append(Row.begin(self._pipeline, blank))
        rewards = rewards[[not row.is_finished for row in self.rows]]
        self.rows = live = [row for row in self.rows if not row.is_finished]
        if not live:
            return
        # A finished text's place is worth using again only while the others can match it.
        if all(rewards.max() >= reward for _, reward in self._finished):
            self.rows, self._idle = live + self._idle, []
        parents = systematic_resample(
            np.exp(log_weights(rewards)), len(self.rows), self._rng.random()
        )
        self.rows = [row.copy_of(live[n]) for row, n in zip(self.rows, parents, strict=True)]

    def best(self) -> Continuation:
        """Weighs the rewards against the checks of other steering. With no other steering, the
        check of fluency only breaks ties. No check can put a ruled-out text before an allowed one.
        """
        pipeline, request = self._pipeline, self._pipeline.request
        ranked = sorted(self._finished, key=lambda pair: (-pair[1], pair[0].sample))
        calls = sum(each.calls for each, _ in ranked)
        allowed = [pair for pair in ranked if pair[1] > -np.inf]
        ranked = allowed or ranked
        if request.rewards:
            finished = [each for each, _ in ranked]
            ranked = list(itertools.compress(ranked, ~rambles(pipeline, finished)))
        tied = [pair for pair in ranked if pair[1] == ranked[0][1]]
        finalists = ranked[: request.particles] if can_check(pipeline.model, request) else tied
        texts, rewards = zip(*finalists, strict=True)
        merits = log_weights(np.array(rewards))
        best = texts[(merits - shortfalls(pipeline, texts)).argmax() if len(texts) > 1 else 0]
        if not allowed and request.best_of == 1:  # or another candidate may yet be allowed
            warn_of_ruled_out(whole_texts(pipeline, [best])[0])
        return dataclasses.replace(best, calls=calls)

    def _rewards(self, written: Sequence[Continuation]) -> Float[np.ndarray, " texts"]:
        pipeline, request = self._pipeline, self._pipeline.request
        of_guides = [guide.text_scorer.score_texts for guide in request.guides if guide.text_scorer]
        if rewards := request.rewards or of_guides:
            return total_reward(rewards, whole_texts(pipeline, written))
        return -disfluency(pipeline, written)


def write_with_particles(pipeline: Pipeline, wanted: list[Continuation]) -> Iterator[Continuation]:
    """Writes all the samples' particles in shared batches, and yields each sample's best."""
    populations = [_Population(pipeline, each) for each in wanted]
    blocks = math.ceil((pipeline.request.resample_every or 1) / pipeline.sampler.block_size)
    while unfinished := [each for each in populations if each.rows]:
        write(pipeline, [row for each in unfinished for row in each.rows], blocks)
        for each in unfinished:
            each.resample()
    return (each.best() for each in populations)
