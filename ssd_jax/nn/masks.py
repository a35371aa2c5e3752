"""Attention masks. Entry [i, j] says whether token i may attend to token j."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def causal(length: int) -> Bool[Array, "{length} {length}"]:
    return jnp.tri(length, dtype=bool)


def causal_layout(
    length: int, positions: Int[Array, " {length}"] | None
) -> tuple[Int[Array, " {length}"], Bool[Array, "{length} {length}"]]:
    """The positions and the mask of one text, or of packed ones whose `positions` restart at 0."""
    if positions is None:
        return jnp.arange(length), causal(length)
    return positions, causal(length) & ~prefixes(jnp.arange(length) - positions, length)


def prefixes(lengths: Int[Array, " queries"], capacity: int) -> Bool[Array, "queries {capacity}"]:
    """Query i attends to the first `lengths[i]` tokens."""
    return jnp.arange(capacity)[None, :] < lengths[:, None]


def blocks_after_context(
    starts: Int[Array, " blocks"], block_size: int, capacity: int
) -> Bool[Array, "blocks*{block_size} {capacity}+blocks*{block_size}"]:
    """Each block attends to the context before its start, and to the whole of itself."""
    owner = jnp.repeat(jnp.arange(len(starts)), block_size)
    return jnp.hstack([prefixes(starts[owner], capacity), owner[:, None] == owner[None, :]])
