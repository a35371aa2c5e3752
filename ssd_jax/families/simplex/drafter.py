"""The small network that joins the denoiser's separate guesses into tokens that read as text.

The denoiser predicts each position of a block by itself, so its guesses seldom fit together. The
drafter corrects each position's hidden state for the tokens just before it. It makes the draws of
the joint projection, and the drafts of verified sampling.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.config.sections import Config
from ssd_jax.nn.layers import linear

TOKENS_SEEN = 4  # before the one that is drafted
TRAINED_LENGTH = 8  # of a draft; tokens further on are drafted as the last of these is
_WIDEST = 256  # it runs once for each drafted token, so it must stay in a processor's cache


class Places(NamedTuple):
    """What is known of each place before any token is drawn."""

    guess: Float[Array, "*places width"]  # the denoiser's hidden state
    known: Float[Array, "*places inner"]


class Drafter(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        model, self.is_joint = config.model, config.diffusion.joint_projection
        width = min(model.width, _WIDEST)
        self.from_block = linear(model, model.width, width, rngs)
        self.from_verified = linear(model, model.width, width, rngs)
        self.from_tokens = linear(model, TOKENS_SEEN * model.width, width, rngs)
        self.lag_table = nnx.Param(jnp.zeros((TRAINED_LENGTH, width)))
        self.place_table = nnx.Param(jnp.zeros((TRAINED_LENGTH, width)))
        self.gate = linear(model, width, width, rngs)
        self.value = linear(model, width, width, rngs)
        self.output = linear(model, width, model.width, rngs)
        if self.is_joint:  # no head checks these draws, so they need a second layer
            self.joint_gate = linear(model, width, 2 * width, rngs)
            self.joint_value = linear(model, width, 2 * width, rngs)
            self.joint_output = linear(model, 2 * width, width, rngs)
            self.joint_error = nnx.Param(jnp.zeros(2 * width + 1))

    def places_of_draft(
        self,
        block: Float[Array, "block width"],
        verified: Float[Array, " width"],
        lag: Int[Array, ""],
        length: int,
    ) -> Places:
        """The places of a draft of that `length`.

        Args:
            block: The hidden states of a block of pure noise.
            verified: The hidden state from which the head chose the token before the draft.
            lag: The position of that token in the block.
        """
        places = jnp.arange(length)
        guesses = block[jnp.minimum(lag + 1 + places, len(block) - 1)]
        shared = self.from_verified(verified) + self.lag_table[jnp.minimum(lag, TRAINED_LENGTH - 1)]
        return Places(guesses, self._own(guesses, places) + shared[None])

    def places_of_block(
        self, block: Float[Array, "block width"], settled: Bool[Array, " block"]
    ) -> Places:
        """The places of a block. Each also reads the first of its run of open positions."""
        numbers = jnp.arange(len(block))
        firsts = jnp.minimum(jax.lax.cummax(jnp.where(settled, numbers + 1, 0)), numbers)
        return Places(block, self._own(block, numbers - firsts) + self.from_verified(block[firsts]))

    def _own(
        self, guesses: Float[Array, "places width"], numbers: Int[Array, " places"]
    ) -> Float[Array, "places inner"]:
        return self.from_block(guesses) + self.place_table[jnp.minimum(numbers, TRAINED_LENGTH - 1)]

    def __call__(
        self, places: Places, before: Float[Array, "*places seen width"]
    ) -> tuple[Float[Array, "*places width"], Float[Array, "*places"]]:
        """Corrects each place's state, given the embedded tokens `before` it.

        It also returns the log of the expected error there: the KL divergence from the head.
        """
        embedded = before.reshape(*before.shape[:-2], -1)
        x = places.known + self.from_tokens(_standardized(embedded))
        normed, log_error = _standardized(x), jnp.zeros(x.shape[:-1])
        x += jax.nn.gelu(self.gate(normed)) * self.value(normed)
        if self.is_joint:
            normed = _standardized(x)
            wide = jax.nn.gelu(self.joint_gate(normed)) * self.joint_value(normed)
            x += self.joint_output(wide)
            log_error = _standardized(wide) @ self.joint_error[1:] / 8 + self.joint_error[0] - 1
        return places.guess + self.output(x), log_error


def tokens_before(
    tokens: Int[Array, " row"], places: Int[Array, " places"], first: Int[Array, ""] | int = 0
) -> Int[Array, "places seen"]:
    """The tokens that the drafter reads for each place, in a text that begins at `first`."""
    return tokens[jnp.maximum(places[:, None] + jnp.arange(-TOKENS_SEEN, 0)[None, :], first)]


def _standardized(x: Float[Array, "*lead n"]) -> Float[Array, "*lead n"]:
    return jax.nn.standardize(x.astype(jnp.float32))
