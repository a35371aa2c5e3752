"""Attention's forward pass as one cuDNN kernel. Its mask is a 16-bit bias for each head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ssd_jax.utils import backend

_MULTIPLE = 8  # cuDNN wants the rows of its bias aligned


def can_fuse(queries: Float[Array, "heads length head_width"]) -> bool:
    """Whether cuDNN's kernel applies: bfloat16, a supported head width, and Ampere or later."""
    device, head_width = jax.local_devices()[0], queries.shape[-1]
    return (
        queries.dtype == jnp.bfloat16
        and not backend.is_planned()  # cuDNN builds its kernels on the device
        and head_width % 8 == 0
        and head_width <= 128
        and "cuda" in device.client.platform_version.lower()
        and float(device.compute_capability) >= 8
    )


@jax.custom_vjp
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


def _backward(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    """Recomputes the scores with XLA's own kernels.

    JAX 0.10 would have cuDNN compute a gradient of the mask too, for every row and head, and its
    rule for that kernel under `vmap(grad(...))`, as guides have it, has a reported fault.
    """
    *arrays, mask = inputs

    def attend(*arrays: Array) -> Array:
        swapped = (x.swapaxes(0, 1) for x in arrays)
        return jax.nn.dot_product_attention(*swapped, mask=mask[None]).swapaxes(0, 1)  # type: ignore[call-overload]

    return *jax.vjp(attend, *arrays)[1](cotangent), None


fused_attention.defvjp(lambda *inputs: (fused_attention(*inputs), inputs), _backward)
