"""The forward process: tokens become almost-one-hot logits, and those are noised."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.families.simplex.schedule import Levels


def to_simplex(chosen: Bool[Array, "*lead vocab"], scale: float) -> Float[Array, "*lead vocab"]:
    """Returns SSD-LM's almost-one-hot logits: +`scale` where `chosen`, and -`scale` elsewhere."""
    return jnp.where(chosen, scale, -scale)


def one_hot(tokens: Int[Array, "*lead"], vocab_size: int) -> Bool[Array, "*lead vocab"]:
    return jax.nn.one_hot(tokens, vocab_size, dtype=bool)


def unit_noise(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Draws standard normals, always in float32: softmax(x_t) needs tails that bfloat16 lacks."""
    return jax.random.normal(key, shape, jnp.float32)


def add_noise(
    clean: Float[Array, "*lead vocab"],
    normals: Float[Array, "*lead vocab"],
    t: Int[Array, "..."],
    levels: Levels,
    scale: float,
) -> Float[Array, "*lead vocab"]:
    """x_t = √ᾱ_t·x_0 + √(1 - ᾱ_t)·ε, with ε ~ N(0, K²). `t` broadcasts against `clean`."""
    return jnp.asarray(levels.signal)[t] * clean + jnp.asarray(levels.noise)[t] * scale * normals
