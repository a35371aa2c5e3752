"""SSD-LM's diffusion process, as `lm.process` offers it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.denoising import as_array, checked_previous, checked_time, checked_tokens
from ssd_jax.families.schedules import alpha_bar_at
from ssd_jax.families.simplex import schedule
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.families.simplex.noise import one_hot, to_simplex
from ssd_jax.families.simplex.sampler import denoise
from ssd_jax.protocols import Context
from ssd_jax.utils.errors import InputError

_TIMES = np.linspace(0, 1, 20_001)  # interpolating between these is exact to float32's precision


class SimplexProcess:
    def __init__(self, network: Denoiser, placement: str) -> None:
        self._network, self._placement = network, placement
        self._schedule = schedule.schedule_of(network.diffusion)
        self.noise_scale = network.diffusion.simplex_scale

    def times(self, steps: int) -> Float[np.ndarray, " steps"]:
        steps, vocab_size = (
            updated(SampleConfig(), {"steps": steps}).steps,
            self._network.vocab_size,
        )
        return (
            schedule.levels(steps, self._placement, vocab_size, self._schedule).time[:0:-1].copy()
        )

    def alpha_bar(self, time: Float[ArrayLike, "*any"]) -> Float[Array, "*any"]:
        return jnp.interp(checked_time(time), _TIMES, alpha_bar_at(self._schedule, _TIMES))

    def embed(self, tokens: Int[ArrayLike, "*any"]) -> Float[Array, "*any vocab"]:
        size = self._network.vocab_size
        return to_simplex(one_hot(checked_tokens(tokens, size), size), self.noise_scale)

    def round(self, x_0: Float[ArrayLike, "*any vocab"]) -> Int[Array, "*any"]:
        return as_array("x_0", x_0, self._network.vocab_size).argmax(axis=-1)

    def denoise(
        self, context: Any, x_t: Any, time: Any, previous: Any = None
    ) -> Float[Array, "batch block vocab"]:
        network, x_t, time = self._network, as_array("x_t", x_t), checked_time(time)
        shape = () if context is None else as_array("The context", context).shape
        if not (
            (len(shape), x_t.ndim) == (2, 3)
            and shape[:1] == time.shape == x_t.shape[:1]
            and x_t.shape[2] == network.vocab_size
        ):
            raise InputError(
                f"denoise takes shapes [b, c], [b, B, {network.vocab_size}] and [b], "
                f"not {shape}, {x_t.shape} and {time.shape}."
            )
        if not 0 < shape[1] <= (window := network.model.max_length) - x_t.shape[1]:
            raise InputError(
                f"The context can't be empty, and with the block must fit in {window}."
            )
        context = Context(checked_tokens(context, network.vocab_size), jnp.full(shape[0], shape[1]))
        previous = checked_previous(previous, x_t, network.diffusion.self_conditioning)
        feedback = None if previous is None else network.feedback(previous)
        return denoise(network, context, None, x_t, time[:, None], feedback)
