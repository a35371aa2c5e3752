"""Small layers, set up from a `ModelConfig`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def linear(
    config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = True
) -> nnx.Linear:
    return nnx.Linear(
        inputs, outputs, use_bias=bias, dtype=config.dtype, kernel_init=_KERNEL_INIT, rngs=rngs
    )


def layer_norm(config: ModelConfig, rngs: nnx.Rngs, size: int = 0) -> nnx.LayerNorm | nnx.RMSNorm:
    kind = nnx.RMSNorm if config.norm_kind == "rms" else nnx.LayerNorm
    return kind(size or config.width, epsilon=config.norm_epsilon, dtype=config.dtype, rngs=rngs)


def table(config: ModelConfig, rows: int, rngs: nnx.Rngs) -> nnx.Param:
    """Returns a randomly initialised embedding table with `rows` rows."""
    return nnx.Param(jax.random.normal(rngs.params(), (rows, config.width)) * config.width**-0.5)


def project(x: Float[Array, "*lead n"], matrix: Float[Array, " n *m"], dtype: str) -> Array:
    """Returns `x @ matrix`, with the operands cast to `dtype` and a float32 result."""
    return jnp.matmul(x.astype(dtype), matrix.astype(dtype), preferred_element_type=jnp.float32)


def times_rows(
    x: Float[Array, "few n"], rows: Float[Array, "m n"], dtype: str
) -> Float[Array, "few m"]:
    """Returns `x @ rows.T`, with `rows` as the left operand, which a CPU needn't repack."""
    keep = jax.lax.optimization_barrier  # or XLA would swap the operands back
    return keep(project(rows, keep(x.T), dtype)).T


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def dropout(x: Float[Array, "*any"], rate: float, key: PRNGKeyArray | None) -> Float[Array, "*any"]:
    """Applies dropout if given a key. `nnx.Dropout`'s own keys would repeat a mask under `jit`."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


# Under jit, one trace serves all the kernels of a shape. Every load traces them, for their shapes.
_KERNEL_INIT = jax.jit(
    nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), static_argnums=(1, 2)
)
