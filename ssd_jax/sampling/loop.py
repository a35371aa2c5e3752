"""The one compiled loop. It advances a `Decoder` until no row has tokens due."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from ssd_jax.protocols import NO_TOKEN, NOT_FINITE, Blocks, Context, Guidance, Step


class Limits(NamedTuple):
    """The numbers that all rows share. They are traced, so changing one compiles nothing."""

    seed: UInt32[ArrayLike, ""]
    max_new_tokens: Int[ArrayLike, ""]
    stop_tokens: Int[ArrayLike, " stops"]
    steps: Int[ArrayLike, "2"]  # the range of a block's steps to take; less than all is a pause
    watcher: Int[ArrayLike, ""] | None = None  # with None, the program never calls the host
    least_busy: Float[ArrayLike, ""] = 0.0  # it returns once no more than this share of rows is due


class Rows(struct.PyTreeNode):
    """A batch of texts that are being written."""

    tokens: Int[Array, "batch room"]  # each text's window, then room for one more advance
    lengths: Int[Array, " batch"]
    prompt: Int[Array, " batch"]  # these two indices decide a row's random keys
    sample: Int[Array, " batch"]
    written: Int[Array, " batch"]  # tokens, since the prompt
    blocks: Int[Array, " batch"]  # advances, since the prompt
    calls: Int[Array, " batch"]  # of the network, that the row needed
    pause_at: Int[Array, " batch"]  # a row waits once it has written so many tokens
    stopped: Bool[Array, " batch"]
    capacity: int = struct.field(pytree_node=False)  # the longest context that the cache holds

    @classmethod
    def after(cls, context: Context, room: int) -> Self:
        """The first sample of each context, with room for so many tokens and no pause before."""
        zeros = jnp.zeros_like(context.lengths)
        tokens, prompts = jnp.pad(context.tokens, ((0, 0), (0, room))), jnp.arange(len(zeros))
        others: Any = prompts, zeros, zeros, zeros, zeros, zeros + room, zeros > 0
        return cls(tokens, context.lengths, *others, context.tokens.shape[1])  # type: ignore[call-arg]

    @property
    def context(self) -> Context:
        return Context(self.tokens[:, : self.capacity], jnp.minimum(self.lengths, self.capacity))

    @property
    def goes_on(self) -> Bool[Array, " batch"]:
        """Whether a row will write again with the same cache, now or after a pause."""
        return ~self.stopped & (self.lengths <= self.capacity)

    @property
    def is_due(self) -> Bool[Array, " batch"]:
        return self.goes_on & (self.written < self.pause_at)

    def keys(self, limits: Limits) -> Key[Array, " batch"]:
        """A key for each sample, which doesn't depend on the batch that the sample is in."""
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(limits.seed), self.prompt)
        return fold(keys, self.sample)

    def kept_of(
        self, block: Int[Array, "batch block"], limits: Limits
    ) -> tuple[Int[Array, " batch"], Bool[Array, " batch"]]:
        """The tokens of `block` as far as the first stop token or the limit, and if it has one."""
        is_last = jnp.isin(block, limits.stop_tokens) | (block == NOT_FINITE)
        is_last |= (
            self.written[:, None] + jnp.arange(block.shape[1])[None] + 1 >= limits.max_new_tokens
        )
        is_last &= (is_token := block != NO_TOKEN)
        stops = is_last.any(axis=1)
        return jnp.where(stops, is_last.argmax(axis=1) + 1, is_token.sum(axis=1)), stops

    def append(
        self, block: Int[Array, "batch block"], is_kept: Bool[Array, " batch"], limits: Limits
    ) -> Self:
        """Adds `block` to the rows that keep it."""
        counts, stops = self.kept_of(block, limits)
        counts *= is_kept
        places = self.lengths[:, None] + jnp.arange(block.shape[1])[None]
        return self.replace(
            tokens=self.tokens.at[jnp.arange(len(block))[:, None], places].set(block, mode="drop"),
            lengths=self.lengths + counts,
            written=self.written + counts,
            stopped=self.stopped | (stops & is_kept),
        )


class Guided(NamedTuple):
    """A request's guidance, with its state for each row."""

    guidance: Sequence[Guidance]
    states: tuple[Any, ...]

    def apply(self, prediction: Any, step: Step) -> tuple[Any, Self]:
        after = []
        for each, state in zip(*self, strict=True):
            prediction, state = each(prediction, step, state)
            after.append(state)
        return prediction, self._replace(states=tuple(after))

    def advance(self, before: Rows, block: Int[Array, "batch block"], after: Rows) -> Self:
        """Tells each guidance which tokens of `block` the rows kept."""
        kept = before.written, block, after.written - before.written
        return self._replace(states=tuple(x.advance(y, *kept) for x, y in zip(*self, strict=True)))


class Decoder(Blocks, Protocol):
    """A pytree that writes tokens. Its state holds the cache, with an entry for each row."""

    @property
    def name(self) -> str: ...

    def begin(self, context: Context) -> Any:
        """Encodes the context, and returns the first state."""

    def advance(
        self, state: Any, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[Any, Rows, Guided]:
        """Appends tokens to the rows that are due, and brings the state up to date with them."""


def fold(keys: Key[Array, " batch"], numbers: Int[ArrayLike, "*batch"]) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, (0, 0 if jnp.ndim(numbers) else None))(keys, numbers)


def only_if(is_needed: Bool[Array, ""], update: Callable[[Any], Any], state: Any) -> Any:
    """As `lax.cond`, with which XLA would copy the cache. A loop updates it in place."""
    return jax.lax.fori_loop(0, is_needed.astype(jnp.int32), lambda _, x: update(x), state)


def decode(
    decoder: Decoder,
    guidance: Sequence[Guidance],
    limits: Limits,
    start: tuple[Rows, Any, tuple[Any, ...]],
) -> tuple[Rows, Any, tuple[Any, ...]]:
    """Takes and returns the rows, the decoder's state, and the states of the guidance."""

    def advance(before: tuple[Rows, Any, tuple[Any, ...]]) -> tuple[Rows, Any, tuple[Any, ...]]:
        rows, state, states = before
        state, rows, guided = decoder.advance(state, rows, Guided(guidance, states), limits)
        return rows, state, guided.states

    is_due = start[0].is_due
    fewest = jnp.minimum(limits.least_busy * len(is_due), jnp.maximum(is_due.sum() - 1, 0))
    return jax.lax.while_loop(lambda x: x[0].is_due.sum() > fewest, advance, start)
