"""SSD-LM's reverse process: predict the logits, project them, and noise them again."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax._config import SampleConfig
from ssd_jax.families.base import NOT_FINITE, Context
from ssd_jax.families.projections import Projection
from ssd_jax.families.simplex import schedule
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.families.simplex.process import add_noise, to_simplex
from ssd_jax.guidance.steering import UNSTEERED, Brief
from ssd_jax.nn.attention import Cache


class Memory(NamedTuple):
    context: Context
    cache: Cache | None  # with a leading batch axis


class BlockState(NamedTuple):
    noisy: Float[Array, "batch block vocab"]  # x_t
    logits: Float[Array, "batch block vocab"]  # the last prediction, once steered
    tokens: Int[Array, "batch block"]  # what it was projected to


@jax.jit
def denoise(
    network: Denoiser,
    memory: Memory,
    noisy: Float[Array, "batch block vocab"],
    time: Float[Array, " batch"],
    feedback: Float[Array, "batch block vocab"] | None = None,
) -> Float[Array, "batch block vocab"]:
    """The network's logits for the block that follows each row's context."""
    one_block = jax.tree.map(lambda x: x[:, None], (memory.context.lengths, noisy, time, feedback))
    return jax.vmap(network)(memory.context.tokens, memory.cache, *one_block)[:, 0]


class SimplexSampler(struct.PyTreeNode):
    network: Denoiser
    levels: schedule.Levels
    project: Projection
    block_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig) -> Self:
        return cls(
            network=network,
            levels=schedule.levels(settings.steps, settings.placement, network.vocab_size),
            project=Projection.create(settings),
            block_size=settings.block_size or network.diffusion.block_size,
        )

    @property
    def steps(self) -> int:
        return len(self.levels.time) - 1

    def read(self, context: Context, earlier: Memory | None = None) -> Memory:
        if earlier is None or earlier.cache is None:
            return Memory(context, jax.vmap(self.network.prefill)(context.tokens))
        starts = earlier.context.lengths
        columns = starts[:, None] + jnp.arange(self.block_size)[None, :]
        block = jnp.take_along_axis(context.tokens, columns, axis=1, mode="clip")
        return Memory(context, jax.vmap(self.network.extend)(earlier.cache, block, starts))

    def start(self, keys: Key[Array, " batch"]) -> BlockState:
        noisy = self.network.diffusion.simplex_scale * self._unit_noise(keys)
        return BlockState(noisy, jnp.zeros_like(noisy), jnp.zeros(noisy.shape[:2], jnp.int32))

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
        diffusion, t = self.network.diffusion, self.steps - index

        feedback = None
        if diffusion.self_conditioning:
            feedback = jnp.where(index > 0, jax.nn.softmax(state.logits), 0)
        time = jnp.asarray(self.levels.time)[t]
        logits = denoise(self.network, memory, state.noisy, jnp.full(len(keys), time), feedback)
        logits = brief.guide(logits, memory.context, time, index)
        is_sound = jnp.isfinite(logits).all(axis=-1) & (state.tokens != NOT_FINITE)
        logits, chosen, tokens = brief.project(self.project, logits, position_keys)

        scale = diffusion.simplex_scale
        clean = to_simplex(chosen, scale)
        noisy = add_noise(clean, self._unit_noise(noise_keys), t - 1, self.levels, scale)
        return BlockState(noisy, logits, jnp.where(is_sound, tokens, NOT_FINITE))

    def finish(self, state: BlockState) -> Int[Array, "batch block"]:
        return state.tokens

    def _unit_noise(self, keys: Key[Array, " batch"]) -> Float[Array, "batch block vocab"]:
        # Always float32: bfloat16 normals have no tails, and softmax(x_t) is all tail.
        shape = (self.block_size, self.network.vocab_size)
        return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(keys)
