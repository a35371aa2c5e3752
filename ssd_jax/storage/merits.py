"""Ranks a run's checkpoints by their held-out scores, comparing only like with like."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ssd_jax.config.sections import Config, SampleConfig


class Scores(NamedTuple):
    """What a checkpoint records of its evaluation."""

    loss: float | None = None
    score: float | None = None  # the one that train.best_by names, unless that is the loss
    # Of the rows or prompts that it is ranked on; recorded from version 4.
    count: int | None = None  # type: ignore[assignment]


class Merit(NamedTuple):
    value: float  # the best is the highest
    limit: int  # on the number of rows or prompts
    count: int | None  # type: ignore[assignment]
    settings: SampleConfig | None  # that the prompts were answered with


def merit_of(config: Config, scores: Scores) -> Merit | None:
    train, (loss, score, count) = config.train, scores
    if train.best_by == "loss":
        return None if loss is None else Merit(-loss, train.eval_rows, count, None)
    return None if score is None else Merit(score, train.eval_prompts, count, config.sample)


def best_steps(merits: Mapping[int, Merit]) -> list[int]:
    """The best step for each way of scoring that the run has had, from the latest way back."""
    # Limits that are past the size of the held-out set all give the same score.
    size = min(
        (x.count for x in merits.values() if x.count and x.count < x.limit), default=math.inf
    )
    alike: dict[object, list[int]] = {}
    for step, merit in sorted(merits.items(), reverse=True):
        alike.setdefault((min(merit.limit, size), merit.settings), []).append(step)
    return [max(sorted(steps), key=lambda step: merits[step].value) for steps in alike.values()]
