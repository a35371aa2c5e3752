"""The paper's reverse process: predict the logits, project them, and noise them again."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.base import BaseSampler
from ssd_jax.families.simplex import schedule, sparse
from ssd_jax.families.simplex.network import Denoiser, Feedback, Noisy
from ssd_jax.families.simplex.noise import add_noise, to_simplex, unit_noise
from ssd_jax.families.transitions import Transition, apply_transition, custom_transition
from ssd_jax.guidance.projection import Choice, Projection, TokenPrediction
from ssd_jax.nn.attention import Cache
from ssd_jax.protocols import NOT_FINITE, Context, EarlyExit, Step

# Under more noise than this the network can't see its last answer, so repeating it proves nothing.
_MOST_CORRUPTION_TO_EXIT = 0.5


class BlockState(NamedTuple):
    noisy: Noisy  # x_t
    feedback: Feedback | None  # the last guided prediction, for self-conditioning
    tokens: Int[Array, "batch block"]  # what that was projected to


def read_block(
    network: Denoiser,
    context: Context,
    cache: Cache | None,
    noisy: Noisy,
    time: Float[Array, " batch #block"],
    feedback: Feedback | None,
    mean_row: Float[Array, " width"] | None,
) -> tuple[Float[Array, "batch block width"], Cache]:
    """The hidden states of the block that follows each row's context, and that context's cache."""
    embedded = network.embed(noisy, time, mean_row)
    if feedback is not None:
        embedded += network.embed_feedback(feedback)
    tokens, lengths = context
    hidden, cache = jax.vmap(network)(tokens, cache, lengths[:, None], embedded[:, None])
    return hidden[:, 0], cache


@jax.jit
def denoise(
    network: Denoiser,
    context: Context,
    cache: Cache | None,
    noisy: Noisy,
    time: Float[Array, " batch #block"],
    feedback: Feedback | None = None,
    mean_row: Float[Array, " width"] | None = None,
) -> Float[Array, "batch block vocab"]:
    """The network's logits for the block that follows each row's context."""
    return network.logits(read_block(network, context, cache, noisy, time, feedback, mean_row)[0])


def _early_exit(settings: SampleConfig, levels: schedule.Levels) -> EarlyExit:
    patience = max(math.ceil(settings.early_exit * settings.steps), 2)
    too_noisy = np.sum(levels.corruption[1:] > _MOST_CORRUPTION_TO_EXIT)
    first_step = max(too_noisy, 1) if settings.early_exit else settings.steps
    return EarlyExit(jnp.int32(patience), jnp.int32(first_step))


class SimplexSampler(BaseSampler):
    network: Denoiser
    mean_row: Float[Array, " width"] | None  # None when the noise is dense
    levels: schedule.Levels
    projection: Projection
    exit_rule: EarlyExit
    block_size: int = struct.field(pytree_node=False)
    custom_transition: Transition | None = struct.field(pytree_node=False)

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig, **more: Any) -> Self:
        own_schedule, size = schedule.schedule_of(network.diffusion), network.vocab_size
        levels = schedule.levels(settings.steps, settings.placement, size, own_schedule)
        custom = custom_transition(settings.transition)
        if settings.noise == "auto":
            is_sparse = network.is_sparse
            is_sparse &= settings.projection != "multi_hot" and not custom
        else:
            is_sparse = sparse.is_sparse(settings.noise, size)
        return cls(
            network=network,
            mean_row=network.mean_row() if is_sparse else None,
            levels=levels,
            projection=Projection.create(settings),
            exit_rule=_early_exit(settings, levels),
            block_size=settings.block_size or network.diffusion.block_size,
            custom_transition=custom,
            **more,
        )

    @property
    def early_exit(self) -> EarlyExit:
        return self.exit_rule

    @property
    def steps(self) -> int:
        return len(self.levels.time) - 1

    @property
    def caches_context(self) -> bool:
        return self.network.diffusion.context == "causal"

    def prefill(self, context: Context, earlier: Any = None) -> Any:
        if earlier is None:
            return jax.vmap(self.network.prefill)(context.tokens)
        starts = context.lengths - self.block_size
        columns = starts[:, None] + jnp.arange(self.block_size)[None, :]
        block = jnp.take_along_axis(context.tokens, columns, axis=1, mode="clip")
        return jax.vmap(self.network.extend)(earlier, block, starts)[1]

    def init(self, keys: Key[Array, " batch"]) -> BlockState:
        network, tokens = self.network, jnp.zeros((len(keys), self.block_size), jnp.int32)
        feedback = None
        if network.diffusion.self_conditioning:
            logits = jax.ShapeDtypeStruct((*tokens.shape, network.vocab_size), jnp.float32)
            feedback = jax.tree.map(jnp.zeros_like, jax.eval_shape(network.feedback, logits))
        if self.mean_row is None:
            noisy: Noisy = network.diffusion.simplex_scale * self._unit_noise(keys)
        else:  # at the last level no signal is left, so the tokens don't matter
            noisy = self._sparse_noise(tokens, jnp.int32(self.steps), keys)
        return BlockState(noisy, feedback, tokens)

    def predict(self, cache: Any, state: BlockState, step: Step) -> TokenPrediction:
        position_keys = step.split_keys(1 + self.block_size)[:, 1:]  # the first is for the noise
        logits = self.logits(cache, state, step)
        return TokenPrediction(logits, self.time(step), self.projection, position_keys)

    def logits(
        self, cache: Any, state: BlockState, step: Step
    ) -> Float[Array, "batch block vocab"]:
        return self.network.logits(self.read(cache, state, step)[0])

    def read(
        self, cache: Cache | None, state: BlockState, step: Step
    ) -> tuple[Float[Array, "batch block width"], Cache]:
        time = jnp.full((len(state.tokens), 1), self.time(step))
        inputs = state.noisy, time, state.feedback, self.mean_row
        return read_block(self.network, step.context, cache, *inputs)

    def time(self, step: Step) -> Float[Array, ""]:
        return jnp.asarray(self.levels.time)[self.steps - step.number]

    def transition(self, state: BlockState, prediction: TokenPrediction, step: Step) -> BlockState:
        choice, noise_keys = prediction.choose(), step.split_keys(1 + self.block_size)[:, 0]
        next_level = self.steps - step.number - 1
        return BlockState(
            noisy=self._noised(choice, state.noisy, next_level, noise_keys),
            feedback=None if state.feedback is None else self.network.feedback(prediction.logits),
            tokens=jnp.where(state.tokens == NOT_FINITE, NOT_FINITE, choice.tokens),
        )

    def tokens(self, state: BlockState) -> Int[Array, "batch block"]:
        return state.tokens

    def _noised(
        self, choice: Choice, x_t: Noisy, s: Int[Array, ""], keys: Key[Array, " batch"]
    ) -> Noisy:
        """x_s, given the projected prediction."""
        if self.mean_row is not None:
            return self._sparse_noise(choice.tokens, s, keys)
        scale = self.network.diffusion.simplex_scale
        x_0, noise = to_simplex(choice.chosen, scale), self._unit_noise(keys)
        if self.custom_transition is None:
            return add_noise(x_0, noise, s, self.levels, scale)
        alpha_bars = jnp.asarray(self.levels.signal)[jnp.array([s + 1, s])] ** 2
        mean, deviation = apply_transition(self.custom_transition, x_0, x_t, *alpha_bars)
        return mean + deviation * scale * noise

    def _sparse_noise(
        self, tokens: Int[Array, "batch block"], t: Int[Array, ""], keys: Key[Array, " batch"]
    ) -> sparse.SparseProbs:
        scale, vocab_size = self.network.diffusion.simplex_scale, self.network.vocab_size
        return sparse.noised(
            tokens, jnp.full((len(keys), 1), t), self.levels, scale, vocab_size, keys
        )

    def _unit_noise(self, keys: Key[Array, " batch"]) -> Float[Array, "batch block vocab"]:
        shape = (self.block_size, self.network.vocab_size)
        return jax.vmap(lambda key: unit_noise(key, shape))(keys)
