"""A scan over steps inside a loop over blocks: one compiled program, for any `Sampler`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Key, UInt32

from ssd_jax.protocols import Context, ContextCache, EarlyExit, Guidance, Sampler, Step
from ssd_jax.sampling import watching
from ssd_jax.utils import backend


class Limits(NamedTuple):
    """The numbers that all rows share. They are traced, so changing one compiles nothing."""

    seed: UInt32[ArrayLike, ""]
    blocks: Int[ArrayLike, ""]  # to write in this call
    stop_tokens: Int[ArrayLike, " stops"]
    watcher: Int[ArrayLike, ""] | None = None  # with None, the program never calls the host
    window_token: Int[ArrayLike, ""] | None = None  # a BOS that opens every window

    def window(self, text: Int[Array, "batch n"], starts: Int[Array, " batch"], size: int) -> Array:
        tokens = spans(text, starts, size)
        return tokens if self.window_token is None else tokens.at[:, 0].set(self.window_token)


class Rows(NamedTuple):
    """A batch of samples, each of which may have been begun by an earlier call."""

    context: Context  # a length of 0 marks a row with nothing to write
    prompt_index: Int[Array, " batch"]
    sample_index: Int[Array, " batch"]
    blocks_written: Int[Array, " batch"]
    tokens_written: Int[Array, " batch"]
    pause_at: Int[Array, " batch"]  # a row stops with the block that brings it to so many tokens
    guidance_states: tuple[Any, ...]


class Written(NamedTuple):
    tokens: Int[Array, "batch tokens"]
    calls: Int[Array, " batch"]  # of the network, that each row needed
    guidance_states: tuple[Any, ...] = ()


class _Denoising(NamedTuple):
    state: Any
    block: Written  # a row of it stays as it is once that row is done
    unchanged: Int[Array, " batch"]  # steps since a token last changed
    done: Bool[Array, " batch"]


class _Progress(NamedTuple):
    block: Int[Array, ""]
    text: Int[Array, "batch room"]  # each context, then what has been written after it
    cache: ContextCache
    ended: Bool[Array, " batch"]
    guidance_states: tuple[Any, ...]
    calls: Int[Array, " batch"]


def fold(keys: Key[Array, " batch"], numbers: Int[ArrayLike, "*batch"]) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, (0, 0 if jnp.ndim(numbers) else None))(keys, numbers)


def row_keys(limits: Limits, rows: Rows) -> Key[Array, " batch"]:
    """A key for each sample, which doesn't depend on the batch that the sample is in."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(limits.seed), rows.prompt_index)
    return fold(keys, rows.sample_index)


def spans(
    text: Int[Array, "batch n"], starts: Int[Array, " batch"], size: int
) -> Int[Array, "batch size"]:
    return jax.vmap(lambda row, start: jax.lax.dynamic_slice(row, (start,), (size,)))(text, starts)


def guided(
    prediction: Any, step: Step, guidance: Sequence[Guidance], states: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...]]:
    """Applies each guidance in turn."""
    after = []
    for each, state in zip(guidance, states, strict=True):
        prediction, state = each(prediction, step, state)
        after.append(state)
    return prediction, tuple(after)


def advanced(guidance: Sequence[Guidance], states: tuple[Any, ...], *block: Array) -> tuple:
    return tuple(each.advance(state, *block) for each, state in zip(guidance, states, strict=True))


