"""The rules by which a guide's gradient changes the logits of one row."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from ssd_jax.config.rules import BELOW_ONE, NOT_NEGATIVE, POSITIVE, between, setting
from ssd_jax.protocols import Context

Logits = Float[Array, "block vocab"]


class Rule(struct.PyTreeNode):
    """At each step it takes a gradient, and adds that to the logits with no safeguard.

    A subclass declares its fields as a dataclass does. They are arguments of the compiled loop.
    """

    tokens_per_gradient = 1  # for a classifier, when tokens are written one at a time
    pools_positions = False  # whether a classifier's gradient is summed over the text's positions
    stops_at_goal = False

    def schedule(self, steps: int) -> tuple[Bool[np.ndarray, " steps"], Bool[np.ndarray, " steps"]]:
        """Which of a guide's steps shift the logits, and which take a new gradient."""
        return np.ones(steps, bool), np.ones(steps, bool)

    def direction(self, gradient: Logits, probs: Logits) -> Logits:
        """What each token would add to the score, to first order, scaled so that the most is 1.

        `gradient` is with respect to `probs`. Less its mean, it is the natural gradient.
        """
        mean = (probs * gradient).sum(axis=-1, keepdims=True)
        rounding = 1e-4 * jnp.abs(mean).max() + 1e-30  # rounding error must not be scaled up
        return (gradient - mean) / jnp.maximum(jnp.abs(gradient - mean).max(), rounding)

    def shift(self, step: Logits, logits: Logits, context: Context) -> Logits:
        """What to add to the logits. `step` is the latest direction times the guide's strength."""
        return step


class PaperRule(Rule):
    """SSD-LM's rule: logits += λ · ∇ score, with the gradient taken with respect to the logits."""

    def direction(self, gradient: Logits, probs: Logits) -> Logits:
        return probs * (gradient - (probs * gradient).sum(axis=-1, keepdims=True))


class DefaultRule(Rule):
    """Chooses among the tokens that the model finds plausible, which keeps the text fluent."""

    plausible: float = setting(
        0.05, between(0, 1), "The share of the best token's probability that a token needs to gain."
    )
    gradients: int = setting(3, POSITIVE, "The gradients that a block of diffusion takes.")
    tokens_per_gradient: int = setting(
        8, POSITIVE, "The tokens of next-token decoding that one gradient of a classifier serves."
    )
    unguided_share: float = setting(
        0.15, BELOW_ONE, "The last part of a guide's steps, which is left free to mend the grammar."
    )
    draws: int = setting(
        6,
        NOT_NEGATIVE,
        "Under the joint projection, a classifier reads up to so many draws of an open block. "
        "With 0, it reads the predicted distributions, and gives only its gradient.",
    )
    margin: float = setting(
        1.0,
        NOT_NEGATIVE,
        "A draw aims so many log odds past the goal, since the best of several is overrated.",
    )
    fluency: float = setting(
        0.15, NOT_NEGATIVE, "The log odds that a draw loses for each nat by which it surprises."
    )
    ending: float = setting(
        3.0, NOT_NEGATIVE, "The log odds that a draw loses if it ends the text short of its aim."
    )
    pools_positions = True  # since the gradient at any one position is mostly noise
    stops_at_goal = True

    def schedule(self, steps: int) -> tuple[Bool[np.ndarray, " steps"], Bool[np.ndarray, " steps"]]:
        numbers = np.arange(steps)
        is_guided = numbers < (1 - self.unguided_share) * steps
        fresh = np.arange(self.gradients) * is_guided.sum() // self.gradients
        return is_guided, np.isin(numbers, fresh)

    def shift(self, step: Logits, logits: Logits, context: Context) -> Logits:
        return self._among_plausible(_once_each(step, logits, context), logits)

    def _among_plausible(self, step: Logits, logits: Logits) -> Logits:
        """An implausible token gains no more than the least of the plausible ones does."""
        is_plausible = logits >= logits.max(axis=1, keepdims=True) + jnp.log(self.plausible)
        least = step.min(axis=1, keepdims=True, where=is_plausible, initial=jnp.inf)
        return jnp.where(is_plausible, step, jnp.minimum(step, least))


def _once_each(step: Logits, logits: Logits, context: Context) -> Logits:
    """Raises a token only where it fits best, and not if the text has it already."""
    (tokens, length), size = context, logits.shape[1]
    seen = jnp.where(jnp.arange(len(tokens)) < length, tokens, size)
    is_new = jnp.ones(size, bool).at[seen].set(False, mode="drop")
    fit = jax.nn.log_softmax(logits) + step
    is_best_place = fit == fit.max(axis=0, keepdims=True)
    return jnp.where(is_best_place & is_new[None], step, jnp.minimum(step, 0))
