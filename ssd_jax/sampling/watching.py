"""Passes each step's tokens out of the compiled sampler, to a callback called a watcher."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from ssd_jax.protocols import Continuation

NO_TOKEN = -1  # fills out a draft or a round's tokens


class Frame(NamedTuple):
    """One sample's block after one step. A round of verification is a block of up to two steps."""

    prompt: int
    sample: int
    block: int
    step: int
    tokens: list[int]


class Watcher(Protocol):
    def begin(self, continuations: Sequence[Continuation]) -> None:
        """Is told what the next call of the compiled loop goes on with."""

    def __call__(self, frame: Frame) -> None: ...


# A compiled program refers to its watcher by a number, so that a new watcher needs no recompiling.
_watchers: dict[int, Watcher] = {}
_numbers = itertools.count()


@contextlib.contextmanager
def watched_by(watcher: Watcher | None, continuations: Sequence[Continuation]) -> Iterator[Any]:
    """Yields the number by which the compiled loop can reach `watcher`."""
    if watcher is None:
        yield None
        return
    watcher.begin(continuations)
    _watchers[number := next(_numbers)] = watcher
    try:
        yield np.int32(number)
        jax.effects_barrier()
    finally:
        del _watchers[number]


def show(
    watcher: Int[Array, ""],
    prompts: Int[Array, " batch"],
    samples: Int[Array, " batch"],
    blocks: Int[Array, " batch"],
    step: Int[Array, ""],
    tokens: Int[Array, "batch block"],
    is_moving: Bool[Array, " batch"],
) -> None:
    """Called inside the compiled loop. Sends a frame for each row that is still being denoised."""
    jax.debug.callback(_deliver, watcher, prompts, samples, blocks, step, tokens, is_moving)


def _deliver(*arrays: Any) -> None:
    number, prompts, samples, blocks, step, tokens, is_moving = (x.tolist() for x in arrays)
    if watcher := _watchers.get(number):  # it is gone if sampling was interrupted
        for row in np.flatnonzero(is_moving):
            watcher(Frame(prompts[row], samples[row], blocks[row], step, tokens[row]))


def show_round(
    watcher: Any,
    prompts: Int[Array, " batch"],
    samples: Int[Array, " batch"],
    rounds: Int[Array, " batch"],
    drafts: Int[Array, "batch draft"],
    written: Int[Array, "batch draft+1"],
) -> None:
    """Like `show`. For each row that wrote, it sends any draft, and then the tokens written."""
    jax.debug.callback(_deliver_round, watcher, prompts, samples, rounds, drafts, written)


def _deliver_round(number: Any, *arrays: Any) -> None:
    if watcher := _watchers.get(int(number)):
        for prompt, sample, block, *padded in zip(*(x.tolist() for x in arrays), strict=True):
            draft, written = ([x for x in each if x != NO_TOKEN] for each in padded)
            for step, tokens in enumerate(filter(None, [draft, written] if written else [])):
                watcher(Frame(prompt, sample, block, step, tokens))
