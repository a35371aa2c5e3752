"""Cached next-token sampling. To the sampling loop, it is blocks of one token and one step."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax._config import SampleConfig
from ssd_jax._errors import InputError
from ssd_jax.families.base import NOT_FINITE, Context, Patience
from ssd_jax.families.projections import Projection
from ssd_jax.guidance.steering import UNSTEERED, Brief
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.text_models import CausalLM


class Memory(NamedTuple):
    context: Context
    cache: Cache  # with a leading batch axis
    last: Float[Array, "batch width"]  # the hidden state of each context's last token


class NextTokenSampler(struct.PyTreeNode):
    network: CausalLM
    project: Projection

    @classmethod
    def create(cls, network: CausalLM, settings: SampleConfig) -> Self:
        if settings.projection == "multi_hot":
            raise InputError("An autoregressive model has no multi_hot. Use sampling or greedy.")
        return cls(network, Projection.create(settings))

    @property
    def block_size(self) -> int:
        return 1

    @property
    def steps(self) -> int:
        return 1

    @property
    def patience(self) -> Patience:
        return Patience(steps=jnp.int32(1), first=jnp.int32(1))

    @property
    def caches_context(self) -> bool:
        return True

    def read(self, context: Context, earlier: Memory | None = None) -> Memory:
        rows, ends = jnp.arange(len(context.lengths)), jnp.maximum(context.lengths - 1, 0)
        if earlier is None:
            hidden, cache = jax.vmap(self.network.read)(context.tokens)
            return Memory(context, cache, hidden[rows, ends])
        last, cache = jax.vmap(self.network.extend)(earlier.cache, context.tokens[rows, ends], ends)
        return Memory(context, cache, last)

    def start(self, keys: Key[Array, " batch"]) -> Int[Array, "batch 1"]:
        return jnp.zeros((len(keys), 1), jnp.int32)

    def step(
        self,
        memory: Memory,
        state: Int[Array, "batch 1"],
        index: Int[Array, ""],
        keys: Key[Array, " batch"],
        brief: Brief = UNSTEERED,
    ) -> Int[Array, "batch 1"]:
        logits = self.network.logits(memory.last)[:, None]
        logits = brief.guide(logits, memory.context, jnp.float32(1), index)
        _, _, tokens = brief.project(self.project, logits, keys[:, None])
        return jnp.where(jnp.isfinite(logits).all(axis=-1), tokens, NOT_FINITE)

    def finish(self, state: Int[Array, "batch 1"]) -> Int[Array, "batch 1"]:
        return state
