"""A scan over steps inside a loop over blocks: one compiled program, for any `Sampler`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, UInt32

from ssd_jax.families.base import Context, Sampler
from ssd_jax.guidance.steering import UNSTEERED, Brief, Steering
from ssd_jax.sampling import watching

NO_STOP = -1  # a stop token that no vocabulary has


class Request(NamedTuple):
    """What all the rows share. Changing it compiles nothing."""

    seed: UInt32[Array, ""]
    first_block: Int[Array, ""]  # how many the prompts already hold, from an earlier call
    blocks: Int[Array, ""]
    stop_token: Int[Array, ""]
    watcher: Int[Array, ""] | None = None  # with None, the program has no call to the host


class Rows(NamedTuple):
    prompts: Context  # a length of 0 marks a row that only fills the batch
    prompt_index: Int[Array, " batch"]
    sample_index: Int[Array, " batch"]
    targets: tuple[Any, ...]  # for each guide
    states: Int[Array, " batch"]  # in the constraint


class Written(NamedTuple):
    tokens: Int[Array, "batch max_blocks*block"]
    calls: Int[Array, " batch"]  # of the network, that each row needed
    states: Int[Array, " batch"]


class Block(NamedTuple):
    tokens: Int[Array, "batch block"]
    calls: Int[Array, " batch"]


class _Denoising(NamedTuple):
    state: Any
    block: Block  # a row of it stays as it is once the row has settled
    stood: Int[Array, " batch"]  # steps since a token last changed
    settled: Bool[Array, " batch"]


class _Progress(NamedTuple):
    block: Int[Array, ""]
    text: Int[Array, "batch capacity+new"]  # each prompt, then what has been written after it
    memory: Any
    ended: Bool[Array, " batch"]
    states: Int[Array, " batch"]
    calls: Int[Array, " batch"]


def _fold(keys: Key[Array, " batch"], number: Int[Array, ""] | int) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def _spans(
    text: Int[Array, "batch n"], starts: Int[Array, " batch"], size: int
) -> Int[Array, "batch size"]:
    return jax.vmap(lambda row, start: jax.lax.dynamic_slice(row, (start,), (size,)))(text, starts)


def sample_block(
    sampler: Sampler,
    memory: Any,
    keys: Key[Array, " batch"],
    ended: Bool[Array, " batch"],
    brief: Brief = UNSTEERED,
    show: Callable[[Array, Array, Array], None] | None = None,
) -> Block:
    """Each row settles by itself, and the steps that no row needs are skipped."""
    # A guide may yet move a block that stands still.
    first_counted = jnp.maximum(sampler.patience.first, brief.guided_steps())

    def step(before: _Denoising, index: Int[Array, ""]) -> _Denoising:
        state = sampler.step(memory, before.state, index, _fold(keys, index + 1), brief)
        tokens = jnp.where(before.settled[:, None], before.block.tokens, sampler.finish(state))
        if show:
            show(index, tokens, ~before.settled)
        stands = (tokens == before.block.tokens).all(axis=1) & (index >= first_counted)
        stood = jnp.where(stands, before.stood + 1, 0)
        block = Block(tokens, before.block.calls + ~before.settled)
        return _Denoising(state, block, stood, before.settled | (stood >= sampler.patience.steps))

    def step_if_needed(before: _Denoising, index: Int[Array, ""]) -> tuple[_Denoising, None]:
        return jax.lax.cond(before.settled.all(), lambda x, _: x, step, before, index), None

    state, zeros = sampler.start(_fold(keys, 0)), jnp.zeros(len(keys), jnp.int32)
    start = _Denoising(state, Block(sampler.finish(state), zeros), zeros, ended)
    return jax.lax.scan(step_if_needed, start, jnp.arange(sampler.steps))[0].block


def sample_rows(
    max_blocks: int, sampler: Sampler, steering: Steering, request: Request, rows: Rows
) -> Written:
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
        number = request.first_block + progress.block
        brief = Brief(steering, rows.targets, number, progress.states)
        place: Any = request.watcher, rows.prompt_index, rows.sample_index, number
        show = None if request.watcher is None else functools.partial(watching.show, *place)
        block_keys = _fold(keys, number)
        block, calls = sample_block(sampler, memory, block_keys, progress.ended, brief, show)
        text = jax.vmap(jax.lax.dynamic_update_slice)(progress.text, block, (lengths,))
        ended = progress.ended | (block == request.stop_token).any(axis=1)
        states = brief.states_after(block)
        return _Progress(progress.block + 1, text, memory, ended, states, progress.calls + calls)

    start = _Progress(
        block=jnp.int32(0),
        text=jnp.pad(prompts.tokens, ((0, 0), (0, max_blocks * size))),
        memory=jax.tree.map(jnp.zeros_like, jax.eval_shape(sampler.read, prompts)),
        ended=prompts.lengths == 0,
        states=rows.states,
        calls=jnp.zeros_like(prompts.lengths),
    )
    end = jax.lax.while_loop(unfinished, write_block, start)
    return Written(_spans(end.text, prompts.lengths, max_blocks * size), end.calls, end.states)
