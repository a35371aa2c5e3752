"""The reverse process of masked diffusion, which reveals some of a block's masks at each step.

A context that ends inside a block of the grid gives that block's first tokens, so fewer are left
to write. Which masks to reveal is decided apart from their tokens: one draw over both would act as
a lower temperature (Zheng et al., arXiv 2409.02908).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.base import BaseSampler
from ssd_jax.families.masked.network import Denoiser
from ssd_jax.guidance.projection import Projection, TokenPrediction, forcing
from ssd_jax.nn.attention import Cache, write_cache
from ssd_jax.nn.windows import context_start
from ssd_jax.protocols import NO_TOKEN, NOT_FINITE, Context, Step


class MaskedState(NamedTuple):
    tokens: Int[Array, "batch block"]  # the last draw, with NO_TOKEN past the block's end
    revealed: Bool[Array, "batch block"]
    turns: Int[Array, "batch block"]  # the step at which ancestral sampling reveals each


class MaskedSampler(BaseSampler):
    network: Denoiser
    projection: Projection
    levels: Int[Array, ""]  # ancestral sampling's steps, of which only some reveal anything
    tolerance: Float[Array, ""] | None  # of one step; None in ancestral sampling
    steps: int = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig) -> Self:
        size = network.block_size
        if network.has_one_block:  # the rest of the row stays masked, and needs no logits
            size = min(size - 1, settings.max_new_tokens)
        bound = jnp.float32(settings.tolerance / settings.steps**0.5)
        tolerance = bound if settings.unmasking == "confidence" else None
        projection, levels = Projection.create(settings), jnp.int32(settings.steps)
        return cls(network, projection, levels, tolerance, min(settings.steps, size), size)

    @property
    def caches_context(self) -> bool:
        return not self.network.has_one_block

    def window_start(self, length: int, longest: int) -> int:
        """The window moves as it does in scoring."""
        return context_start(length, longest + 1)

    def prefill(self, context: Context, earlier: Cache | None = None) -> Cache | None:
        network, size = self.network, self.network.block_size
        if not self.caches_context:
            return None
        if earlier is None:
            return jax.vmap(network.encode)(context.tokens)

        def add_last_block(cache: Cache, tokens: Array, length: Array) -> Cache:
            start = jnp.maximum(length // size - 1, 0) * size
            block = jax.lax.dynamic_slice_in_dim(tokens, start, size)
            hidden, new = network.read_block(cache, block, start)
            return write_cache(cache, new, start, hidden)

        return jax.vmap(add_last_block)(earlier, *context)

    def init(self, keys: Key[Array, " batch"]) -> MaskedState:
        # To reveal each mask with probability (t - s)/t is to give it a uniform turn at the start.
        shape = (self.block_size,)
        turns = jax.vmap(lambda key: jax.random.randint(key, shape, 0, self.levels))(keys)
        return MaskedState(jnp.zeros_like(turns), turns < 0, turns)

    def predict(self, cache: Cache | None, state: MaskedState, step: Step) -> TokenPrediction:
        network, size = self.network, self.network.block_size

        def of_row(cache: Cache | None, context: Context, written: Array) -> Array:
            start, given = context.lengths // size * size, context.lengths % size
            places, wanted = jnp.arange(size), given + jnp.arange(self.block_size)
            known = jnp.take(context.tokens, start + places, mode="clip")
            block = jnp.where(places < given, known, network.mask_id)
            block = block.at[wanted].set(written, mode="drop")
            hidden, _ = network.read_block(cache, block, start, jnp.minimum(wanted, size - 1))
            return network.logits(hidden)

        written = jnp.where(state.revealed, state.tokens, network.mask_id)
        logits = jax.vmap(of_row)(cache, step.context, written)
        logits = forcing(logits, state.tokens, state.revealed)
        logits = jnp.where(self._is_inside(step)[..., None], logits, 0)
        time, keys = 1 - step.number / self.steps, step.split_keys(self.block_size)
        return TokenPrediction(logits, time, self.projection, keys)

    def transition(
        self, state: MaskedState, prediction: TokenPrediction, step: Step
    ) -> MaskedState:
        is_inside = self._is_inside(step)
        is_open = is_inside & ~state.revealed
        tokens = jnp.where(is_open, prediction.choose().tokens, state.tokens)
        if self.tolerance is None:
            # A step that would reveal nothing leaves the logits as they are, so it is skipped.
            turn = state.turns.min(axis=1, keepdims=True, where=is_open, initial=self.levels)
            reveals = state.turns == turn
        else:
            reveals = self._most_certain(prediction.logits, is_open, self.steps - step.number)
        revealed = ~is_open | reveals | (tokens == NOT_FINITE)
        return MaskedState(jnp.where(is_inside, tokens, NO_TOKEN), revealed, state.turns)

    def _most_certain(
        self,
        logits: Float[Array, "batch block vocab"],
        is_open: Bool[Array, "batch block"],
        steps_left: Int[Array, ""],
    ) -> Bool[Array, "batch block"]:
        """The entropy bound of Ben-Hamu et al., arXiv 2505.24857, and enough to end in time."""
        entropies = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(axis=2)
        order = jnp.where(is_open, entropies, jnp.inf).argsort(axis=1)
        rising = jnp.take_along_axis(entropies, order, axis=1)
        count = (jnp.cumsum(rising, axis=1) - rising <= jnp.asarray(self.tolerance)).sum(axis=1)
        fewest = -(-is_open.sum(axis=1) // steps_left)
        return order.argsort(axis=1) < jnp.maximum(count, fewest)[:, None]

    def _is_inside(self, step: Step) -> Bool[Array, "batch block"]:
        size = self.network.block_size
        return step.context.lengths[:, None] % size + jnp.arange(self.block_size)[None] < size

    def tokens(self, state: MaskedState) -> Int[Array, "batch block"]:
        return state.tokens

    def settled(self, state: MaskedState) -> Bool[Array, "batch block"]:
        return state.revealed
