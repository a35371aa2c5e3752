"""How a pretrained encoder scores a draft: it reads a language model's tokens, and has a goal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.guidance.guide import Draft
from ssd_jax.nn.layers import project
from ssd_jax.nn.text_models import TextEncoder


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


def score_block(draft: Draft) -> Float[Array, ""]:
    """Scores the block alone, with no special tokens, as the SSD-LM authors' code does."""
    reader = draft.params
    block = reader.embed(draft.probs)
    return reader.goal.score(reader.network(block, draft.probs.any(axis=1)))


def score_in_context(draft: Draft) -> Float[Array, ""]:
    """Scores the context and the block as one text, inside the encoder's wrapping."""
    reader, size = draft.params, len(draft.probs)
    before, token_type, after = reader.wrapping
    block = reader.embed(draft.probs)
    text = jnp.vstack([reader.table[draft.context], block]) + token_type[None]
    if reader.pools_gradient:
        # One position's gradient is mostly noise. This adds zero to the text, and so adds the
        # gradient of all its positions to each of the block's.
        text += (block - jax.lax.stop_gradient(block)).sum(axis=0, keepdims=True)

    room = reader.network.config.max_length - size - len(before) - len(after)
    place = jnp.arange(len(draft.context))
    seen = (place < draft.context_length) & (place >= draft.context_length - room)
    seen &= (place > 0) | (draft.context != reader.start_id)  # `before` replaces the start token
    seen = jnp.append(seen, draft.probs.any(axis=1))  # a draw has no tokens past its end
    present = jnp.pad(seen, (len(before), len(after)), constant_values=True)
    return reader.goal.score(reader.network(jnp.vstack([before, text, after]), present))
