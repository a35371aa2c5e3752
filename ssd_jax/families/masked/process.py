"""Masked diffusion's process, as `lm.process` offers it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.denoising import as_array, checked_previous, checked_time, checked_tokens
from ssd_jax.families.masked.network import Denoiser
from ssd_jax.utils.errors import InputError


class MaskedProcess:
    """A token is still there at time t with probability ᾱ = 1 - t, and x_t is made of ids."""

    noise_scale = 0.0

    def __init__(self, network: Denoiser) -> None:
        self._network, self.mask_id = network, network.mask_id

    def times(self, steps: int) -> Float[np.ndarray, " steps"]:
        steps = updated(SampleConfig(), {"steps": steps}).steps
        return 1 - np.arange(steps) / steps

    def alpha_bar(self, time: Float[ArrayLike, "*any"]) -> Float[Array, "*any"]:
        return 1 - checked_time(time)

    def embed(self, tokens: Int[ArrayLike, "*any"]) -> Float[Array, "*any ids"]:
        return jax.nn.one_hot(checked_tokens(tokens, self.mask_id + 1), self.mask_id + 1)

    def round(self, x_0: Float[ArrayLike, "*any ids"]) -> Int[Array, "*any"]:
        return as_array("x_0", x_0, self.mask_id + 1).argmax(axis=-1)

    def denoise(
        self, context: Any, x_t: Any, time: Any, previous: Any = None
    ) -> Float[Array, "batch block ids"]:
        block, window = as_array("The block", x_t), self._network.model.max_length
        context = block[..., :0] if context is None else as_array("The context", context)
        if not (block.ndim == context.ndim == 2 and len(block) == len(context) and block.size):
            raise InputError(
                f"denoise takes ids of shapes [b, c] and [b, B], not {context.shape} and "
                f"{block.shape}."
            )
        if context.shape[1] + block.shape[1] > window:
            raise InputError(f"The context with the block must fit in {window}.")
        checked_time(time)  # the network needs none, since the masks show it
        checked_previous(previous, block, self_conditioning=False)
        tokens = checked_tokens(
            jnp.hstack([context, block]) if context.size else block, self.mask_id + 1
        )
        return _denoise(self._network, tokens, context.shape[1])


@jax.jit(static_argnums=2)
def _denoise(
    network: Denoiser, tokens: Int[Array, "batch length"], given: int
) -> Float[Array, "batch block ids"]:
    start = given - given % network.block_size

    def of_row(row: Int[Array, " length"]) -> Float[Array, "block vocab"]:
        cache = network.encode(row[:start]) if start else None
        hidden, _ = network.read_block(cache, row[start:], start, slice(given - start, None))
        return network.logits(hidden)

    return jnp.pad(jax.vmap(of_row)(tokens), ((0, 0), (0, 0), (0, 1)), constant_values=-jnp.inf)
