"""Carries out any search: it has candidates written, scores them, and keeps the search's choice."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ssd_jax.protocols import Continuation
from ssd_jax.sampling.batching import Batch, Writer
from ssd_jax.sampling.search.base import Search
from ssd_jax.sampling.search.particles import Particles
from ssd_jax.sampling.search.scores import Ranking, Scorer, Scores
from ssd_jax.utils.errors import InputError

_NUMBERS_PER_ATTEMPT = 2**24  # more than a request's candidates, so no two share their keys


class Stage(NamedTuple):
    """A search, with the numbers that the request gives it."""

    search: Search
    rank_by: Ranking
    size: int = 1  # candidates in each attempt
    attempts: int = 1
    resample_every: int | None = None  # in tokens; None if the candidates are only ranked


def find(
    writer: Writer, scorer: Scorer, stages: Sequence[Stage], wanted: Sequence[Continuation]
) -> Iterable[Continuation]:
    """Gives each wanted sample. The first stage chooses among what the later stages find."""
    if not stages:
        return writer.write(writer, wanted)
    stage, *later = stages
    pools: list[list[Continuation]] = [[] for _ in wanted]
    pending = list(range(len(wanted)))
    for attempt in range(stage.attempts):
        drawn = [
            Continuation(x.prompt, x.sample * stage.size + n + attempt * _NUMBERS_PER_ATTEMPT)
            for x in (wanted[index] for index in pending)
            for n in range(stage.size)
        ]
        if stage.resample_every:
            groups = list(_resampled(writer, scorer, stage, drawn))
        else:
            groups = _in_groups(list(find(writer, scorer, later, drawn)), stage.size)
        for index, group in zip(pending, groups, strict=True):
            pools[index] += group
        if stage.attempts > 1:  # all the samples are checked in one batch
            latest = Scores(scorer, stage.rank_by, [pools[index][-1] for index in pending])
            if not (pending := list(itertools.compress(pending, latest.violations > 0))):
                break
    return [_chosen(scorer, stage, pool) for pool in pools]


def _in_groups(texts: list[Continuation], size: int) -> list[list[Continuation]]:
    return [texts[first : first + size] for first in range(0, len(texts), size)]


def _chosen(scorer: Scorer, stage: Stage, pool: list[Continuation]) -> Continuation:
    index = stage.search.best(Scores(scorer, stage.rank_by, pool)) if len(pool) > 1 else 0
    if index not in range(len(pool)):
        raise InputError(f"A search's best must give an index below {len(pool)}, not {index!r}.")
    attempts = len(pool) if stage.attempts > 1 else pool[index].attempts
    return pool[index].copy(calls=sum(each.calls for each in pool), attempts=attempts)


def _resampled(
    writer: Writer, scorer: Scorer, stage: Stage, drawn: list[Continuation]
) -> Iterator[list[Continuation]]:
    """Yields each sample's finished particles. A sample's particles all share one batch."""
    for texts in _in_groups(drawn, writer.batch_size):
        batch, pauses = Batch(writer, texts), _pauses(writer, stage.resample_every or 1)
        populations = [
            _Population(scorer, stage, np.random.default_rng([writer.seed, x.prompt, x.sample]))
            for x in texts[:: stage.size]
        ]
        while not batch.is_finished:
            batch.write(*next(pauses))
            parents: list[int | None] = []
            for each, own in zip(populations, _in_groups(batch.texts, stage.size), strict=True):
                first = len(parents)
                parents += [None if n is None else first + n for n in each.parents(own)]
            batch.take(parents)
        yield from (each.finished for each in populations)


def _pauses(writer: Writer, every: int) -> Iterator[tuple[int, tuple[int, int] | None]]:
    """The arguments of each `Batch.write`. Fewer tokens than a block's mean part of its steps."""
    size, steps = writer.decoder.block_size, writer.decoder.steps
    if every >= size:
        return itertools.repeat((every, None))
    bounds = np.unique(np.linspace(0, steps, math.ceil(size / every) + 1).round().astype(int))
    return itertools.cycle((size, pair) for pair in itertools.pairwise(bounds.tolist()))


class _Population:
    """The particles of one sample."""

    def __init__(self, scorer: Scorer, stage: Stage, rng: np.random.Generator) -> None:
        self._scorer, self._stage, self._rng = scorer, stage, rng
        self._live, self._calls = stage.size, 0
        self.finished: list[Continuation] = []

    def parents(self, rows: list[Continuation]) -> list[int | None]:
        """Sets the finished texts aside, and returns the row that each row goes on from."""
        stage, live = self._stage, rows[: self._live]
        assert isinstance(stage.search, Particles)
        self._calls += sum(each.calls for each in live)
        unfinished = [n for n, each in enumerate(live) if not each.is_finished]
        scores = Scores(self._scorer, stage.rank_by, live + self.finished)
        parents = []
        if unfinished:
            parents = np.ravel(stage.search.parents(scores, stage.size, self._rng)).tolist()
        self.finished += [each for each in live if each.is_finished]
        if (
            len(parents) > stage.size
            or set(parents) - set(unfinished)
            or not parents + self.finished
        ):
            raise InputError(
                f"A search's parents must be from 1 to {stage.size} indices of unfinished "
                f"candidates, and not {parents}."
            )
        for each in self.finished:  # the first carries the calls of all the particles
            each.calls = self._calls * (each is self.finished[0])
        self._live = len(parents)
        return [*map(int, parents), *[None] * (stage.size - len(parents))]
