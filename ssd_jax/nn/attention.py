"""Multi-head attention over a sequence and, optionally, the cached keys and values before it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.fused import can_fuse, fused_attention
from ssd_jax.nn.layers import dropout, linear


class KeyValues(NamedTuple):
    keys: Float[Array, "heads length head_width"]
    values: Float[Array, "heads length head_width"]


Cache = tuple[KeyValues, ...]  # one for each layer
Wanted = slice | Int[Array, " wanted"]  # the positions whose outputs are needed


def write_cache(cache: Cache, new: Cache, start: Int[Array, ""]) -> Cache:
    """Returns `cache` with the keys and values of `new` written from position `start` on."""
    return jax.tree.map(
        lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, start, axis=1), cache, new
    )


@functools.cache
def _rope_table(window: int, half: int) -> Float[np.ndarray, "2 window half"]:
    """RoPE's cosines and sines, as a table: XLA would recompute them for each head and layer."""
    angles = np.outer(np.arange(window), 10_000.0 ** (-np.arange(half) / half))
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


def apply_rope(
    x: Float[Array, "heads length head_width"], positions: Int[Array, " length"], window: int
) -> Float[Array, "heads length head_width"]:
    """Rotary position encoding (Su et al. 2021)."""
    half = x.shape[-1] // 2
    cos, sin = jnp.take(_rope_table(window, half), positions[None], axis=1, mode="clip")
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
        mask: Bool[Array, "length keys"],
        cached: KeyValues | None,
        dropout_key: PRNGKeyArray | None,
        wanted: Wanted,
    ) -> tuple[Float[Array, "wanted width"], KeyValues]:
        """Returns the output at the `wanted` positions, and the keys and values of all of `x`."""
        queries, keys, values = (
            layer(source).reshape(len(source), self.config.heads, -1).swapaxes(0, 1)
            for layer, source in ((self.query, x[wanted]), (self.key, x), (self.value, x))
        )
        if self.config.positions == "rotary":
            queries = apply_rope(queries, positions[wanted], self.config.max_length)
            keys = apply_rope(keys, positions, self.config.max_length)
        own = KeyValues(keys, values)
        sources = [own] if cached is None else [cached, own]
        if can_fuse(queries) and (dropout_key is None or not self.config.dropout):
            joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *sources)
            mixed = fused_attention(queries, joined.keys, joined.values, mask[wanted])
        else:
            mixed = self._attend(queries, sources, mask[wanted], dropout_key)
        return self.output(mixed.swapaxes(0, 1).reshape(-1, x.shape[1])), own

    def _attend(
        self,
        queries: Float[Array, "heads wanted head_width"],
        sources: list[KeyValues],
        mask: Bool[Array, "wanted keys"],
        dropout_key: PRNGKeyArray | None,
    ) -> Float[Array, "heads wanted head_width"]:
        # The cache is scored apart: joining it to the new keys would copy it at every step.
        scores = jnp.concatenate(
            [
                jnp.einsum("hqd,hkd->hqk", queries, source.keys, preferred_element_type=jnp.float32)
                for source in sources
            ],
            axis=-1,
        )
        scores = jnp.where(mask[None], scores * queries.shape[-1] ** -0.5, -1e30)
        weights = dropout(jax.nn.softmax(scores), self.config.dropout, dropout_key)
        weights, (*cached, own) = weights.astype(queries.dtype), sources
        length = own.values.shape[1]
        mixed = weights[..., -length:] @ own.values
        return mixed + weights[..., :-length] @ cached[0].values if cached else mixed
