"""Turns predicted logits into tokens: greedily, by sampling, or by keeping the whole nucleus."""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from ssd_jax.config.sections import SampleConfig
from ssd_jax.nn.top_p import (
    fill_to_square,
    first_in_nucleus,
    gumbel_top_p,
    has_few_rejections,
    nucleus,
    sample_top_p,
)
from ssd_jax.protocols import NOT_FINITE
from ssd_jax.utils import backend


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
    # A GPU waits for the host at each turn of a loop of unknown length, so it searches otherwise.
    search: Literal["loop", "candidates", "bisection"] = struct.field(False, default="loop")

    @classmethod
    def create(cls, settings: SampleConfig) -> Self:
        on_a_gpu: Any = "candidates" if has_few_rejections(settings.top_p) else "bisection"
        return cls(
            top_p=jnp.float32(settings.top_p),
            min_p=jnp.float32(settings.min_p),
            temperature=jnp.float32(max(settings.temperature, 1e-6)),
            kind=settings.projection if settings.temperature > 0 else "greedy",
            search=on_a_gpu if backend.platform() == "gpu" else "loop",
        )

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Choice:
        if self.kind == "sampling" and self.search != "loop":
            return self._by_gumbel(logits, key)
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

    def _by_gumbel(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Choice:
        token = self.pick(logits, self.noise(key, len(logits)))
        return Choice(jax.nn.one_hot(token, len(logits), dtype=bool), token)

    def noise(self, key: PRNGKeyArray, vocab_size: int) -> Float[Array, " {vocab_size}"]:
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    def pick(self, logits: Float[Array, " n"], noise: Float[Array, " n"]) -> Int[Array, ""]:
        """The Gumbel-max trick: the token of the nucleus whose logit plus `noise` is largest."""
        if self.kind == "greedy":
            return logits.argmax()
        tempered = self._tempered(logits - logits.max())
        if self.search == "bisection":
            is_inside = nucleus(jax.nn.softmax(tempered), self.top_p)
            return jnp.where(is_inside, tempered + noise, -jnp.inf).argmax()
        search = gumbel_top_p if self.search == "loop" else first_in_nucleus
        return search(tempered, self.top_p, noise)


class GumbelProjection(Projection):
    """Draws from the same distribution by the Gumbel-max trick on any device. It has no multi_hot.

    Two networks whose logits are alike then mostly choose the same token from the same key.
    """

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Choice:
        return self._by_gumbel(logits, key)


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
