"""Cross-entropy that, where memory matters, holds only a slice of the logits at a time."""

import functools
from typing import Any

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
    if count == 1:
        logits = project(hidden, table.T, dtype) + bias[None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    own = jax.vmap(project, (0, 0, None))(hidden, table[targets], dtype) + bias[targets]
    # Slices are computed twice, which pays only if the logits would outweigh the layers' states.
    if not config.remat and len(table) <= _KEPT_BY_A_LAYER * config.layers * config.width:
        return _log_mass(dtype, hidden, table, bias) - own

    filler = -len(table) % (count * 128)  # matrix units work in tiles
    tables = jnp.pad(table, ((0, filler), (0, 0))).reshape(count, -1, table.shape[1])
    biases = jnp.pad(bias, (0, filler), constant_values=-1e30).reshape(count, -1)

    @jax.checkpoint  # or the backward pass would keep every slice
    def of_slice(part: tuple[Array, Array]) -> Float[Array, " n"]:
        return jax.nn.logsumexp(project(hidden, part[0].T, dtype) + part[1][None], axis=1)

    return jax.nn.logsumexp(jax.lax.map(of_slice, (tables, biases)), axis=0) - own


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_mass(dtype: str, hidden: Array, table: Array, bias: Array) -> Float[Array, " n"]:
    return jax.nn.logsumexp(project(hidden, table.T, dtype) + bias[None], axis=1)


@_log_mass.defjvp
def _log_mass_and_tangent(dtype: str, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    """Scales the narrow arrays, so that the backward pass makes none of the logits' size."""
    (hidden, table, bias), (of_hidden, of_table, of_bias) = inputs, tangents
    logits = project(hidden, table.T, dtype) + bias[None]
    weights = jnp.exp(logits - (best := logits.max(axis=1))[:, None])
    change = project(weights, table, dtype) * of_hidden + project(weights, of_table, dtype) * hidden
    total = weights.sum(axis=1)
    return best + jnp.log(total), (change.sum(axis=1) + project(weights, of_bias, dtype)) / total
