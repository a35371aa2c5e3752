"""Passes each step's tokens out of the compiled loop, to a callback called a watcher."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.protocols import NO_TOKEN, Continuation, Frame
from ssd_jax.sampling.loop import Limits, Rows
from ssd_jax.utils.trajectory import Trajectory


class Watcher(Protocol):
    def begin(self, continuations: Sequence[Continuation]) -> None:
        """Is told what the next call of the compiled loop goes on with."""

    def __call__(self, frame: Frame) -> None: ...


class Recorder:
    """A watcher that adds every frame to its continuation, for `trajectory_of`."""

    def begin(self, continuations: Sequence[Continuation]) -> None:
        self._frames = {(each.prompt, each.sample): each.frames for each in continuations}

    def __call__(self, frame: Frame) -> None:
        self._frames[frame.prompt, frame.sample].append(frame)


def trajectory_of(continuation: Continuation, tokenizer: Tokenizer) -> Trajectory:
    # JAX doesn't promise the frames' order.
    frames = sorted(continuation.frames, key=lambda frame: (frame.block, frame.step))
    by_block = itertools.groupby(frames, lambda frame: frame.block)
    tokens = {token for frame in frames for token in frame.tokens}
    return Trajectory(
        [[frame.tokens for frame in block] for _, block in by_block],
        {token: tokenizer.piece(token) for token in tokens},
    )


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
    limits: Limits,
    rows: Rows,
    step: Int[Array, ""],
    frames: Int[Array, "batch frames width"],
    is_shown: Bool[Array, " batch"],
) -> None:
    """Called inside the compiled loop. Sends each row's frames, which count up from `step`."""
    if limits.watcher is not None:
        own = rows.prompt, rows.sample, rows.blocks, frames, is_shown
        jax.debug.callback(_deliver, limits.watcher, step, *own)


def _deliver(number: Any, first_step: Any, *arrays: Any) -> None:
    watcher = _watchers.get(int(number))  # it is gone if sampling was interrupted
    for *place, frames, is_shown in zip(*(x.tolist() for x in arrays), strict=True):
        filled = filter(None, ([x for x in frame if x != NO_TOKEN] for frame in frames))
        for step, tokens in enumerate(filled, start=int(first_step)):
            if watcher and is_shown:
                watcher(Frame(*place, step, tokens))  # type: ignore[call-arg]
