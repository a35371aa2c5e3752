"""Multi-head attention over a sequence and, optionally, the cached keys and values before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.adapters import Adaptable, Adapted
from ssd_jax.nn.layers import dropout, layer_norm, linear
from ssd_jax.nn.rope import Rope, apply_rope
from ssd_jax.utils import backend


class KeyValues(NamedTuple):
    keys: Float[Array, "kv_heads length head_width"]
    values: Float[Array, "kv_heads length head_width"]


Cache = tuple[KeyValues, ...]  # one for each layer
Wanted = slice | Int[Array, " wanted"]  # the positions whose outputs are needed


def write_cache(
    cache: Cache, new: Cache, start: Int[Array, ""], hidden: Float[Array, "length width"]
) -> Cache:
    """Returns `cache` with the keys and values of `new` written from position `start` on.

    The write is made to depend on the pass's result, `hidden`. XLA then knows that the pass has
    read the old cache, and writes in place. Otherwise it copies the whole cache at every token.
    """
    start = jnp.where(jnp.isnan(hidden[0, 0]), 0, start)
    return jax.tree.map(
        lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, start, axis=1), cache, new
    )


class Attention(Adaptable):
    """With `kv_heads`, each key and value serves a group of neighbouring query heads."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, size, has_bias = config, config.width_of_a_head, config.biases != "none"
        inner, shared = config.heads * size, (config.kv_heads or config.heads) * size
        self.query = linear(config, config.width, inner, rngs, has_bias)
        self.key = linear(config, config.width, shared, rngs, has_bias)
        self.value = linear(config, config.width, shared, rngs, has_bias)
        self.output = linear(config, inner, config.width, rngs, config.biases == "all")
        if config.qk_norm:
            self.query_norm, self.key_norm = (layer_norm(config, rngs, size) for _ in range(2))
        self.add_adapters(config, rngs)

    def __call__(
        self,
        x: Float[Array, "length width"],
        positions: Int[Array, " length"],
        mask: Bool[Array, "length keys"],
        cached: KeyValues | None,
        dropout_key: PRNGKeyArray | None,
        wanted: Wanted,
        adapted: Adapted = None,
    ) -> tuple[Float[Array, "wanted width"], KeyValues]:
        """Returns the output at the `wanted` positions, and the keys and values of all of `x`."""
        config, of_wanted = self.config, None if adapted is None else adapted[wanted]

        def heads(name: str, source: Array, where: Adapted) -> Array:
            flat = self.mapped(name, source, where)
            return flat.reshape(len(source), -1, config.width_of_a_head).swapaxes(0, 1)

        queries = heads("query", x[wanted], of_wanted)
        keys, values = heads("key", x, adapted), heads("value", x, adapted)
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if config.positions == "rotary":
            queries = apply_rope(queries, positions[wanted], config.max_length, Rope.of(config))
            keys = apply_rope(keys, positions, config.max_length, Rope.of(config))
        own = KeyValues(keys, values)
        sources = [own] if cached is None else [cached, own]
        mixed = attend(queries, sources, mask[wanted], config.dropout, dropout_key)
        return self.mapped("output", jax.lax.collapse(mixed.swapaxes(0, 1), 1), of_wanted), own


def attend(
    queries: Float[Array, "heads wanted head_width"],
    sources: list[KeyValues],
    mask: Bool[Array, "wanted keys"],
    rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "heads wanted head_width"]:
    shape, groups = queries.shape, len(sources[0].keys)
    queries = queries.reshape(groups, -1, shape[2])
    mask = jnp.tile(mask, (shape[0] // groups, 1))
    # The cache is scored apart: joining it to the new keys would copy it at every step.
    scores = jnp.concatenate(
        [
            jnp.einsum("hqd,hkd->hqk", queries, source.keys, preferred_element_type=jnp.float32)
            for source in sources
        ],
        axis=-1,
    )
    scores = jnp.where(mask[None], scores * queries.shape[-1] ** -0.5, -1e30)
    if backend.platform() == "cpu":  # dividing the result saves two passes over the scores
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        total = weights.sum(axis=-1, keepdims=True)
    else:
        weights, total = jax.nn.softmax(scores), jnp.float32(1)
    weights = dropout(weights, rate, dropout_key)
    weights, (*cached, own) = weights.astype(queries.dtype), sources
    length = own.values.shape[1]
    mixed = weights[..., -length:] @ own.values
    mixed = mixed + weights[..., :-length] @ cached[0].values if cached else mixed
    return (mixed / total).astype(queries.dtype).reshape(shape)