def sample_block(
    sampler: Sampler,
    cache: ContextCache,
    first: Step,
    ended: Bool[Array, " batch"],
    guidance: Sequence[tuple[Guidance, Any]] = (),
    show: Callable[[Array, Array, Array], None] | None = None,
) -> Written:
    """Denoises one block. Each row exits early by itself, and steps that no row needs are skipped.

    `first.keys` seed the whole block. `guidance` pairs each guidance with its state.
    """
    patience, first_counted = sampler.early_exit or EarlyExit(*jnp.array([1, sampler.steps]))
    chain, first_states = [each for each, _ in guidance], tuple(state for _, state in guidance)
    for each in chain:
        first_counted = jnp.maximum(first_counted, each.last_step + 1)

    def denoise(before: _Denoising, number: Int[Array, ""]) -> _Denoising:
        keys = fold(first.keys, number + 1)
        step = first._replace(number=number, keys=keys, is_writing=~before.done)
        prediction = sampler.predict(cache, before.state, step)
        prediction, guidance_states = guided(prediction, step, chain, before.block.guidance_states)
        state = sampler.transition(before.state, prediction, step)

        tokens = jnp.where(before.done[:, None], before.block.tokens, sampler.tokens(state))
        if show:
            show(number, tokens, ~before.done)
        is_same = (tokens == before.block.tokens).all(axis=1) & (number >= first_counted)
        unchanged = jnp.where(is_same, before.unchanged + 1, 0)
        block = Written(tokens, before.block.calls + ~before.done, guidance_states)
        return _Denoising(state, block, unchanged, before.done | (unchanged >= patience))

    def denoise_all(before: _Denoising, numbers: Int[Array, " group"]) -> _Denoising:
        if len(numbers) == 1:
            return denoise(before, numbers[0])
        return jax.lax.scan(lambda *given: (denoise(*given), None), before, numbers)[0]

    def denoise_if_needed(before: _Denoising, numbers: Array) -> tuple[_Denoising, None]:
        return jax.lax.cond(before.done.all(), lambda x, _: x, denoise_all, before, numbers), None

    state, zeros = sampler.init(fold(first.keys, 0)), jnp.zeros(len(first.keys), jnp.int32)
    start = _Denoising(state, Written(sampler.tokens(state), zeros, first_states), zeros, ended)
    groups = jnp.arange(sampler.steps).reshape(-1, 1 if show else _between_checks(sampler.steps))
    return jax.lax.scan(denoise_if_needed, start, groups)[0].block


def _between_checks(steps: int) -> int:
    """How many steps run between checks for early exit, each of which stalls a GPU."""
    sizes = (4, 5, 3, 2, 1) if backend.platform() == "gpu" else (1,)
    return next(size for size in sizes if steps % size == 0)


def sample_rows(
    max_blocks: int, sampler: Sampler, guidance: tuple[Guidance, ...], limits: Limits, rows: Rows
) -> Written:
    """Continues each row. What follows a row's stop token, or its last block, is meaningless."""
    (given, given_lengths), size = rows.context, sampler.block_size
    capacity = given.shape[1]
    keys = row_keys(limits, rows)

    def unfinished(progress: _Progress) -> Bool[Array, ""]:
        return (progress.block < limits.blocks) & ~progress.ended.all()

    def write_block(progress: _Progress) -> _Progress:
        lengths = given_lengths + progress.block * size
        slid = jnp.maximum(lengths - capacity, 0)  # tokens that have left the window
        context = Context(limits.window(progress.text, slid, capacity), lengths - slid)
        if capacity <= size:  # no room for a block after a prompt, so no cache carries over
            cache = sampler.prefill(context)
        else:
            cache = jax.lax.cond(
                (progress.block == 0) | ((slid > 0) & ~progress.ended).any(),
                lambda: sampler.prefill(context),
                lambda: sampler.prefill(context, progress.cache),
            )
        numbers = rows.blocks_written + progress.block
        written = rows.tokens_written + progress.block * size
        first = Step(jnp.int32(0), fold(keys, numbers), context, written)
        place: Any = limits.watcher, rows.prompt_index, rows.sample_index, numbers
        show = None if limits.watcher is None else functools.partial(watching.show, *place)
        paired = list(zip(guidance, progress.guidance_states, strict=True))
        block, calls, states = sample_block(sampler, cache, first, progress.ended, paired, show)

        is_stop = jnp.isin(block, limits.stop_tokens)
        stops = is_stop.any(axis=1)
        kept = jnp.where(stops, is_stop.argmax(axis=1) + 1, size) * ~progress.ended
        return _Progress(
            block=progress.block + 1,
            text=jax.vmap(jax.lax.dynamic_update_slice)(progress.text, block, (lengths,)),
            cache=cache,
            ended=progress.ended | stops | (written + size >= rows.pause_at),
            guidance_states=advanced(guidance, states, written, block, kept),
            calls=progress.calls + calls,
        )

    start = _Progress(
        block=jnp.int32(0),
        text=jnp.pad(given, ((0, 0), (0, max_blocks * size))),
        cache=jax.tree.map(jnp.zeros_like, jax.eval_shape(sampler.prefill, rows.context)),
        ended=given_lengths == 0,
        guidance_states=rows.guidance_states,
        calls=jnp.zeros_like(given_lengths),
    )
    end = jax.lax.while_loop(unfinished, write_block, start)
    tokens = spans(end.text, given_lengths, max_blocks * size)
    return Written(tokens, end.calls, end.guidance_states)
