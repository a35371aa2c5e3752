"""Turns predicted logits into tokens: each position alone, or each given those before it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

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
        kind = "sampling" if settings.projection in ("auto", "joint") else settings.projection
        return cls(
            top_p=jnp.float32(settings.top_p),
            min_p=jnp.float32(settings.min_p),
            temperature=jnp.float32(max(settings.temperature, 1e-6)),
            kind=kind if settings.temperature > 0 else "greedy",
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


Logits = Float[Array, "batch vocab"]  # of one position


class Joint(Protocol):
    """What makes a block's positions depend on each other."""

    def correction(self, position: Int[Array, ""], tokens: Int[Array, "batch block"]) -> Logits:
        """What the `tokens` before a position add to its logits. Later ones are not read."""

    def at(
        self, positions: Int[Array, " batch"], tokens: Int[Array, "batch block"]
    ) -> tuple[Logits, Float[Array, " batch"]]:
        """The corrected logits and the error at one position of each row, with no guidance."""

    def errors(self, tokens: Int[Array, "batch block"]) -> Float[Array, "batch block"]:
        """How far the distribution that gave each token is expected to be from the right one."""


class Filter(NamedTuple):
    """Changes each position's logits as a block is drawn, by a state that follows the tokens."""

    first: Any
    apply: Callable[[Any, Int[Array, ""], Logits], Logits]
    advance: Callable[[Any, Int[Array, ""], Int[Array, " batch"]], Any]


class TokenPrediction(NamedTuple):
    """A block's predicted logits, with the means to choose its tokens. Guidance acts on this.

    The logits must be finite, so rule a token out with -1e30 and not with -inf.
    """

    logits: Float[Array, "batch block vocab"]
    time: Float[Array, ""]  # t/T, which guides are told
    projection: Projection
    keys: Key[Array, "batch block"]
    forced: Choice | None = None  # set by guidance that chooses the tokens itself
    # Only with the joint projection:
    joint: Joint | None = None
    filters: tuple[Filter, ...] = ()  # which every draw obeys
    given: Bool[Array, "batch block"] | None = None  # positions that a template has decided

    def choose(self) -> Choice:
        """Projects the block, unless guidance has chosen already."""
        if self.forced is not None:
            return self.forced
        if self.joint is not None:
            return self.draw()[1]
        return self.checked(jax.vmap(jax.vmap(self.projection))(self.logits, self.keys))

    def draw(self, *more: Filter) -> tuple[Float[Array, "batch block vocab"], Choice]:
        """Projects from left to right. It also returns the logits that each token came from."""
        filters = *self.filters, *more

        def add(before: tuple[Array, list], position: Int[Array, ""]) -> tuple:
            (tokens, states), logits = before, self.logits[:, position]
            if self.joint is not None:
                logits += self.joint.correction(position, tokens)
            for each, state in zip(filters, states, strict=True):
                logits = each.apply(state, position, logits)
            choice = jax.vmap(self.projection)(logits, self.keys[:, position])
            pairs = zip(filters, states, strict=True)
            states = [each.advance(state, position, choice.tokens) for each, state in pairs]
            return (tokens.at[:, position].set(choice.tokens), states), (logits, choice)

        first = jnp.zeros(self.keys.shape, jnp.int32), [each.first for each in filters]
        drawn: Any = jax.lax.scan(add, first, jnp.arange(self.keys.shape[1]))[1]
        logits, choice = jax.tree.map(lambda x: x.swapaxes(0, 1), drawn)
        return logits, self.checked(choice)

    def checked(self, choice: Choice) -> Choice:
        """Marks the positions whose logits are not finite."""
        is_finite = jnp.isfinite(self.logits.sum(axis=-1))
        return choice._replace(tokens=jnp.where(is_finite, choice.tokens, NOT_FINITE))


def forcing(
    logits: Float[Array, "*lead vocab"], tokens: Int[Array, "*lead"], where: Bool[Array, "*lead"]
) -> Float[Array, "*lead vocab"]:
    """Rules out all but the `tokens` at the positions `where`."""
    is_own = jax.nn.one_hot(tokens, logits.shape[-1], dtype=bool)
    return jnp.where(where[..., None], jnp.where(is_own, 0, -1e30), logits)
