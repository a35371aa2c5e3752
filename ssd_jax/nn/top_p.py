"""Exact top-p and top-k, with no sort of the vocabulary.

A token is in the nucleus when the tokens more probable than it hold less than p in total.
The best token always is.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

_CHUNK = 128


class _Draw(NamedTuple):
    token: Int[Array, ""]
    prob: Float[Array, ""]
    mass_above: Float[Array, " chunks"]  # each chunk's mass of tokens likelier than this one
    attempts: Int[Array, ""]


def _above(probs: Float[Array, "*any"], threshold: Float[Array, ""]) -> Float[Array, "*any"]:
    return jnp.where(probs > threshold, probs, 0)


def _outside(mass_above: Float[Array, ""], top_p: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether a token is outside the nucleus, given the mass of the tokens likelier than it."""
    # False for NaN, so that the loops below always end.
    return (mass_above >= top_p) & (mass_above > 0)


def _invert_cdf(weights: Float[Array, " n"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    cdf = jnp.cumsum(weights)
    passed = (cdf > uniform * cdf[-1]) & (weights > 0)
    # Rounding can leave no entry past the mark.
    return jnp.where(passed.any(), passed.argmax(), weights.argmax())


def fill_to_square(values: Float[Array, " vocab"], filler: float) -> Float[Array, " square"]:
    """Pads `values` with `filler` until its length is a perfect square."""
    side = math.isqrt(len(values) - 1) + 1
    return jnp.pad(values, (0, side * side - len(values)), constant_values=filler)


def sample_top_p(
    probs: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray
) -> Int[Array, ""]:
    """Draws from the nucleus by rejection. `probs` need not sum to 1.

    A token outside the nucleus has the whole nucleus above it, so the next draw is made among
    those tokens alone, and what is finally accepted is still in proportion to its probability.
    A draw picks one of √V chunks, then a token in it, so it needs only two short cumulative sums.
    """
    probs = fill_to_square(probs, 0)
    side = math.isqrt(len(probs))
    chunks = probs.reshape(side, side)

    def draw(last: _Draw) -> _Draw:
        outer, inner = jax.random.uniform(jax.random.fold_in(key, last.attempts), (2,))
        chunk = _invert_cdf(last.mass_above, outer)
        place = _invert_cdf(_above(chunks[chunk], last.prob), inner)
        prob = chunks[chunk, place]
        return _Draw(chunk * side + place, prob, _above(chunks, prob).sum(1), last.attempts + 1)

    masses = chunks.sum(axis=1)
    total = jnp.cumsum(masses)[-1]  # XLA would turn a sum into another pass over the vocabulary
    first = draw(_Draw(jnp.int32(0), jnp.float32(0), masses, jnp.int32(0)))
    return jax.lax.while_loop(
        lambda last: _outside(last.mass_above.sum() / total, top_p), draw, first
    ).token


def gumbel_top_p(
    logits: Float[Array, " vocab"], top_p: Float[Array, ""], noise: Float[Array, " vocab"]
) -> Int[Array, ""]:
    """The token of the nucleus with the largest logit plus `noise`: a draw, if that is Gumbel's.

    If the best token is outside the nucleus, the search goes on among those likelier than it.
    """
    probs, scores = jax.nn.softmax(logits), logits + noise
    return jax.lax.while_loop(
        lambda token: _outside(_above(probs, probs[token]).sum(), top_p),
        lambda token: jnp.where(probs > probs[token], scores, -jnp.inf).argmax(),
        scores.argmax(),
    )


def nucleus(probs: Float[Array, " vocab"], top_p: Float[Array, ""]) -> Bool[Array, " vocab"]:
    """Returns the mask of the nucleus, by bisecting for the least probability in it.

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


def top_k(weights: Float[Array, " vocab"], k: int) -> tuple[Int[Array, " k"], Float[Array, " k"]]:
    """The tokens with the largest weights, none of which is negative, and those weights.

    They lie in the k chunks with the largest maxima, so only those chunks are ranked.
    """
    maxima = jnp.pad(weights, (0, -len(weights) % _CHUNK)).reshape(-1, _CHUNK).max(axis=1)
    _, best = jax.lax.top_k(maxima, min(k, len(maxima)))
    tokens = (best[:, None] * _CHUNK + jnp.arange(_CHUNK)[None]).ravel()
    largest, places = jax.lax.top_k(weights.at[tokens].get(mode="fill", fill_value=-1), k)
    return tokens[places], largest
