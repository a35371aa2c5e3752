"""How a pretrained encoder scores a draft: it reads a language model's tokens, and has a goal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.config.sections import DENSE_UP_TO
from ssd_jax.guidance.guide import Draft
from ssd_jax.nn.layers import project, times_rows
from ssd_jax.nn.text_models import TextEncoder
from ssd_jax.nn.top_p import top_k

_TOKENS_READ = 16  # at each position, of a large vocabulary


class LabelGoal(struct.PyTreeNode):
    """The label to steer toward, or away from."""

    label: Int[Array, ""]
    away: Bool[Array, ""]
    independent: bool = struct.field(pytree_node=False)  # each label has its own sigmoid

    def score(self, logits: Float[Array, " labels"]) -> Float[Array, ""]:
        """The log-probability of the label or its absence, by log odds for precision near 1."""
        others = jnp.arange(len(logits)) != self.label
        odds = logits[self.label]
        if not self.independent:
            odds -= jax.nn.logsumexp(logits, where=others)
        return jax.nn.log_sigmoid(jnp.where(self.away, -odds, odds))


class DirectionGoal(struct.PyTreeNode):
    """To go as far as possible in a direction: of a regression head, or of a text's embedding."""

    direction: Float[Array, " outputs"]

    def score(self, outputs: Float[Array, " outputs"]) -> Float[Array, ""]:
        return outputs @ self.direction


Goal = LabelGoal | DirectionGoal


class Wrapping(NamedTuple):
    """The embeddings round a text: special tokens, and the other text of a pair."""

    before: Float[Array, "before width"]
    token_type: Float[Array, " width"]  # added to the text's own, if it is the second of a pair
    after: Float[Array, "after width"]


class TokenReader(struct.PyTreeNode):
    """A guide's parameters: an encoder, set up to read a language model's tokens."""

    network: TextEncoder
    table: Float[Array, "vocab width"]  # the encoder's embedding of each of the model's tokens
    wrapping: Wrapping
    start_id: Int[Array, ""]  # the model's
    goal: Goal
    pools_gradient: bool = struct.field(pytree_node=False, default=False)

    def embed(
        self, probs: Float[Array, "block vocab"]
    ) -> tuple[Float[Array, "block width"], Float[Array, "1 width"]]:
        """The block's embeddings, and zeros to add at every position of the text.

        One position's gradient is mostly noise. If the reader pools, each position of the block
        gets the whole text's gradient through those zeros, plus the mean of the block's own.
        """
        dtype, (size, vocab_size) = self.network.config.dtype, probs.shape
        if not self.pools_gradient:
            return project(probs, self.table, dtype), jnp.zeros((1, self.table.shape[1]))
        zeros, probs = _pooled(probs, self.table), jax.lax.stop_gradient(probs)
        if size == 1 or vocab_size <= DENSE_UP_TO:
            return project(probs, self.table, dtype) + zeros / size, zeros
        # This is exact for a draw, and an approximation for a distribution.
        tokens, weights = jax.vmap(top_k, (0, None))(probs, _TOKENS_READ)
        weights /= weights.sum(axis=1, keepdims=True) + 1e-30
        return (weights[..., None] * self.table[tokens]).sum(axis=1) + zeros / size, zeros


@jax.custom_vjp
def _pooled(probs: Float[Array, "block vocab"], table: Array) -> Float[Array, "1 width"]:
    """Zeros, with the derivative of the sum of the block's embeddings: one row's arithmetic."""
    return jnp.zeros((1, table.shape[1]))


def _pull_back(inputs: tuple[Array, Array], gradient: Float[Array, "1 width"]) -> tuple:
    probs, table = inputs
    return jnp.broadcast_to(times_rows(gradient, table, table.dtype.name), probs.shape), None


_pooled.defvjp(lambda *inputs: (_pooled(*inputs), inputs), _pull_back)


def score_block(draft: Draft) -> Float[Array, ""]:
    """Scores the block alone, with no special tokens, as the SSD-LM authors' code does."""
    reader = draft.params
    block, _ = reader.embed(draft.probs)
    return reader.goal.score(reader.network(block, _has_token(draft.probs)))


def score_in_context(draft: Draft) -> Float[Array, ""]:
    """Scores the context and the block as one text, inside the encoder's wrapping."""
    reader, size = draft.params, len(draft.probs)
    before, token_type, after = reader.wrapping
    block, zeros = reader.embed(draft.probs)
    text = jnp.vstack([reader.table[draft.context], block]) + token_type[None] + zeros

    room = reader.network.config.max_length - size - len(before) - len(after)
    place = jnp.arange(len(draft.context))
    seen = (place < draft.context_length) & (place >= draft.context_length - room)
    seen &= (place > 0) | (draft.context != reader.start_id)  # `before` replaces the start token
    seen = jnp.append(seen, _has_token(draft.probs))
    present = jnp.pad(seen, (len(before), len(after)), constant_values=True)
    return reader.goal.score(reader.network(jnp.vstack([before, text, after]), present))


def _has_token(probs: Float[Array, "block vocab"]) -> Bool[Array, " block"]:
    """A draw has no tokens past its end."""
    return jax.lax.stop_gradient(probs).max(axis=1) > 0
