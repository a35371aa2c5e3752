"""Our rule for turning a guide's gradient into a shift of the logits that keeps the text fluent."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_PLAUSIBLE = 0.05  # the least probability, as a share of the best token's


def normalized_gain(
    gradient: Float[Array, "block vocab"], probs: Float[Array, "block vocab"]
) -> Float[Array, "block vocab"]:
    """What each token would add to the score, to first order, scaled so that the most is 1.

    The gradient in the logits is this gain times the probability, so it can hardly raise a token
    that is unlikely so far. The gain itself is the natural gradient.
    """
    mean = (probs * gradient).sum(axis=-1, keepdims=True)
    rounding = 1e-4 * jnp.abs(mean).max() + 1e-30  # rounding error must not be scaled up
    gain = gradient - mean
    return gain / jnp.maximum(jnp.abs(gain).max(), rounding)


def tilt(
    strength: Float[Array, ""],
    gain: Float[Array, "block vocab"],
    logits: Float[Array, "block vocab"],
    context: Int[Array, " capacity"],
    length: Int[Array, ""],
) -> Float[Array, "block vocab"]:
    """The shift of one row's logits: the scaled gain, less what would make the text degenerate."""
    return _among_plausible(_once_each(strength * gain, logits, context, length), logits)


def _once_each(
    gain: Float[Array, "block vocab"],
    logits: Float[Array, "block vocab"],
    context: Int[Array, " capacity"],
    length: Int[Array, ""],
) -> Float[Array, "block vocab"]:
    """Raises a token only where it fits best, and not if the text has it already."""
    size = logits.shape[1]
    seen = jnp.where(jnp.arange(len(context)) < length, context, size)
    is_new = jnp.ones(size, bool).at[seen].set(False, mode="drop")
    fit = jax.nn.log_softmax(logits) + gain
    is_best_place = fit == fit.max(axis=0, keepdims=True)
    return jnp.where(is_best_place & is_new[None], gain, jnp.minimum(gain, 0))


def _among_plausible(
    gain: Float[Array, "block vocab"], logits: Float[Array, "block vocab"]
) -> Float[Array, "block vocab"]:
    """An implausible token gets the least gain of the plausible ones, so it never gains on them."""
    is_plausible = logits >= logits.max(axis=1, keepdims=True) + jnp.log(_PLAUSIBLE)
    least = gain.min(axis=1, keepdims=True, where=is_plausible, initial=jnp.inf)
    return jnp.where(is_plausible, gain, jnp.minimum(gain, least))
