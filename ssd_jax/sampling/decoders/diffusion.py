"""The decoder that denoises a block at a time, by a scan over the steps of any `Sampler`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from ssd_jax.protocols import NO_TOKEN, Context, ContextCache, EarlyExit, Sampler, Step
from ssd_jax.sampling import watching
from ssd_jax.sampling.decoders.classifier_free import ClassifierFree
from ssd_jax.sampling.loop import Guided, Limits, Rows, fold, only_if
from ssd_jax.utils.rows import rows_at_once, update_rows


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
        caches, block, calls, guided = self._denoise(
            state.caches, block, keys, rows, guided, limits
        )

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
        if rows.capacity >= self.block_size:  # or no block ever fits after a context
            is_needed = is_whole & after.goes_on
            caches = self._on_rows(self._extend, after.context, caches, is_needed, in_place=True)
        state = State(caches, block if self.pauses_in_blocks else None)
        return state, after, guided.advance(rows, block.tokens, after)

    def _noise(self, keys: Array, is_due: Bool[Array, " batch"]) -> Block:
        state = self.sampler.init(fold(keys, 0))
        return Block(state, self.sampler.tokens(state), jnp.zeros(len(keys), jnp.int32), ~is_due)

    def _extend(self, context: Context, caches: tuple[ContextCache, ...]) -> tuple:
        return tuple(map(self.sampler.prefill, self.classifier_free.contexts(context), caches))

    def _on_rows(
        self, update: Callable, inputs: Any, state: Any, is_due: Array, in_place: bool = False
    ) -> Any:
        """Applies `update` to the due rows, and perhaps to others, whose results are unused."""
        count = rows_at_once(len(is_due), self.block_size)
        if count < len(is_due):
            return update_rows(update, inputs, state, is_due, count)
        if in_place:
            return only_if(is_due.any(), lambda x: update(inputs, x), state)
        # From that loop, XLA would hoist whatever needs only the inputs, and always run it.
        return jax.lax.cond(is_due.any(), update, lambda _, x: x, inputs, state)

    def _denoise(
        self, caches: tuple, block: Block, keys: Array, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[tuple, Block, Int[Array, " batch"], Guided]:
        """Each row exits early by itself, and the steps that no row needs are skipped."""
        every, (start, stop) = self.sampler.refresh_every, jnp.asarray(limits.steps)
        is_watched = bool(guided.guidance) or limits.watcher is not None

        def take_step(before: tuple, number: Int[Array, ""]) -> tuple:
            refreshed, block, calls, states = before
            is_due = (start <= number) & (number < stop) & ~block.done

            def step_of(keys: Array, rows: Rows, block: Block) -> Step:
                own = fold(keys, number + 1), rows.context, rows.written, ~block.done
                return Step(number, *own, is_watched)

            def refresh(inputs: tuple[Array, Rows, Block], caches: tuple) -> tuple:
                steps = self._each_step(step_of(*inputs))
                return tuple(
                    self.sampler.refresh(x, inputs[2].state, y)
                    for x, y in zip(caches, steps, strict=True)
                )

            def denoise(inputs: tuple[tuple, Array, Rows], state: tuple[Block, tuple]) -> tuple:
                (caches, keys, rows), (block, states) = inputs, state
                own = step_of(keys, rows, block), guided._replace(states=states)
                return self._step(caches, block, *own, rows, limits)

            if every is not None:
                is_stale = is_due & (number % every == 0)
                refreshed = self._on_rows(refresh, (keys, rows, block), refreshed, is_stale)
                calls += is_stale
            inputs = refreshed or caches, keys, rows
            block, states = self._on_rows(denoise, inputs, (block, states), is_due)
            if limits.watcher is not None:
                frames = limits, rows, number, block.tokens[:, None], is_due
                jax.lax.cond(is_due.any(), lambda: watching.show(*frames), lambda: None)
            return (refreshed, block, calls + is_due, states), None

        # Only caches that change are carried, so that XLA has no reason to copy the others.
        first = None if every is None else caches, block, jnp.zeros_like(rows.calls), guided.states
        (refreshed, block, calls, states), _ = jax.lax.scan(
            take_step, first, jnp.arange(self.steps)
        )
        return refreshed or caches, block, calls, guided._replace(states=states)

    def _each_step(self, step: Step) -> list[Step]:
        return [step._replace(context=x) for x in self.classifier_free.contexts(step.context)]

    def _step(
        self, caches: tuple, block: Block, step: Step, guided: Guided, rows: Rows, limits: Limits
    ) -> tuple[Block, tuple]:
        sampler, pairs = self.sampler, zip(caches, self._each_step(step), strict=True)
        prediction = self.classifier_free.mix(
            [sampler.predict(x, block.state, y) for x, y in pairs]
        )
        prediction, guided = guided.apply(prediction, step)
        state = sampler.transition(block.state, prediction, step)

        patience, first_counted = sampler.early_exit or EarlyExit(*jnp.array([1, self.steps]))
        for each in guided.guidance:
            first_counted = jnp.maximum(first_counted, each.last_step + 1)
        tokens = jnp.where(block.done[:, None], block.tokens, sampler.tokens(state))
        is_same = (tokens == block.tokens).all(axis=1) & (step.number >= first_counted)
        unchanged = jnp.where(is_same, block.unchanged + 1, 0)
        done = block.done | (unchanged >= patience)
        if (settled := sampler.settled(state)) is not None:
            is_kept = jnp.arange(self.block_size)[None] < rows.kept_of(tokens, limits)[0][:, None]
            done |= (settled | ~is_kept).all(axis=1)
        return Block(state, tokens, unchanged, done), guided.states
