"""Turns predicted logits into tokens: greedily, by sampling, or by keeping the whole nucleus."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from ssd_jax.config.sections import SampleConfig
from ssd_jax.nn.top_p import (
    fill_to_square,
    gumbel_top_p,
    nucleus,
    sample_top_p,
)
from ssd_jax.protocols import NOT_FINITE


class Choice(NamedTuple):
    """The result of a projection."""

    chosen: Bool[Array, "*lead vocab"]  # the entries that get +K in SSD-LM's simplex
    tokens: Int[Array, "*lead"]


class Projection(struct.PyTreeNode):
    """Chooses from one position's logits: min-p first, then the temperature, then top-p."""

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

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Choice:
        # Padding here joins the next pass. Inside the draw, XLA would make two more copies.
        tempered = self._tempered(fill_to_square(logits - logits.max(), -jnp.inf))
        if self.kind == "sampling":
            token = sample_top_p(jnp.exp(tempered), self.top_p, key)
        else:  # in multi_hot the whole nucleus ties, and its best token stands for it
            token = tempered.argmax()
        if self.kind == "multi_hot":
            probs = jax.nn.softmax(tempered)
            return Choice((nucleus(probs, self.top_p) & (probs > 0))[: len(logits)], token)
        return Choice(jax.nn.one_hot(token, len(logits), dtype=bool), token)

    def _tempered(self, below_best: Float[Array, " vocab"]) -> Float[Array, " vocab"]:
        return jnp.where(below_best >= jnp.log(self.min_p), below_best / self.temperature, -jnp.inf)


class GumbelProjection(Projection):
    """Draws from the same distribution by the Gumbel-max trick. It has no multi_hot.

    Two networks whose logits are alike then mostly choose the same token from the same key.
    """

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Choice:
        token = self.pick(logits, self.noise(key, len(logits)))
        return Choice(jax.nn.one_hot(token, len(logits), dtype=bool), token)

    def noise(self, key: PRNGKeyArray, vocab_size: int) -> Float[Array, " {vocab_size}"]:
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    def pick(self, logits: Float[Array, " n"], noise: Float[Array, " n"]) -> Int[Array, ""]:
        """The token of the nucleus whose logit plus `noise` is largest."""
        if self.kind == "greedy":
            return logits.argmax()
        return gumbel_top_p(self._tempered(logits - logits.max()), self.top_p, noise)


class TokenPrediction(NamedTuple):
    """A block's predicted logits, with the means to choose its tokens. Guidance acts on this.

    The logits must be finite, so rule a token out with -1e30 and not with -inf.
    """

    logits: Float[Array, "batch block vocab"]
    time: Float[Array, ""]  # t/T, which guides are told
    projection: Projection
    keys: Key[Array, "batch block"]
    forced: Choice | None = None  # set by guidance that chooses the tokens itself

    def choose(self) -> Choice:
        """Projects each position by itself, unless guidance has chosen already."""
        if self.forced is not None:
            return self.forced
        return self.checked(jax.vmap(jax.vmap(self.projection))(self.logits, self.keys))

    def checked(self, choice: Choice) -> Choice:
        """Marks the positions whose logits are not finite."""
        is_finite = jnp.isfinite(self.logits.sum(axis=-1))
        return choice._replace(tokens=jnp.where(is_finite, choice.tokens, NOT_FINITE))
