"""The reverse process under the joint projection, in which each position has its own time.

A step predicts the block, draws its tokens each given those before it, and noises them again.
The tokens that it is confident of are *settled*: they go to time 0, and stay. The others go back to
pure noise, since a network that can see its own draw takes it for the truth.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.base import BaseSampler
from ssd_jax.families.simplex import sparse
from ssd_jax.families.simplex.drafter import TOKENS_SEEN, Drafter, Places, tokens_before
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.guidance.projection import Projection, TokenPrediction, forcing
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.few_positions import for_few_positions
from ssd_jax.protocols import NOT_FINITE, Context, Step


class JointState(NamedTuple):
    tokens: Int[Array, "batch block"]  # the last draw
    settled: Bool[Array, "batch block"]


class JointCache(NamedTuple):
    """The pass that encodes a context also takes the next block's first step."""

    context: Cache
    first_step: Float[Array, "batch block width"]  # the hidden states of pure noise


class BlockJoint(NamedTuple):
    """One step's `Joint`, which the drafter computes from the denoiser's hidden states."""

    network: Denoiser
    drafter: Drafter
    places: Places
    recent: Int[Array, "batch seen"]  # the context's last tokens
    separate: Float[Array, "batch block vocab"]  # the denoiser's own logits

    def correction(
        self, position: Int[Array, ""], tokens: Int[Array, "batch block"]
    ) -> Float[Array, "batch vocab"]:
        return self.at(jnp.full(len(tokens), position), tokens)[0] - self.separate[:, position]

    def at(
        self, positions: Int[Array, " batch"], tokens: Int[Array, "batch block"]
    ) -> tuple[Float[Array, "batch vocab"], Float[Array, " batch"]]:
        text = jnp.hstack([self.recent, tokens])
        before = jax.vmap(tokens_before)(text, TOKENS_SEEN + positions[:, None])[:, 0]
        place = jax.tree.map(lambda x: x[jnp.arange(len(tokens)), positions], self.places)
        hidden, log_error = self.drafter(place, self.network.word_table[before])
        return self.network.head.among(hidden, self.network.output_rows), jnp.exp(log_error)

    def errors(self, tokens: Int[Array, "batch block"]) -> Float[Array, "batch block"]:
        places, text = TOKENS_SEEN + jnp.arange(tokens.shape[1]), jnp.hstack([self.recent, tokens])
        before = jax.vmap(tokens_before, (0, None))(text, places)
        return jnp.exp(
            jax.vmap(self.network.drafter)(self.places, self.network.word_table[before])[1]
        )


