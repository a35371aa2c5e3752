"""A small network that joins the denoiser's separate guesses into a draft that reads as text.

From pure noise, the denoiser predicts each position of a block by itself, so its guesses seldom
fit together. The drafter corrects each position's hidden state for the tokens just before it.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.layers import linear

TOKENS_SEEN = 4  # before the one that is drafted
TRAINED_LENGTH = 8  # of a draft; tokens further on are drafted as the last of these is
_WIDEST = 256  # it runs once for each drafted token, so it must stay in a processor's cache


class Drafter(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width = min(config.width, _WIDEST)
        self.from_block = linear(config, config.width, width, rngs)
        self.from_verified = linear(config, config.width, width, rngs)
        self.from_tokens = linear(config, TOKENS_SEEN * config.width, width, rngs)
        self.lag_table = nnx.Param(jnp.zeros((TRAINED_LENGTH, width)))
        self.place_table = nnx.Param(jnp.zeros((TRAINED_LENGTH, width)))
        self.gate = linear(config, width, width, rngs)
        self.value = linear(config, width, width, rngs)
        self.output = linear(config, width, config.width, rngs)

    def plan(
        self,
        block: Float[Array, "block width"],
        verified: Float[Array, " width"],
        lag: Int[Array, ""],
        length: int,
    ) -> tuple[Float[Array, "{length} width"], Float[Array, "{length} inner"]]:
        """For each place of a draft, the denoiser's state and what is known before drafting.

        Args:
            block: The hidden states of a block of pure noise.
            verified: The hidden state from which the head chose the token before the draft.
            lag: The position of that token in the block.
        """
        places = jnp.arange(length)
        guesses = block[jnp.minimum(lag + 1 + places, len(block) - 1)]
        shared = self.from_verified(verified) + self.lag_table[jnp.minimum(lag, TRAINED_LENGTH - 1)]
        own = self.from_block(guesses) + self.place_table[jnp.minimum(places, TRAINED_LENGTH - 1)]
        return guesses, own + shared[None]

    def __call__(
        self,
        guess: Float[Array, "*lead width"],
        known: Float[Array, "*lead inner"],
        before: Float[Array, "*lead seen width"],
    ) -> Float[Array, "*lead width"]:
        """Corrects a place's state in the `plan`, given the embedded tokens `before` it."""
        embedded = before.reshape(*before.shape[:-2], -1)
        x = known + self.from_tokens(_standardized(embedded))
        normed = _standardized(x)
        return guess + self.output(x + jax.nn.gelu(self.gate(normed)) * self.value(normed))


def _standardized(x: Float[Array, "*lead n"]) -> Float[Array, "*lead n"]:
    return jax.nn.standardize(x.astype(jnp.float32))
