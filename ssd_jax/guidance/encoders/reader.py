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

_TOKENS_READ = 64  # at each position, of a large vocabulary. With 16, steering was weaker.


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

    def embed(self, probs: Float[Array, "block vocab"]) -> Float[Array, "block width"]:
        return project(probs, self.table, self.network.config.dtype)

    def embed_in_text(
        self, probs: Float[Array, "block vocab"]
    ) -> tuple[Float[Array, "block width"], Float[Array, "1 width"]]:
        """The block's embeddings, and zeros to add at every position of the text.

        One position's gradient is mostly noise. If the reader pools, each position of the block
        also gets the whole text's gradient, through those zeros.
        """
        size, vocab_size = probs.shape
        if self.pools_gradient and size > 1 and vocab_size > DENSE_UP_TO:
            return self._embed_likeliest(probs)
        block = self.embed(probs)
        zeros = (block - jax.lax.stop_gradient(block)).sum(axis=0, keepdims=True)
        return block, zeros if self.pools_gradient else jnp.zeros_like(zeros)

    def _embed_likeliest(
        self, probs: Float[Array, "block vocab"]
    ) -> tuple[Float[Array, "block width"], Float[Array, "1 width"]]:
        """An approximation with no product of the block and the table. For a draw it is exact.

        The other tokens get the mean of the positions' own gradients, in place of their own.
        """
        tokens, _ = jax.vmap(top_k, (0, None))(jax.lax.stop_gradient(probs), _TOKENS_READ)
        weights = jnp.take_along_axis(probs, tokens, axis=1)
        weights = jnp.where(weights > 0, weights, 0)  # so that a draw's zeros are all alike
        weights /= weights.sum(axis=1, keepdims=True).clip(1e-6)
        zeros = _pooled(probs, self.table)
        return (weights[..., None] * self.table[tokens]).sum(axis=1) + zeros / len(probs), zeros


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
    block = reader.embed(draft.probs)
    return reader.goal.score(reader.network(block, draft.probs.any(axis=1)))


def score_in_context(draft: Draft) -> Float[Array, ""]:
    """Scores the context and the block as one text, inside the encoder's wrapping."""
    reader, size = draft.params, len(draft.probs)
    before, token_type, after = reader.wrapping
    block, zeros = reader.embed_in_text(draft.probs)
    text = jnp.vstack([reader.table[draft.context], block]) + token_type[None] + zeros

    room = reader.network.config.max_length - size - len(before) - len(after)
    place = jnp.arange(len(draft.context))
    seen = (place < draft.context_length) & (place >= draft.context_length - room)
    seen &= (place > 0) | (draft.context != reader.start_id)  # `before` replaces the start token
    seen = jnp.append(seen, draft.probs.any(axis=1))  # a draw has no tokens past its end
    present = jnp.pad(seen, (len(before), len(after)), constant_values=True)
    return reader.goal.score(reader.network(jnp.vstack([before, text, after]), present))
