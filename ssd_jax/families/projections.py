"""The three ways to choose from one position's predicted logits.

Each takes logits whose largest is 0, and returns the entries that get +K in SSD-LM's simplex,
and the position's token.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax._config import SampleConfig
from ssd_jax.nn.top_p import fill_to_square, nucleus, sample_top_p

Projected = tuple[Bool[Array, " vocab"], Int[Array, ""]]


def greedy(logits: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray) -> Projected:
    token = logits.argmax()
    return jax.nn.one_hot(token, len(logits), dtype=bool), token


def sampling(
    logits: Float[Array, " vocab"], top_p: Float[Array, ""], key: PRNGKeyArray
) -> Projected:
    token = sample_top_p(jnp.exp(logits), top_p, key)
    return jax.nn.one_hot(token, len(logits), dtype=bool), token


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


class Projection(struct.PyTreeNode):
    top_p: Float[Array, ""]
    min_p: Float[Array, ""]
    temperature: Float[Array, ""]
    kind: str = struct.field(pytree_node=False)

    @classmethod
    def create(cls, settings: SampleConfig) -> Self:
        return cls(
            top_p=jnp.float32(settings.top_p),
            min_p=jnp.float32(settings.min_p),
            temperature=jnp.float32(max(settings.temperature, 1e-6)),
            kind=settings.projection if settings.temperature > 0 else "greedy",
        )

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Projected:
        # Filled here, it joins the next pass. Inside the draw, XLA would make two more copies.
        filled = fill_to_square(logits - logits.max(), -jnp.inf)
        tempered = jnp.where(filled >= jnp.log(self.min_p), filled / self.temperature, -jnp.inf)
        chosen, token = PROJECTIONS[self.kind](tempered, self.top_p, key)
        return chosen[: len(logits)], token
