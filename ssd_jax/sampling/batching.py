"""Packs prompts of any number and length into a few compiled shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ssd_jax import parallel
from ssd_jax.nn.padding import bucket, close_bucket
from ssd_jax.protocols import (
    NOT_FINITE,
    AnySampler,
    Codec,
    Context,
    Continuation,
    DraftingSampler,
    GenerationRequest,
    Guidance,
)
from ssd_jax.sampling.loop import NO_STOP, Limits, Rows, Written, sample_rows
from ssd_jax.sampling.verification import verify_rows
from ssd_jax.sampling.watching import Watcher, watched_by
from ssd_jax.utils.errors import InputError

_SMALLEST_CACHE = 64
_BATCHES_SORTED_TOGETHER = 16  # more would waste less on padding, and hold finished rows longer


class Pipeline(NamedTuple):
    """A request, with the parts that its family supplies to carry it out."""

    request: GenerationRequest
    codec: Codec
    sampler: AnySampler
    guidance: tuple[Guidance, ...]
    guidance_states: tuple[Any, ...]  # for each guidance, its first state for every prompt
    watcher: Watcher | None = None


@dataclasses.dataclass
class _Row:
    continuation: Continuation
    context: list[int]  # grows as the row is written, and is emptied once it is finished
    blocks: int = 0


@functools.cache
def _compiled(loop: Callable[..., Written], max_blocks: int) -> Callable[..., Written]:
    return parallel.map_rows(functools.partial(loop, max_blocks))


def continue_prompts(pipeline: Pipeline, skip: int = 0) -> Iterator[Continuation]:
    """Yields the candidates in order, past `skip`. Prompts of like length share a batch."""
    request = pipeline.request
    per_prompt = request.num_samples * request.best_of
    total = len(request.prompts) * per_prompt
    row_count = min(request.batch_size, bucket(total))
    sampler, guidance = parallel.replicate((pipeline.sampler, pipeline.guidance))
    pipeline = pipeline._replace(sampler=sampler, guidance=guidance)

    window = row_count * _BATCHES_SORTED_TOGETHER if row_count > 1 else 1
    for start in range(skip, total, window):
        numbers = range(start, min(start + window, total))
        continuations = (Continuation(*divmod(number, per_prompt)) for number in numbers)
        waiting = [_Row(each, list(pipeline.codec.context(each))) for each in continuations]
        by_length = sorted(waiting, key=lambda row: len(row.context))
        for first in range(0, len(by_length), row_count):
            _write_batch(pipeline, by_length[first : first + row_count], row_count)
            while waiting and not waiting[0].context:
                yield waiting.pop(0).continuation


def _write_batch(pipeline: Pipeline, batch: list[_Row], row_count: int) -> None:
    """Calls the compiled loop until every row is finished. Most batches need one call."""
    codec, sampler, size = pipeline.codec, pipeline.sampler, pipeline.sampler.block_size
    loop = verify_rows if isinstance(sampler, DraftingSampler) else sample_rows
    run = _compiled(loop, bucket(math.ceil(codec.max_new_tokens / size)))
    prompts = np.pad([row.continuation.prompt for row in batch], (0, row_count - len(batch)))
    states = jax.tree.map(lambda x: x[prompts], pipeline.guidance_states)
    stop_token = NO_STOP if codec.stop_token is None else codec.stop_token

    while unfinished := [row for row in batch if row.context]:
        longest = max(len(row.context) for row in unfinished)
        tokens_left = codec.max_new_tokens - min(len(x.continuation.tokens) for x in unfinished)
        blocks_left = math.ceil(tokens_left / size)
        capacity, blocks = next_stage(sampler, codec.longest_context, longest, blocks_left)
        numbers = np.array([blocks, codec.max_new_tokens, stop_token], np.int32)
        with watched_by(pipeline.watcher) as watcher:
            limits = Limits(np.uint32(pipeline.request.seed), *numbers)._replace(watcher=watcher)
            rows = _rows(batch, states, (row_count, capacity))
            tokens, calls, states = run((sampler, pipeline.guidance, limits), rows)
        for row, own_tokens, own_calls in zip(batch, tokens, calls, strict=False):
            if row.context:
                _append(row, own_tokens[: blocks * size].tolist(), codec, size)
                row.continuation.calls += int(own_calls)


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


def _rows(batch: Sequence[_Row], states: tuple[Any, ...], shape: tuple[int, int]) -> Rows:
    tokens, columns = np.zeros(shape, np.int32), np.zeros((5, shape[0]), np.int32)
    for index, row in enumerate(batch):
        seen, own = row.context[-shape[1] :], row.continuation
        tokens[index, : len(seen)] = seen
        columns[:, index] = len(seen), own.prompt, own.sample, row.blocks, len(own.tokens)
    arrays: Any = tokens, *columns, states
    return Rows(Context(*arrays[:2]), *arrays[2:])


def _append(row: _Row, tokens: list[int], codec: Codec, block_size: int) -> None:
    """Keeps a call's tokens up to the stop token, and sets the context to go on from."""
    own = row.continuation
    tokens = tokens[: codec.max_new_tokens - len(own.tokens)]
    if stops := codec.stop_token in tokens:
        tokens = tokens[: tokens.index(codec.stop_token) + 1]  # type: ignore[arg-type]
    if NOT_FINITE in tokens:
        raise InputError(
            "The logits are not finite. A guide's weight is too large, or its gradient is "
            "infinite (as that of log is at 0), or the model's weights are damaged."
        )
    own.ended = stops and codec.next_document is None
    own.tokens += tokens[:-1] if own.ended else tokens
    row.blocks += math.ceil(len(tokens) / block_size)
    row.context = list(codec.next_document or ()) if stops else row.context + tokens
    if len(own.tokens) == codec.max_new_tokens:
        row.context = []
