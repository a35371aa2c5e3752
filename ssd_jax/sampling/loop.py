"""A scan over steps inside a loop over blocks: one compiled program, for any `Sampler`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, UInt32

from ssd_jax.families.base import Context, Sampler
from ssd_jax.guidance.patterns import START
from ssd_jax.guidance.steering import UNSTEERED, Brief, Steering

NO_STOP = -1  # a stop token that no vocabulary has


class Request(NamedTuple):
    """What all the rows share. Changing it compiles nothing."""

    seed: UInt32[Array, ""]
    blocks: Int[Array, ""]
    stop_token: Int[Array, ""]


class Rows(NamedTuple):
    prompts: Context  # a length of 0 marks a row that only fills the batch
    prompt_index: Int[Array, " batch"]
    sample_index: Int[Array, " batch"]
    targets: tuple[Any, ...]  # for each guide


class _Progress(NamedTuple):
    block: Int[Array, ""]
    text: Int[Array, "batch capacity+new"]  # each prompt, then what has been written after it
    memory: Any
    ended: Bool[Array, " batch"]
    states: Int[Array, " batch"]  # in the constraint


def _fold(keys: Key[Array, " batch"], number: Int[Array, ""] | int) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def _spans(
    text: Int[Array, "batch n"], starts: Int[Array, " batch"], size: int
) -> Int[Array, "batch size"]:
    return jax.vmap(lambda row, start: jax.lax.dynamic_slice(row, (start,), (size,)))(text, starts)


def sample_block(
    sampler: Sampler, memory: Any, keys: Key[Array, " batch"], brief: Brief = UNSTEERED
) -> Int[Array, "batch block"]:
    def step(state: Any, index: Int[Array, ""]) -> tuple[Any, None]:
        return sampler.step(memory, state, index, _fold(keys, index + 1), brief), None

    state, _ = jax.lax.scan(step, sampler.start(_fold(keys, 0)), jnp.arange(sampler.steps))
    return sampler.finish(state)


def sample_rows(
    max_blocks: int, sampler: Sampler, steering: Steering, request: Request, rows: Rows
) -> Int[Array, "batch max_blocks*block"]:
    """Continues each prompt. What follows a row's stop token, or its last block, is meaningless."""
    prompts, size = rows.prompts, sampler.block_size
    capacity = prompts.tokens.shape[1]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(request.seed), rows.prompt_index)
    keys = jax.vmap(jax.random.fold_in)(keys, rows.sample_index)

    def unfinished(progress: _Progress) -> Bool[Array, ""]:
        return (progress.block < request.blocks) & ~progress.ended.all()

    def write_block(progress: _Progress) -> _Progress:
        lengths = prompts.lengths + progress.block * size
        slid = jnp.maximum(lengths - capacity, 0)
        context = Context(_spans(progress.text, slid, capacity), lengths - slid)
        if capacity <= size:  # no room for a block after a prompt, so nothing carries over
            memory = sampler.read(context)
        else:
            memory = jax.lax.cond(
                (progress.block == 0) | ((slid > 0) & ~progress.ended).any(),
                lambda: sampler.read(context),
                lambda: sampler.read(context, progress.memory),
            )
        brief = Brief(steering, rows.targets, progress.block, progress.states)
        block = sample_block(sampler, memory, _fold(keys, progress.block), brief)
        text = jax.vmap(jax.lax.dynamic_update_slice)(progress.text, block, (lengths,))
        ended = progress.ended | (block == request.stop_token).any(axis=1)
        return _Progress(progress.block + 1, text, memory, ended, brief.states_after(block))

    start = _Progress(
        block=jnp.int32(0),
        text=jnp.pad(prompts.tokens, ((0, 0), (0, max_blocks * size))),
        memory=jax.tree.map(jnp.zeros_like, jax.eval_shape(sampler.read, prompts)),
        ended=prompts.lengths == 0,
        states=jnp.full_like(prompts.lengths, START),
    )
    text = jax.lax.while_loop(unfinished, write_block, start).text
    return _spans(text, prompts.lengths, max_blocks * size)
