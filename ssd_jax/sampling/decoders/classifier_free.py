"""Classifier-free guidance (Ho and Salimans 2022), for any decoder that predicts logits."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.protocols import Context
from ssd_jax.utils.errors import InputError


class ClassifierFree(struct.PyTreeNode):
    """A decoder predicts from each of `contexts`, and takes the `mix`. The default does nothing."""

    scale: Float[Array, ""] | None = None
    separator: int = struct.field(pytree_node=False, default=0)  # the token after a prompt

    def contexts(self, context: Context) -> tuple[Context, ...]:
        """The context, and that context as prompt dropout leaves it."""
        if self.scale is None:
            return (context,)
        cut = jnp.maximum(context.index_of(self.separator) - 1, 0)
        tokens, lengths = context.without_first(cut)
        first = jnp.where(cut > 0, self.separator, tokens[:, 0])
        return context, Context(tokens.at[:, 0].set(first), lengths)

    def mix(self, predictions: Sequence[Any]) -> Any:
        if self.scale is None:
            return predictions[0]
        prompted, free = predictions
        if not isinstance(prompted, TokenPrediction):
            raise InputError("cfg_scale needs a sampler whose predict gives a TokenPrediction.")
        return prompted._replace(logits=free.logits + self.scale * (prompted.logits - free.logits))
