"""Rotary position encoding (Su et al. 2021), with the linear and Llama 3 ways of scaling it."""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import ModelConfig

_LONGEST_TABLE = 4096  # positions; a longer one would bloat each compiled program


class Rope(NamedTuple):
    """The config's `rope_` fields."""

    base: float = 10_000.0
    factor: float = 1.0
    original_length: int = 0
    low_frequency: float = 1.0
    high_frequency: float = 4.0

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        return cls(*(getattr(config, f"rope_{name}") for name in cls._fields))

    def frequencies(self, half: int) -> Float[np.ndarray, " {half}"]:
        plain = self.base ** (-np.arange(half) / half)
        turns = self.original_length * plain / (2 * np.pi)
        spared = np.interp(turns, [self.low_frequency, self.high_frequency], [0, 1])
        return plain * (spared + (1 - spared) / self.factor)


_PLAIN = Rope()


@functools.cache
def _table(rope: Rope, window: int, half: int) -> Float[np.ndarray, "2 window half"]:
    """The cosines and sines, as a table: XLA would recompute them for each head and layer."""
    angles = np.outer(np.arange(window), rope.frequencies(half))
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


def apply_rope(
    x: Float[Array, "heads length head_width"],
    positions: Int[Array, " length"],
    window: int,
    rope: Rope = _PLAIN,
) -> Float[Array, "heads length head_width"]:
    half = x.shape[-1] // 2
    if window <= _LONGEST_TABLE:
        cos, sin = jnp.take(_table(rope, window, half), positions[None], axis=1, mode="clip")
    else:
        angles = jnp.outer(positions, jnp.asarray(rope.frequencies(half), jnp.float32))[None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
