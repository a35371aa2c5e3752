"""A copy of a network that a CPU runs faster on a few positions, with the same results.

XLA repacks the right-hand matrix of a product at every call. With few positions, repacking the
weights costs as much as the arithmetic, so this copy stores them transposed, as the left-hand one.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ssd_jax.nn.layers import times_rows
from ssd_jax.nn.transformer import Layer
from ssd_jax.utils import backend

_FEW_POSITIONS = 56  # over all of a device's rows
_TILE = 16  # positions, in whole multiples of which a product is a fifth quicker
_MOST_WEIGHTS = 2**28  # of a network that is worth keeping twice

_copies: dict[tuple, Any] = {}  # by the ids of a network's weights, for as long as those live


def for_few_positions(network: Any, positions: int, within: type[nnx.Module] = Layer) -> Any:
    """Returns the copy, or the network itself where a copy would be no faster.

    Only the linear maps `within` modules of that kind change. Making a copy takes longer than
    writing a sample, so later requests reuse it.
    """
    if positions > _FEW_POSITIONS:
        return network
    weights, structure = jax.tree.flatten(network)
    if not _is_worth_copying(weights):
        return network
    if (key := (structure, *map(id, weights))) in _copies:
        return _copies[key]
    copy = nnx.clone(network)
    for parent, name, linear in (linears := _linears(copy, within)):
        setattr(parent, name, _TransposedLinear(linear))
        weakref.finalize(linear.kernel.get_value(), _copies.pop, key, None)
    return _copies.setdefault(key, copy) if linears else network


def for_input_gradients(network: Any) -> Any:
    """A copy of a frozen network whose backward pass is quick too. Its caller keeps it."""
    if not _is_worth_copying(jax.tree.leaves(network)):
        return network
    copy = nnx.clone(network)
    for parent, name, linear in _linears(copy, Layer):
        setattr(parent, name, _TwoWayLinear(linear))
    return copy


def _is_worth_copying(weights: list[Array]) -> bool:
    return (
        backend.platform() == "cpu"
        and not any(isinstance(x, jax.core.Tracer) or x.dtype != "float32" for x in weights)
        and sum(x.size for x in weights) <= _MOST_WEIGHTS
    )


def _linears(network: Any, within: type[nnx.Module]) -> list[tuple[nnx.Module, str, nnx.Linear]]:
    """Each linear map, after its parent and its name there."""
    owners = [module for _, module in nnx.iter_modules(network) if isinstance(module, within)]
    return [
        (parent, str(name), child)
        for owner in owners
        for _, parent in nnx.iter_modules(owner)
        for name, child in nnx.iter_children(parent)
        if isinstance(child, nnx.Linear)
    ]


class _TransposedLinear(nnx.Module):
    def __init__(self, linear: nnx.Linear) -> None:
        with jax.ensure_compile_time_eval():  # since a copy outlives any trace
            rows = linear.kernel.get_value().T
        self.rows, self.bias = nnx.Param(rows), linear.bias

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        y = self.product(x.reshape(-1, x.shape[-1]))
        y = y if self.bias is None else y + self.bias[...][None]
        return y.reshape(*x.shape[:-1], -1)

    def product(self, x: Float[Array, "length inputs"]) -> Float[Array, "length outputs"]:
        return _product(x, self.rows[...])


class _TwoWayLinear(_TransposedLinear):
    """The backward pass multiplies by the transpose, for which the kernel is the quick layout."""

    def __init__(self, linear: nnx.Linear) -> None:
        super().__init__(linear)
        self.kernel = linear.kernel

    def product(self, x: Float[Array, "length inputs"]) -> Float[Array, "length outputs"]:
        return _frozen_product(x, self.rows[...], self.kernel[...])


def _product(x: Float[Array, "length n"], rows: Float[Array, "m n"]) -> Float[Array, "length m"]:
    room = -len(x) % _TILE
    filled = jnp.pad(x, ((0, room), (0, 0))) if 0 < 8 * room <= len(x) else x
    return times_rows(filled, rows, "float32")[: len(x)]


# Several texts at once have too many positions to gain, but the stored layout still suits them.
_product_of_texts = jax.custom_batching.custom_vmap(_product)
_product_of_texts.def_vmap(lambda _, __, x, rows: (x @ rows.mT, True))


@jax.custom_vjp
def _frozen_product(x: Array, rows: Array, kernel: Array) -> Float[Array, "length outputs"]:
    return _product_of_texts(x, rows)


_frozen_product.defvjp(
    lambda x, rows, kernel: (_product_of_texts(x, rows), kernel),
    lambda kernel, gradient: (_product_of_texts(gradient, kernel), None, None),
)
