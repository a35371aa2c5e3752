"""Diffusion-LM's variational lower bound on a text's log-probability (Li et al. 2022, section 4).

It bounds the model that takes DDPM's step through every level, with no clamping and no
self-conditioning, and draws each word from the network's logits at level 0. The encoder is
q(x_t | words) = N(√ᾱ_t·embeddings, 1 - ᾱ_t), which gives a far tighter bound than one with the
training loss's jitter on x_0.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from ssd_jax.families.embedding.network import Denoiser, Prediction
from ssd_jax.families.embedding.schedule import alpha_bars
from ssd_jax.families.transitions import add_noise
from ssd_jax.protocols import Example

_LEVELS_DRAWN = 32


class VariationalBound(struct.PyTreeNode):
    network: Denoiser

    def __call__(self, example: Example, key: PRNGKeyArray) -> Float[Array, ""]:
        """An unbiased estimate of the bound, over the whole row with its end and its padding."""
        network, signal = self.network, alpha_bars(self.network.config)
        words = network.embeddings.padded(example.tokens, example.length)
        x_0 = network.embeddings.table[words]
        level_key, noise_key = jax.random.split(key)

        def predict(t: Int[Array, ""], key: PRNGKeyArray) -> Prediction:
            x_t = add_noise(x_0, jax.random.normal(key, x_0.shape), jnp.asarray(signal)[t])
            return network(x_t, t, jnp.zeros_like(x_t))

        levels, weights = _draw_levels(signal, network.config.size, level_key)
        keys = jax.random.split(noise_key, 1 + len(levels))
        predicted = jax.vmap(predict)(jnp.append(0, levels), keys)
        rounding = cross_entropy(predicted.logits[0], words).sum()
        denoising = weights @ ((predicted.x_0[1:] - x_0[None]) ** 2).sum(axis=(1, 2))
        prior = (signal[-1] * (x_0**2 - 1) - np.log1p(-signal[-1])).sum() / 2
        return -(rounding + denoising + prior)


def _draw_levels(
    signal: Float[np.ndarray, " T"], size: int, key: PRNGKeyArray
) -> tuple[Int[Array, " drawn"], Float[Array, " drawn"]]:
    """Draws levels by stratified importance sampling, each with its squared error's weight.

    Level t's KL divergence is ½(SNR_{t-1} - SNR_t)·‖x_0 - x̂_0‖² (Kingma et al. 2021, eq. 13).
    """
    snr = signal / (1 - signal)
    # The error is large only while the noise hides a word, which ends near an SNR of 10 / size.
    chances = -np.diff(np.log1p(size * snr) / 4 + size * snr / (10 + size * snr) * 4)
    chances = np.maximum(chances, 1e-12) / chances.sum()
    marks = (jnp.arange(_LEVELS_DRAWN) + jax.random.uniform(key)) / _LEVELS_DRAWN
    drawn = jnp.searchsorted(np.cumsum(chances)[:-1], marks, side="right")
    return drawn + 1, jnp.asarray(-np.diff(snr) / 2 / chances / _LEVELS_DRAWN)[drawn]
