"""The three ways to turn one position's predicted logits back into a simplex.

Each returns the entries that get +K, and the token that the position stands for.
"""

from collections.abc import Callable

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.families.simplex.process import one_hot
from ssd_jax.nn.top_p import nucleus, sample_top_p

Projected = tuple[Bool[Array, " vocab"], Int[Array, ""]]


def greedy(logits: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray) -> Projected:
    token = logits.argmax()
    return one_hot(token, len(logits)), token


def sampling(
    logits: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray
) -> Projected:
    token = sample_top_p(jax.nn.softmax(logits), top_p, key)
    return one_hot(token, len(logits)), token


def multi_hot(
    logits: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray
) -> Projected:
    # The whole nucleus ties at +K. Its best token stands for it, not the lowest id.
    probs = jax.nn.softmax(logits)
    return nucleus(probs, top_p) & (probs > 0), logits.argmax()


PROJECTIONS: dict[str, Callable[[Array, Array, PRNGKeyArray], Projected]] = {
    "greedy": greedy,
    "sampling": sampling,
    "multi_hot": multi_hot,
}
