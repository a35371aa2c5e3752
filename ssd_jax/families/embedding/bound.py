"""Diffusion-LM's variational lower bound on a text's log-probability (Li et al. 2022, section 4).

It bounds the model that takes DDPM's step through each level as far as the one at which noise no
longer hides a word, with no clamping and no self-conditioning, and there draws each word from the
network's logits. The encoder is q(x_t | words) = N(√ᾱ_t·embeddings, 1 - ᾱ_t), which gives a far
tighter bound than one with the training loss's jitter on x_0.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.embedding.schedule import alpha_bars
from ssd_jax.families.transitions import add_noise
from ssd_jax.protocols import Example

# The SNR times the embeddings' size, above which words are plain. Past it, a rare word's small
# error is multiplied by a huge SNR, and a few texts would decide the bound and its variance.
_CLEAR = 50.0
_SHARE_OF_ROUNDING = 0.1


class VariationalBound(struct.PyTreeNode):
    network: Denoiser

    def __call__(
        self, example: Example, mark: Float[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """An unbiased estimate from one level, over the row with its end and its padding.

        Level t's KL divergence is ½(SNR_{t-1} - SNR_t)·‖x_0 - x̂_0‖² (Kingma et al. 2021, eq. 13).
        """
        network, signal = self.network, alpha_bars(self.network.config)
        snr = signal / (1 - signal)
        lowest, chances = _chances(snr, network.config.size)
        drawn = jnp.searchsorted(np.cumsum(chances)[:-1], mark, side="right")
        t = lowest + drawn

        words = network.embeddings.padded(example.tokens, example.length)
        x_0 = network.embeddings.table[words]
        x_t = add_noise(x_0, jax.random.normal(key, x_0.shape), jnp.asarray(signal)[t])
        if example.positions is not None:  # as in training, the prompt of a pair gets no noise
            x_t = jnp.where(example.loss_mask[:, None], x_t, x_0)
        predicted = network(x_t, t, jnp.zeros_like(x_t))

        weight = jnp.asarray(-np.diff(snr, prepend=snr[0]) / 2)[t]
        denoising = weight * ((predicted.x_0 - x_0) ** 2).sum(axis=1)
        term = jnp.where(drawn == 0, cross_entropy(predicted.logits, words), denoising)
        prior = (signal[-1] * (x_0**2 - 1) - np.log1p(-signal[-1])).sum(axis=1) / 2
        return -(term / jnp.asarray(chances)[drawn] + prior).sum(where=example.loss_mask)


def _chances(snr: Float[np.ndarray, " T"], size: int) -> tuple[int, Float[np.ndarray, " levels"]]:
    """The level at which the words are drawn, and the chance of drawing each level from it up."""
    lowest = min(int((size * snr > _CLEAR).sum()), len(snr) - 2)
    # The divergence is spread about evenly over log SNR, and fades below an SNR of 1 / size.
    chances = np.maximum(-np.diff(np.log1p(size * snr[lowest:])), 1e-12)
    chances *= (1 - _SHARE_OF_ROUNDING) / chances.sum()
    return lowest, np.append(_SHARE_OF_ROUNDING, chances)
