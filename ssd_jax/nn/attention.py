"""Multi-head attention over a sequence and, optionally, the cached keys and values before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax._config import ModelConfig
from ssd_jax.nn.layers import dropout, linear


class KeyValues(NamedTuple):
    keys: Float[Array, "heads length head_width"]
    values: Float[Array, "heads length head_width"]


Cache = tuple[KeyValues, ...]  # one for each layer


def write_cache(cache: Cache, new: Cache, start: Int[Array, ""]) -> Cache:
    return jax.tree.map(
        lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, start, axis=1), cache, new
    )


def rotate(
    x: Float[Array, "heads length head_width"], positions: Int[Array, " length"]
) -> Float[Array, "heads length head_width"]:
    """Rotary position encoding (Su et al. 2021)."""
    half = x.shape[-1] // 2
    angles = positions[None, :, None] * (10_000.0 ** (-jnp.arange(half) / half))[None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.query = linear(config, config.width, config.width, rngs)
        self.key = linear(config, config.width, config.width, rngs)
        self.value = linear(config, config.width, config.width, rngs)
        self.output = linear(config, config.width, config.width, rngs)

    def __call__(
        self,
        x: Float[Array, "length width"],
        positions: Int[Array, " length"],
        mask: Bool[Array, "length cached+length"],
        cached: KeyValues | None,
        dropout_key: PRNGKeyArray | None,
    ) -> tuple[Float[Array, "length width"], KeyValues]:
        queries, keys, values = (
            layer(x).reshape(len(x), self.config.heads, -1).swapaxes(0, 1)
            for layer in (self.query, self.key, self.value)
        )
        if self.config.positions == "rotary":
            queries, keys = rotate(queries, positions), rotate(keys, positions)
        own = KeyValues(keys, values)

        # The cache is scored apart: joining it to the new keys would copy it at every step.
        sources = [own] if cached is None else [cached, own]
        scores = jnp.concatenate(
            [
                jnp.einsum("hqd,hkd->hqk", queries, source.keys, preferred_element_type=jnp.float32)
                for source in sources
            ],
            axis=-1,
        )
        scores = jnp.where(mask[None], scores * queries.shape[-1] ** -0.5, -1e30)
        weights = dropout(jax.nn.softmax(scores), self.config.dropout, dropout_key)
        weights = weights.astype(values.dtype)
        mixed = weights[..., -len(x) :] @ values
        if cached is not None:
            mixed += weights[..., : -len(x)] @ cached.values
        return self.output(mixed.swapaxes(0, 1).reshape(x.shape)), own
