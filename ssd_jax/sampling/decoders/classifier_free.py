"""Classifier-free guidance (Ho and Salimans 2022), for any decoder that predicts logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ssd_jax.guidance.projection import Joint, TokenPrediction
from ssd_jax.protocols import Context
from ssd_jax.utils.errors import InputError


class _MixedJoint(NamedTuple):
    prompted: Joint
    free: Joint
    scale: Float[Array, ""]

    def correction(
        self, position: Int[Array, ""], tokens: Int[Array, "batch block"]
    ) -> Float[Array, "batch vocab"]:
        prompted, free = (each.correction(position, tokens) for each in (self.prompted, self.free))
        return free + self.scale * (prompted - free)

    def at(
        self, positions: Int[Array, " batch"], tokens: Int[Array, "batch block"]
    ) -> tuple[Float[Array, "batch vocab"], Float[Array, " batch"]]:
        prompted, free = (each.at(positions, tokens) for each in (self.prompted, self.free))
        return free[0] + self.scale * (prompted[0] - free[0]), self._error(prompted[1], free[1])

    def errors(self, tokens: Int[Array, "batch block"]) -> Float[Array, "batch block"]:
        return self._error(self.prompted.errors(tokens), self.free.errors(tokens))

    def _error(self, prompted: Float[Array, "*any"], free: Float[Array, "*any"]) -> Array:
        share = jnp.minimum(self.scale, 1)
        return share * prompted + (1 - share) * free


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
        joint = prompted.joint and _MixedJoint(prompted.joint, free.joint, self.scale)
        logits = free.logits + self.scale * (prompted.logits - free.logits)
        return prompted._replace(logits=logits, joint=joint)
