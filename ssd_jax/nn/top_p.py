"""Exact top-p with no sort.

A token is in the nucleus when the tokens more probable than it hold less than p in total.
The best token always is.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


def _above(probs: Float[Array, " vocab"], threshold: Float[Array, ""]) -> Float[Array, " vocab"]:
    return jnp.where(probs > threshold, probs, 0)


def _outside(mass_above: Float[Array, ""], top_p: Float[Array, ""]) -> Bool[Array, ""]:
    # False for NaN, so that the loops below always end.
    return (mass_above >= top_p) & (mass_above > 0)


def _invert_cdf(weights: Float[Array, " n"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    cdf = jnp.cumsum(weights)
    passed = (cdf > uniform * cdf[-1]) & (weights > 0)
    # Rounding can leave no entry past the mark.
    return jnp.where(passed.any(), passed.argmax(), weights.argmax())


def _draw(weights: Float[Array, " vocab"], key: PRNGKeyArray) -> Int[Array, ""]:
    """Picks one of √V chunks, then a token in it: two short cumulative sums, and two randoms."""
    side = math.isqrt(len(weights) - 1) + 1
    chunks = jnp.pad(weights, (0, side * side - len(weights))).reshape(side, side)
    outer, inner = jax.random.uniform(key, (2,))
    chunk = _invert_cdf(chunks.sum(axis=1), outer)
    return chunk * side + _invert_cdf(chunks[chunk], inner)


def sample_top_p(
    probs: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray
) -> Int[Array, ""]:
    """Draws from the nucleus by rejection.

    A token outside the nucleus has the whole nucleus above it, so the next draw is made among
    those tokens alone, and what is finally accepted is still in proportion to its probability.
    """

    def rejected(carry: tuple[Array, Array]) -> Array:
        return _outside(_above(probs, probs[carry[0]]).sum(), top_p)

    def redraw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        token, attempt = carry
        return _draw(_above(probs, probs[token]), jax.random.fold_in(key, attempt)), attempt + 1

    first = _draw(probs, jax.random.fold_in(key, 0))
    return jax.lax.while_loop(rejected, redraw, (first, jnp.int32(1)))[0]


def nucleus(probs: Float[Array, " vocab"], top_p: Float[Array, ""]) -> Bool[Array, " vocab"]:
    """Bisects for the least probability in the nucleus.

    Positive floats are ordered like their bit patterns, so 31 halvings of those reach it exactly.
    """

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        too_low = _outside(_above(probs, as_float(middle)).sum(), top_p)
        return jnp.where(too_low, middle + 1, low), jnp.where(too_low, high, middle)

    best = jax.lax.bitcast_convert_type(probs.max(), jnp.int32)
    _, least = jax.lax.fori_loop(0, 31, halve, (jnp.zeros_like(best), best))
    return probs >= as_float(least)
