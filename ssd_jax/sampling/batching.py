"""Packs prompts of any number and length into a few compiled shapes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ssd_jax import parallel
from ssd_jax._errors import InputError
from ssd_jax.families.base import NOT_FINITE, Context, Sampler
from ssd_jax.guidance.steering import Steering
from ssd_jax.nn.padding import bucket
from ssd_jax.sampling.loop import Request, Rows, sample_rows

_SMALLEST_CAPACITY = 64


class Continuation(NamedTuple):
    tokens: list[int]  # without the stop token
    ended: bool


@functools.cache
def _compiled(max_blocks: int) -> Callable[..., Any]:
    return parallel.map_rows(functools.partial(sample_rows, max_blocks))


def _rows(
    jobs: Sequence[tuple[int, int]],
    prompts: Sequence[list[int]],
    targets: Sequence[np.ndarray | None],
    shape: tuple[int, int],
) -> Rows:
    tokens = np.zeros(shape, np.int32)
    lengths, prompt_index, sample_index = np.zeros((3, shape[0]), np.int32)
    for row, (prompt, sample) in enumerate(jobs):
        lengths[row], prompt_index[row], sample_index[row] = len(prompts[prompt]), prompt, sample
        tokens[row, : lengths[row]] = prompts[prompt]
    arrays: Any = tokens, lengths, prompt_index, sample_index
    own_targets = tuple(None if each is None else each[prompt_index] for each in targets)
    return Rows(Context(*arrays[:2]), arrays[2], arrays[3], own_targets)


def continue_prompts(
    sampler: Sampler,
    prompts: Sequence[list[int]],
    *,
    steering: Steering,
    targets: Sequence[np.ndarray | None],
    longest_context: int,
    num_samples: int,
    max_new_tokens: int,
    stop_token: int,
    seed: int,
    batch_size: int,
) -> Iterator[Continuation]:
    """Yields each prompt's samples in order. No prompt may be longer than `longest_context`."""
    jobs = [(prompt, sample) for prompt in range(len(prompts)) for sample in range(num_samples)]
    row_count = min(batch_size, bucket(len(jobs)))
    blocks = math.ceil(max_new_tokens / sampler.block_size)
    scalars: Any = np.uint32(seed), np.int32(blocks), np.int32(stop_token)
    run = _compiled(bucket(blocks))
    shared = parallel.replicate((sampler, steering, Request(*scalars)))

    for first in range(0, len(jobs), row_count):
        batch = jobs[first : first + row_count]
        needed = (
            max(len(prompts[prompt]) for prompt, _ in batch) + (blocks - 1) * sampler.block_size
        )
        capacity = min(max(bucket(needed), _SMALLEST_CAPACITY), longest_context)
        written = run(shared, _rows(batch, prompts, targets, (row_count, capacity)))
        for tokens in written[: len(batch), :max_new_tokens].tolist():
            ended = stop_token in tokens
            kept = tokens[: tokens.index(stop_token)] if ended else tokens
            if NOT_FINITE in kept:
                raise InputError(
                    "The logits are not finite. A guide's weight is too large, or its gradient is "
                    "infinite (as that of log is at 0), or the model's weights are damaged."
                )
            yield Continuation(kept, ended)
