"""The numbers of `jax.random.normal`, drawn about four times as fast on a CPU.

There JAX runs the rounds of its generator, Threefry, as a loop, and each turn passes over the
whole array several times. With the rounds written out, XLA fuses the draw into a single pass.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from ssd_jax.utils import backend

# Threefry-2x32 with 20 rounds (Salmon et al., 2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_BITS_OF_ONE = np.float32(1).view(np.uint32)
_ABOVE_MINUS_ONE = np.nextafter(np.float32(-1), np.float32(0))


def standard_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Returns `jax.random.normal(key, shape, float32)`."""
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if backend.platform() != "cpu" or not is_usual or math.prod(shape) >= 2**32:
        return jax.random.normal(key, shape, jnp.float32)
    return _fused_normal(key, shape)


@jax.jit(static_argnums=1)
def _fused_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    mantissas = _threefry(jax.random.key_data(key), counters) >> 9
    uniform = jax.lax.bitcast_convert_type(mantissas | _BITS_OF_ONE, jnp.float32) - 1
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform + _ABOVE_MINUS_ONE)


def _threefry(key: UInt32[Array, " 2"], counters: UInt32[Array, "*any"]) -> UInt32[Array, "*any"]:
    words = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    high, low = words[0], counters + words[1]
    for group in range(5):
        for distance in _ROTATIONS[group % 2]:
            high = high + low
            low = (low << distance | low >> 32 - distance) ^ high
        high, low = high + words[(group + 1) % 3], low + words[(group + 2) % 3] + (group + 1)
    return high ^ low
