"""Cached next-token sampling: the loop of verified sampling, with no draft."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax.guidance.projection import Projection, TokenPrediction
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.text_models import CausalLM
from ssd_jax.protocols import Context, Step

Hidden = Float[Array, "batch width"]  # of each row's last token


class NextTokenSampler(struct.PyTreeNode):
    network: CausalLM
    projection: Projection
    block_size = steps = 1
    draft_length = 0
    caches_context = True

    @property
    def window(self) -> int:
        return self.network.config.max_length

    def begin(self, context: Context) -> tuple[Cache, Hidden]:
        hidden, cache = jax.vmap(self.network.encode_causally)(context.tokens)
        return cache, hidden[jnp.arange(len(hidden)), context.lengths - 1]

    def verify(
        self, cache: Cache, tokens: Int[Array, "batch 1"], cached: Int[Array, " batch"]
    ) -> tuple[Cache, Hidden]:
        hidden, cache = jax.vmap(self.network.extend)(cache, tokens[:, 0], cached)
        return cache, hidden

    def predict(self, verdicts: Hidden, place: Int[Array, ""], step: Step) -> TokenPrediction:
        logits = self.network.logits(verdicts)[:, None]
        return TokenPrediction(logits, jnp.float32(1), self.projection, step.keys[:, None])

    def draft(
        self,
        verdicts: Hidden,
        accepted: Int[Array, " batch"],
        texts: Context,
        keys: Key[Array, "batch 0"],
    ) -> Int[Array, "batch 0"]:
        return jnp.zeros(keys.shape, jnp.int32)
