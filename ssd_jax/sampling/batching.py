"""Packs prompts of any number and length into a few compiled shapes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ssd_jax import parallel
from ssd_jax.nn.padding import bucket, close_bucket
from ssd_jax.nn.windows import context_start
from ssd_jax.protocols import (
    NOT_FINITE,
    AnySampler,
    Codec,
    Context,
    Continuation,
    DraftingSampler,
    GenerationRequest,
    Guidance,
    Model,
)
from ssd_jax.sampling.loop import Limits, Rows, Written, sample_rows
from ssd_jax.sampling.verification import verify_rows
from ssd_jax.sampling.watching import NO_TOKEN, Watcher, watched_by
from ssd_jax.utils.errors import InputError

_SMALLEST_CACHE = 64


class Pipeline(NamedTuple):
    """A request, with the parts that its family supplies to carry it out."""

    model: Model
    request: GenerationRequest
    codec: Codec
    sampler: AnySampler
    guidance: tuple[Guidance, ...]
    guidance_states: tuple[Any, ...]  # for each guidance, its first state for every prompt
    watcher: Watcher | None = None
    inspect: Callable[[tuple[Any, ...]], None] | None = None  # gets each finished row's states

    @property
    def row_count(self) -> int:
        """The size of every batch, including any padding."""
        request = self.request
        total = len(request.prompts) * request.num_samples * request.best_of * request.particles
        return min(request.batch_size, bucket(total))


@dataclasses.dataclass
class Row:
    """A continuation that is being written, with all that the compiled loop needs to go on."""

    continuation: Continuation
    context: list[int]  # grows as the row is written, and is emptied once it is finished
    guidance_states: tuple[Any, ...]
    blocks: int = 0
    pause_at: int = 0  # the number of tokens after which the current `write` leaves it

    @classmethod
    def begin(cls, pipeline: Pipeline, continuation: Continuation) -> "Row":
        states = jax.tree.map(lambda x: x[continuation.prompt], pipeline.guidance_states)
        return cls(continuation, list(pipeline.codec.context(continuation)), states)

    @property
    def is_finished(self) -> bool:
        return not self.context

    @property
    def tokens_due(self) -> int:
        return 0 if self.is_finished else max(self.pause_at - len(self.continuation.tokens), 0)

    def copy_of(self, other: "Row") -> "Row":
        """A row with `other`'s text, which keeps this row's random keys and count of calls."""
        own, theirs = self.continuation, other.continuation
        text = dataclasses.replace(own, tokens=list(theirs.tokens), frames=list(theirs.frames))
        return dataclasses.replace(other, continuation=text, context=list(other.context))


@functools.cache
def _compiled(loop: Callable[..., Written], max_blocks: int) -> Callable[..., Written]:
    return parallel.map_rows(functools.partial(loop, max_blocks))


def write_in_order(pipeline: Pipeline, wanted: list[Continuation]) -> Iterator[Continuation]:
    """Writes the continuations, and yields each as soon as those before it are finished too."""
    waiting = [Row.begin(pipeline, each) for each in wanted]
    for batch in _batches(waiting, pipeline.row_count):
        write(pipeline, batch)
        while waiting and waiting[0].is_finished:
            yield waiting.pop(0).continuation


def write(pipeline: Pipeline, rows: Sequence[Row], blocks: int | None = None) -> None:
    """Writes each row to its end, or for that many more `blocks`."""
    most = pipeline.codec.max_new_tokens
    more = most if blocks is None else blocks * pipeline.sampler.block_size
    for row in rows:
        row.pause_at = min(len(row.continuation.tokens) + more, most)
    for batch in _batches(rows, pipeline.row_count):
        _write_batch(pipeline, batch)


def _batches(rows: Sequence[Row], size: int) -> list[list[Row]]:
    """Contexts of like length share a batch."""
    by_length = sorted(rows, key=lambda row: len(row.context))
    return [by_length[first : first + size] for first in range(0, len(rows), size)]


def _write_batch(pipeline: Pipeline, batch: list[Row]) -> None:
    """Calls the compiled loop until no row has tokens due. Most batches need one call."""
    codec, sampler, size = pipeline.codec, pipeline.sampler, pipeline.sampler.block_size
    loop = verify_rows if isinstance(sampler, DraftingSampler) else sample_rows
    run = _compiled(loop, bucket(math.ceil(codec.max_new_tokens / size)))
    # With no stop token the array keeps its shape, so that the same program serves.
    stops, seed = np.array(codec.stop_tokens or [NO_TOKEN], np.int32), pipeline.request.seed
    opening = jax.tree.map(np.int32, pipeline.model.tokenizer.window_token)

    while due := [row for row in batch if row.tokens_due]:
        longest = max(len(row.context) for row in due)
        blocks_due = [math.ceil(row.tokens_due / size) for row in due]
        capacity, blocks = next_stage(sampler, codec.longest_context, longest, max(blocks_due))
        with watched_by(pipeline.watcher, [row.continuation for row in due]) as watcher:
            limits = Limits(np.uint32(seed), np.int32(blocks), stops, watcher, opening)
            rows = _rows(due, (pipeline.row_count, capacity))
            tokens, calls, states = run((sampler, pipeline.guidance, limits), rows)
        for index, row in enumerate(due):
            _append(row, tokens[index, : min(blocks, blocks_due[index]) * size].tolist(), pipeline)
            row.continuation.calls += int(calls[index])
            row.guidance_states = jax.tree.map(operator.itemgetter(index), states)
            if row.is_finished and pipeline.inspect:
                pipeline.inspect(row.guidance_states)


def next_stage(sampler: AnySampler, most: int, length: int, blocks: int) -> tuple[int, int]:
    """The context's capacity, up to `most`, and how many of the `blocks` left to write with it.

    Padding costs a cache little, so one compiled program writes all the blocks. Without a cache it
    costs as much as text, so the capacity grows with the text.
    """
    size = sampler.block_size
    if sampler.caches_context:
        capacity = max(bucket(length + (blocks - 1) * size), _SMALLEST_CACHE)
    else:
        capacity = close_bucket(length)
    if capacity >= most:
        return most, blocks
    return capacity, min(1 + (capacity - length) // size, blocks)


def _rows(batch: Sequence[Row], shape: tuple[int, int]) -> Rows:
    tokens, columns = np.zeros(shape, np.int32), np.zeros((6, shape[0]), np.int32)
    for index, row in enumerate(batch):
        seen, own = row.context[-shape[1] :], row.continuation
        tokens[index, : len(seen)] = seen
        place = own.prompt, own.sample, row.blocks, len(own.tokens), row.pause_at
        columns[:, index] = len(seen), *place
    filled = [*batch, *[batch[0]] * (shape[0] - len(batch))]
    states = jax.tree.map(lambda *each: np.stack(each), *(row.guidance_states for row in filled))
    arrays: Any = tokens, *columns, states
    return Rows(Context(*arrays[:2]), *arrays[2:])


def _append(row: Row, tokens: list[int], pipeline: Pipeline) -> None:
    """Keeps a call's tokens up to the stop token, and sets the context to go on from."""
    own, codec, sampler = row.continuation, pipeline.codec, pipeline.sampler
    tokens = tokens[: codec.max_new_tokens - len(own.tokens)]
    stop = next((n for n, token in enumerate(tokens) if token in codec.stop_tokens), None)
    if stops := stop is not None:
        tokens = tokens[: stop + 1]
    if NOT_FINITE in tokens:
        raise InputError(
            "The logits are not finite. A guide's weight is too large, or its gradient is "
            "infinite (as that of log is at 0), or the model's weights are damaged."
        )
    own.ended = stops and codec.next_document is None
    own.tokens += tokens[:-1] if own.ended else tokens
    row.blocks += math.ceil(len(tokens) / sampler.block_size)
    row.context = list(codec.next_document or ()) if stops else row.context + tokens
    if isinstance(sampler, DraftingSampler):
        del row.context[: context_start(len(row.context), sampler.window)]
    if len(own.tokens) == codec.max_new_tokens:
        row.context = []
