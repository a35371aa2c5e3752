"""The decoder that denoises a block at a time, by a scan over the steps of any `Sampler`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from ssd_jax.protocols import NO_TOKEN, Context, ContextCache, EarlyExit, Sampler, Step
from ssd_jax.sampling import watching
from ssd_jax.sampling.decoders.classifier_free import ClassifierFree
from ssd_jax.sampling.loop import Guided, Limits, Rows, fold, only_if


class Block(NamedTuple):
    """A block that is being denoised. A row's tokens stay as they are once it is `done`."""

    state: Any  # the sampler's
    tokens: Int[Array, "batch block"]
    unchanged: Int[Array, " batch"]  # steps since a token last changed
    done: Bool[Array, " batch"]


class State(NamedTuple):
    caches: tuple[ContextCache, ...]  # one for each of classifier-free guidance's contexts
    block: Block | None  # kept only if a call may pause inside it


class Diffusion(struct.PyTreeNode):
    sampler: Sampler
    classifier_free: ClassifierFree = ClassifierFree()
    pauses_in_blocks: bool = struct.field(pytree_node=False, default=False)

    name = "diffusion"
    block_size = property(lambda self: self.sampler.block_size)
    steps = property(lambda self: self.sampler.steps)
    caches_context = property(lambda self: self.sampler.caches_context)

    def window_start(self, length: int, longest: int) -> int:
        return self.sampler.window_start(length, longest)

    def begin(self, context: Context) -> State:
        caches = tuple(map(self.sampler.prefill, self.classifier_free.contexts(context)))
        if not self.pauses_in_blocks:
            return State(caches, None)
        keys = jax.random.split(jax.random.key(0), len(context.lengths))
        return State(caches, jax.tree.map(jnp.zeros_like, self._noise(keys, context.lengths > 0)))

    def advance(
        self, state: State, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[State, Rows, Guided]:
        keys, is_due = fold(rows.keys(limits), rows.blocks), rows.is_due
        start, stop = jnp.asarray(limits.steps)
        block = self._noise(keys, is_due)
        if state.block is not None:
            block = jax.lax.cond(start == 0, lambda: block, lambda: state.block)
        block, calls, guided = self._denoise(state.caches, block, keys, rows, guided, limits)

        is_whole = stop == self.steps
        if self.caches_context and not self.sampler.prefill_predicts:
            calls += is_due & (start == 0)  # the pass that encoded this block's context
        tokens, settled = block.tokens, self.sampler.settled(block.state)
        if settled is not None:  # a search that reads a paused block gets only what will last
            tokens = jnp.where(settled | is_whole, tokens, NO_TOKEN)
        after = rows.append(tokens, is_due & is_whole, limits).replace(
            blocks=rows.blocks + (is_due & is_whole),
            calls=rows.calls + calls,
            pause_at=rows.pause_at * is_whole,
        )
        caches = state.caches
        if rows.capacity >= self.block_size:  # or no block ever fits after a context
            is_needed = is_whole & after.goes_on.any()
            caches = only_if(is_needed, lambda x: self._extend(x, after.context), caches)
        state = State(caches, block if self.pauses_in_blocks else None)
        return state, after, guided.advance(rows, block.tokens, after)

    def _noise(self, keys: Array, is_due: Bool[Array, " batch"]) -> Block:
        state = self.sampler.init(fold(keys, 0))
        return Block(state, self.sampler.tokens(state), jnp.zeros(len(keys), jnp.int32), ~is_due)

    def _extend(self, caches: tuple[ContextCache, ...], context: Context) -> tuple:
        return tuple(map(self.sampler.prefill, self.classifier_free.contexts(context), caches))

    def _denoise(
        self, caches: tuple, block: Block, keys: Array, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[Block, Int[Array, " batch"], Guided]:
        """Each row exits early by itself, and the steps that no row needs are skipped."""
        sampler, contexts = self.sampler, self.classifier_free.contexts(rows.context)
        patience, first_counted = sampler.early_exit or EarlyExit(*jnp.array([1, self.steps]))
        for each in guided.guidance:
            first_counted = jnp.maximum(first_counted, each.last_step + 1)

        def take_step(before: tuple[Block, Array, tuple], number: Int[Array, ""]) -> tuple:
            block, calls, states = before
            step = Step(number, fold(keys, number + 1), rows.context, rows.written, ~block.done)
            prediction = self.classifier_free.mix(
                [
                    sampler.predict(cache, block.state, step._replace(context=context))
                    for cache, context in zip(caches, contexts, strict=True)
                ]
            )
            prediction, after = guided._replace(states=states).apply(prediction, step)
            state = sampler.transition(block.state, prediction, step)

            tokens = jnp.where(block.done[:, None], block.tokens, sampler.tokens(state))
            watching.show(limits, rows, number, tokens[:, None], ~block.done)
            is_same = (tokens == block.tokens).all(axis=1) & (number >= first_counted)
            unchanged = jnp.where(is_same, block.unchanged + 1, 0)
            done = block.done | (unchanged >= patience)
            if (settled := sampler.settled(state)) is not None:
                is_kept = (
                    jnp.arange(self.block_size)[None] < rows.kept_of(tokens, limits)[0][:, None]
                )
                done |= (settled | ~is_kept).all(axis=1)
            return Block(state, tokens, unchanged, done), calls + ~block.done, after.states

        def step_if_needed(before: tuple[Block, Array, tuple], number: Int[Array, ""]) -> tuple:
            start, stop = jnp.asarray(limits.steps)
            is_needed = (start <= number) & (number < stop) & ~before[0].done.all()
            return jax.lax.cond(is_needed, take_step, lambda x, _: x, before, number), None

        first = block, jnp.zeros_like(rows.calls), guided.states
        (block, calls, states), _ = jax.lax.scan(step_if_needed, first, jnp.arange(self.steps))
        return block, calls, guided._replace(states=states)
