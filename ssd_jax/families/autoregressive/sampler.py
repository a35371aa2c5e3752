"""Cached next-token sampling. To the sampling loop, it is blocks of one token and one step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from ssd_jax.families.base import BaseSampler
from ssd_jax.guidance.projection import Projection, TokenPrediction
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.text_models import CausalLM
from ssd_jax.protocols import Context, Step

Tokens = Int[Array, "batch 1"]


class NextTokenCache(NamedTuple):
    key_values: Cache  # with a leading batch axis
    last: Float[Array, "batch width"]  # the hidden state of each context's last token


class NextTokenSampler(BaseSampler):
    network: CausalLM
    projection: Projection
    block_size = steps = 1
    caches_context = True

    def prefill(self, context: Context, earlier: NextTokenCache | None = None) -> NextTokenCache:
        tokens, lengths = context
        rows, ends = jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0)
        if earlier is None:
            hidden, cache = jax.vmap(self.network.encode_causally)(tokens)
            return NextTokenCache(cache, hidden[rows, ends])
        last, cache = jax.vmap(self.network.extend)(earlier.key_values, tokens[rows, ends], ends)
        return NextTokenCache(cache, last)

    def init(self, keys: Key[Array, " batch"]) -> Tokens:
        return jnp.zeros((len(keys), 1), jnp.int32)

    def predict(self, cache: NextTokenCache, state: Tokens, step: Step) -> TokenPrediction:
        logits = self.network.logits(cache.last)[:, None]
        return TokenPrediction(logits, jnp.float32(1), self.projection, step.keys[:, None])

    def transition(self, state: Tokens, prediction: TokenPrediction, step: Step) -> Tokens:
        return prediction.choose().tokens

    def tokens(self, state: Tokens) -> Tokens:
        return state
