"""Makes the text after a prompt's final space begin with a new word."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.protocols import Step


class NewWord(NamedTuple):
    """The model never sees that space, and might write a comma. The state marks such rows."""

    allowed: Bool[ArrayLike, " vocab"]

    @property
    def last_step(self) -> int:
        return -1

    def __call__(
        self, prediction: Any, step: Step, is_spaced: Bool[Array, " batch"]
    ) -> tuple[Any, Bool[Array, " batch"]]:
        if not isinstance(prediction, TokenPrediction):  # a user's own sampler may have any kind
            return prediction, is_spaced
        is_out = (is_spaced & (step.written == 0))[:, None] & ~jnp.asarray(self.allowed)[None]
        first = jnp.where(is_out, -1e30, prediction.logits[:, 0])
        return prediction._replace(logits=prediction.logits.at[:, 0].set(first)), is_spaced

    def advance(self, state: Any, *_: Any) -> Any:
        return state
