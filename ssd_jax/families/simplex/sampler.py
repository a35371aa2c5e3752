"""SSD-LM's reverse process: predict the logits, project them, and noise them again."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from ssd_jax._config import SampleConfig
from ssd_jax._errors import InputError
from ssd_jax.families.base import NOT_FINITE, Context, Patience
from ssd_jax.families.projections import Projection
from ssd_jax.families.simplex import schedule, sparse
from ssd_jax.families.simplex.network import Denoiser, Feedback, Noisy
from ssd_jax.families.simplex.process import add_noise, to_simplex, unit_noise
from ssd_jax.guidance.steering import UNSTEERED, Brief
from ssd_jax.nn.attention import Cache

# Under more noise than this the network can't see its last answer, so repeating it proves nothing.
_MOST_CORRUPTION_TO_SETTLE = 0.5


class Memory(NamedTuple):
    context: Context
    cache: Cache | None  # with a leading batch axis


class BlockState(NamedTuple):
    noisy: Noisy
    feedback: Feedback | None  # of the last prediction, once steered
    tokens: Int[Array, "batch block"]  # what it was projected to


@jax.jit
def denoise(
    network: Denoiser,
    memory: Memory,
    noisy: Noisy,
    time: Float[Array, " batch"],
    feedback: Feedback | None = None,
    mean_row: Float[Array, " width"] | None = None,
) -> Float[Array, "batch block vocab"]:
    """The network's logits for the block that follows each row's context."""
    embedded = network.embed(noisy, time, mean_row)
    if feedback is not None:
        embedded += network.embed_feedback(feedback)
    tokens, lengths = memory.context
    hidden = jax.vmap(network)(tokens, memory.cache, lengths[:, None], embedded[:, None])
    return network.logits(hidden[:, 0])


def _draws_sparse_noise(network: Denoiser, settings: SampleConfig) -> bool:
    is_multi_hot = settings.projection == "multi_hot"
    if settings.noise == "auto":
        return network.is_sparse and not is_multi_hot
    if is_multi_hot and settings.noise == "sparse":
        raise InputError("multi_hot needs dense noise. Set noise to auto or dense.")
    return sparse.is_sparse(settings.noise, network.vocab_size)


def _patience(settings: SampleConfig, levels: schedule.Levels) -> Patience:
    steps = max(math.ceil(settings.early_exit * settings.steps), 2)
    too_noisy = np.sum(levels.corruption[1:] > _MOST_CORRUPTION_TO_SETTLE)
    first = max(too_noisy, 1) if settings.early_exit else settings.steps
    return Patience(jnp.int32(steps), jnp.int32(first))


class SimplexSampler(struct.PyTreeNode):
    network: Denoiser
    mean_row: Float[Array, " width"] | None  # None when the noise is dense
    levels: schedule.Levels
    project: Projection
    patience: Patience
    block_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig) -> Self:
        levels = schedule.levels(settings.steps, settings.placement, network.vocab_size)
        return cls(
            network=network,
            mean_row=network.mean_row() if _draws_sparse_noise(network, settings) else None,
            levels=levels,
            project=Projection.create(settings),
            patience=_patience(settings, levels),
            block_size=settings.block_size or network.diffusion.block_size,
        )

    @property
    def steps(self) -> int:
        return len(self.levels.time) - 1

    @property
    def caches_context(self) -> bool:
        return self.network.diffusion.context == "causal"

    def read(self, context: Context, earlier: Memory | None = None) -> Memory:
        if earlier is None or earlier.cache is None:
            return Memory(context, jax.vmap(self.network.prefill)(context.tokens))
        starts = earlier.context.lengths
        columns = starts[:, None] + jnp.arange(self.block_size)[None, :]
        block = jnp.take_along_axis(context.tokens, columns, axis=1, mode="clip")
        return Memory(context, jax.vmap(self.network.extend)(earlier.cache, block, starts))

    def start(self, keys: Key[Array, " batch"]) -> BlockState:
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

    def predict(
        self, memory: Memory, state: BlockState, index: Int[Array, ""], brief: Brief = UNSTEERED
    ) -> Float[Array, "batch block vocab"]:
        """The guided logits of step `index`."""
        time = jnp.asarray(self.levels.time)[self.steps - index]
        times = jnp.full(len(state.tokens), time)
        logits = denoise(self.network, memory, state.noisy, times, state.feedback, self.mean_row)
        return brief.guide(logits, memory.context, time, index)

    def step(
        self,
        memory: Memory,
        state: BlockState,
        index: Int[Array, ""],
        keys: Key[Array, " batch"],
        brief: Brief = UNSTEERED,
    ) -> BlockState:
        keys = jax.vmap(lambda key: jax.random.split(key, 1 + self.block_size))(keys)
        noise_keys, position_keys = keys[:, 0], keys[:, 1:]
        logits = self.predict(memory, state, index, brief)
        is_sound = jnp.isfinite(logits.sum(axis=-1)) & (state.tokens != NOT_FINITE)
        logits, chosen, tokens = brief.project(self.project, logits, position_keys)
        return BlockState(
            noisy=self._noised(chosen, tokens, self.steps - index - 1, noise_keys),
            feedback=None if state.feedback is None else self.network.feedback(logits),
            tokens=jnp.where(is_sound, tokens, NOT_FINITE),
        )

    def finish(self, state: BlockState) -> Int[Array, "batch block"]:
        return state.tokens

    def _noised(
        self,
        chosen: Bool[Array, "batch block vocab"],
        tokens: Int[Array, "batch block"],
        t: Int[Array, ""],
        keys: Key[Array, " batch"],
    ) -> Noisy:
        if self.mean_row is not None:
            return self._sparse_noise(tokens, t, keys)
        scale = self.network.diffusion.simplex_scale
        return add_noise(to_simplex(chosen, scale), self._unit_noise(keys), t, self.levels, scale)

    def _sparse_noise(
        self, tokens: Int[Array, "batch block"], t: Int[Array, ""], keys: Key[Array, " batch"]
    ) -> sparse.Blend:
        scale, vocab_size = self.network.diffusion.simplex_scale, self.network.vocab_size
        return sparse.noised(tokens, jnp.full(len(keys), t), self.levels, scale, vocab_size, keys)

    def _unit_noise(self, keys: Key[Array, " batch"]) -> Float[Array, "batch block vocab"]:
        shape = (self.block_size, self.network.vocab_size)
        return jax.vmap(lambda key: unit_noise(key, shape))(keys)
