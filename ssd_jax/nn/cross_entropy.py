"""Cross-entropy that, where memory matters, holds only a slice of the logits at a time."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.layers import project

_WIDEST_SLICE = 4096
_KEPT_BY_A_LAYER = 8  # times its width, for each token: it keeps about twice as many numbers


def cross_entropy(
    hidden: Float[Array, "n width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"],
    targets: Int[Array, " n"],
    config: ModelConfig,
) -> Float[Array, " n"]:
    """Returns the cross-entropy of each target under the logits `hidden @ table.T + bias`."""
    count, dtype = -(-len(table) // _WIDEST_SLICE), config.dtype
    # Slices are computed twice, which pays only if the logits would outweigh the layers' states.
    activations = 0 if config.remat else _KEPT_BY_A_LAYER * config.layers * config.width
    if count == 1 or len(table) <= activations:
        logits = project(hidden, table.T, dtype) + bias[None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    filler = -len(table) % (count * 128)  # matrix units work in tiles
    tables = jnp.pad(table, ((0, filler), (0, 0))).reshape(count, -1, table.shape[1])
    biases = jnp.pad(bias, (0, filler), constant_values=-1e30).reshape(count, -1)

    @jax.checkpoint  # or the backward pass would keep every slice
    def log_mass(part: tuple[Array, Array]) -> Float[Array, " n"]:
        return jax.nn.logsumexp(project(hidden, part[0].T, dtype) + part[1][None], axis=1)

    own = jax.vmap(project, (0, 0, None))(hidden, table[targets], dtype) + bias[targets]
    return jax.nn.logsumexp(jax.lax.map(log_mass, (tables, biases)), axis=0) - own
