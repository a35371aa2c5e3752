"""Attention as one cuDNN kernel. It takes its mask as a 16-bit bias for each head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_MULTIPLE = 8  # cuDNN's backward pass refuses odd lengths


def can_fuse(queries: Float[Array, "heads length head_width"]) -> bool:
    """Whether cuDNN's kernel applies: bfloat16, a supported head width, and Ampere or later."""
    device, head_width = jax.local_devices()[0], queries.shape[-1]
    return (
        queries.dtype == jnp.bfloat16
        and head_width % 8 == 0
        and head_width <= 128
        and "cuda" in device.client.platform_version.lower()
        and float(device.compute_capability) >= 8
    )


def fused_attention(
    queries: Float[Array, "heads wanted head_width"],
    keys: Float[Array, "kv_heads length head_width"],
    values: Float[Array, "kv_heads length head_width"],
    mask: Bool[Array, "wanted length"],
) -> Float[Array, "heads wanted head_width"]:
    heads, wanted, _ = queries.shape
    queries, keys, values = (
        jnp.pad(x, ((0, 0), (0, -x.shape[1] % _MULTIPLE), (0, 0))).swapaxes(0, 1)
        for x in (queries, keys, values)
    )
    mask = jnp.pad(mask, ((0, 0), (0, -mask.shape[1] % _MULTIPLE)))
    mask = jnp.pad(mask, ((0, -wanted % _MULTIPLE), (0, 0)), constant_values=True)  # no empty rows
    # Under vmap, JAX needs a mask for each head.
    mask = jnp.broadcast_to(mask, (heads, *mask.shape))
    mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask, implementation="cudnn")
    return mixed[:wanted].swapaxes(0, 1)