class JointSampler(BaseSampler):
    network: Denoiser
    drafter: Drafter  # the network's, laid out for one position of each row at a time
    mean_row: Float[Array, " width"]
    projection: Projection
    tolerance: Float[Array, ""]  # of one step
    steps: int = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    caches_context = prefill_predicts = True

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig) -> Self:
        size = settings.block_size or network.diffusion.block_size
        return cls(
            network=network,
            drafter=for_few_positions(network.drafter, 1, within=Drafter),
            mean_row=network.mean_row(),
            projection=Projection.create(settings),
            tolerance=jnp.float32(settings.tolerance / settings.steps**0.5),
            # Each step settles a token or more, and one more step may go to reading a template.
            steps=min(settings.steps, size + 1),
            block_size=size,
        )

    def prefill(self, context: Context, earlier: JointCache | None = None) -> JointCache:
        tokens, cached = context.tokens, jnp.zeros_like(context.lengths)
        if earlier is not None:
            cached = context.lengths - self.block_size
            columns = cached[:, None] + jnp.arange(self.block_size)[None, :]
            tokens = jnp.take_along_axis(tokens, columns, axis=1, mode="clip")
        noise = jnp.tile(self.network.pure_noise(self.mean_row), (1, self.block_size, 1))
        read = jax.vmap(self.network.read_with_blocks, (0, 0, 0, 0, None))
        starts = (context.lengths - cached)[:, None]
        _, blocks, cache = read(earlier and earlier.context, tokens, cached, starts, noise)
        return JointCache(cache, blocks[:, 0])

    def init(self, keys: Key[Array, " batch"]) -> JointState:
        tokens = jnp.zeros((len(keys), self.block_size), jnp.int32)
        return JointState(tokens, tokens > 0)

    def predict(self, cache: JointCache, state: JointState, step: Step) -> TokenPrediction:
        network, (tokens, lengths), time = self.network, step.context, 1.0 - state.settled

        def denoise() -> Float[Array, "batch block width"]:
            # At time 1 the network embeds the mean of the noise, so none has to be drawn.
            x_0 = sparse.clean(state.tokens, network.diffusion.simplex_scale, network.vocab_size)
            embedded = network.embed(x_0, time, self.mean_row)[:, None]
            return jax.vmap(network)(tokens, cache.context, lengths[:, None], embedded)[0][:, 0]

        hidden = jax.lax.cond(step.number == 0, lambda: cache.first_step, denoise)
        places = jax.vmap(network.drafter.places_of_block)(hidden, state.settled)
        recent = jax.vmap(tokens_before)(tokens, lengths[:, None])[:, 0]
        joint = BlockJoint(network, self.drafter, places, recent, network.logits(hidden))
        logits = forcing(joint.separate, state.tokens, state.settled)
        time, keys = 1 - step.number / self.steps, step.split_keys(self.block_size)
        return TokenPrediction(logits, time, self.projection, keys, joint=joint)

    def transition(self, state: JointState, prediction: TokenPrediction, step: Step) -> JointState:
        if not step.is_watched:
            return self._draw_what_settles(state, prediction, step)
        tokens = jnp.where(state.tokens == NOT_FINITE, NOT_FINITE, prediction.choose().tokens)
        given = jnp.zeros_like(state.settled) if prediction.given is None else prediction.given
        is_open = ~state.settled & ~given
        errors = prediction.joint.errors(tokens)  # type: ignore[union-attr]
        so_far = jnp.cumsum(errors * is_open, axis=1), jnp.cumsum(is_open, axis=1)
        settles = self._settles(*so_far, is_open.sum(axis=1, keepdims=True), step)
        # A draw that was made before the network saw a template's words is only a stand-in.
        is_blind = (given & ~state.settled).any(axis=1, keepdims=True)
        is_blind &= step.number < self.steps - 1
        return JointState(tokens, ~is_open | (settles & ~is_blind) | (tokens == NOT_FINITE))

    def _settles(
        self,
        error: Float[Array, "*any"],
        rank: Int[Array, "*any"],
        open_count: Int[Array, "*#any"],
        step: Step,
    ) -> Bool[Array, "*any"]:
        """Whether the open token of that `rank`, from 1, settles at that summed `error`."""
        fewest = -(-open_count // (self.steps - step.number))
        return (error <= self.tolerance) | (rank <= fewest)

    def _draw_what_settles(
        self, state: JointState, prediction: TokenPrediction, step: Step
    ) -> JointState:
        """Settles the same tokens, but stops drawing at a row's first token that stays open.

        With no template, the settled positions are always the block's first ones.
        """
        size, rows = self.block_size, jnp.arange(len(state.tokens))
        first = state.settled.sum(axis=1)

        def next_settles(error: Array, count: Array) -> Bool[Array, " batch"]:
            return self._settles(error, count + 1 - first, size - first, step) & (count < size)

        def add(before: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            tokens, count, total, goes_on = before
            position = jnp.minimum(count, size - 1)
            logits, error = prediction.joint.at(position, tokens)  # type: ignore[union-attr]
            drawn = jax.vmap(self.projection)(logits, prediction.keys[rows, position]).tokens
            drawn = jnp.where(jnp.isfinite(logits.sum(axis=1)), drawn, NOT_FINITE)
            total += error
            goes_on &= next_settles(total, count)
            tokens = tokens.at[rows, jnp.where(goes_on, position, size)].set(drawn, mode="drop")
            count += goes_on
            # Errors only add up, so a row that is past its tolerance needs no look at the next one.
            return tokens, count, total, goes_on & next_settles(total, count)

        start = state.tokens, first, jnp.zeros(len(rows)), (first < size) & step.is_writing
        tokens, count, *_ = jax.lax.while_loop(lambda x: x[3].any(), add, start)
        return JointState(tokens, jnp.arange(size)[None] < count[:, None])

    def tokens(self, state: JointState) -> Int[Array, "batch block"]:
        return state.tokens

    def settled(self, state: JointState) -> Bool[Array, "batch block"]:
        return state.settled
