"""The loss of masked diffusion, whose expectation bounds the negative log-likelihood from above.

MDLM masks each token with probability t, and weighs the cross-entropy by 1/t. Masking exactly k of
a block's n tokens, with k uniform on 1..n, and weighing by n/k has the same expectation and less
variance (Ou et al., arXiv 2406.03736).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.losses import custom_loss
from ssd_jax.families.masked.network import Denoiser
from ssd_jax.protocols import Example, LossInputs, WeightedSum

_GOLDEN = 0.618034  # its multiples spread the blocks of a row evenly over the noise levels


class Noised(NamedTuple):
    tokens: Int[Array, " length"]
    weights: Float[Array, " length"]  # of each position's cross-entropy
    time: Float[Array, " length"]  # the share of its block that is masked


def noised(
    network: Denoiser, example: Example, pads: bool, mark: Float[Array, ""], key: PRNGKeyArray
) -> Noised:
    """`mark` is uniform on [0, 1), and decides how many tokens of each block are masked.

    With `pads`, the end tokens that fill out the text's last block are part of it, as they are in
    sampling. Otherwise what follows the text isn't known, and stays masked.
    """
    size, places = network.block_size, jnp.arange(len(example.tokens))
    is_known = places < (-(-example.length // size) * size if pads else example.length)
    is_open = (is_known & example.loss_mask & (places > 0)).reshape(-1, size)
    count = is_open.sum(axis=1, keepdims=True)
    marks = (mark + _GOLDEN * jnp.arange(len(count))[:, None]) % 1
    masked = jnp.minimum(jnp.floor(marks * count) + 1, count)
    order = jnp.where(is_open, jax.random.uniform(key, is_open.shape), 2)
    is_masked = order.argsort(axis=1).argsort(axis=1) < masked
    time = jnp.broadcast_to(masked / jnp.maximum(count, 1), is_open.shape).ravel()
    tokens = jnp.where(is_masked.ravel() | ~is_known, network.mask_id, example.tokens)
    return Noised(tokens, jnp.where(is_masked.ravel(), 1 / time, 0), time)


class MaskedObjective:
    def __init__(self, config: Config) -> None:
        self.pads, self.custom_loss = not config.data.pack, custom_loss(config)

    def loss(
        self, network: Denoiser, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        mark_key, mask_key, dropout_key = jax.random.split(key, 3)
        tokens = example.tokens
        noisy = noised(network, example, self.pads, jax.random.uniform(mark_key), mask_key)
        hidden = network(tokens, noisy.tokens, dropout_key if training else None)
        losses = network.head.losses(hidden, network.output_rows, tokens)
        if self.custom_loss:
            inputs = LossInputs(losses, network.logits(hidden), tokens, noisy.time)
            losses = self.custom_loss(inputs)
        counted = ((jnp.arange(len(tokens)) < example.length) & example.loss_mask)[1:]
        return {"loss": WeightedSum(losses @ noisy.weights, counted.sum(dtype=jnp.float32))}


class MaskedBound(struct.PyTreeNode):
    network: Denoiser
    pads: bool = struct.field(pytree_node=False)

    def __call__(
        self, example: Example, mark: Float[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, ""]:
        network, noisy = self.network, noised(self.network, example, self.pads, mark, key)
        hidden = network(example.tokens, noisy.tokens)
        return -network.head.losses(hidden, network.output_rows, example.tokens) @ noisy.weights
