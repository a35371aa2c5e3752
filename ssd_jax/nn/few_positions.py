"""A copy of a network that a CPU runs faster on a few positions, with the same results.

XLA repacks the right-hand matrix of a product at every call. With few positions, repacking the
weights costs as much as the arithmetic, so this copy stores them transposed, as the left-hand one.
"""

import weakref
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from ssd_jax.nn.transformer import Layer
from ssd_jax.utils import backend

_FEW_POSITIONS = 32  # over all of a device's rows
_MOST_WEIGHTS = 2**28  # of a network that is worth keeping twice

_copies: dict[tuple, Any] = {}  # by the ids of a network's weights, for as long as those live


def for_few_positions(network: Any, positions: int) -> Any:
    """Returns the copy, or the network itself where a copy would be no faster.

    Making a copy takes longer than writing a sample, so later requests reuse it.
    """
    if positions > _FEW_POSITIONS or backend.platform() != "cpu":
        return network
    weights, structure = jax.tree.flatten(network)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in weights)
    is_small = sum(x.size for x in weights) <= _MOST_WEIGHTS
    if is_traced or not (is_small and all(x.dtype == "float32" for x in weights)):
        return network
    if (key := (structure, *map(id, weights))) in _copies:
        return _copies[key]
    copy = nnx.clone(network)
    layers = [module for _, module in nnx.iter_modules(copy) if isinstance(module, Layer)]
    for _, module in [each for layer in layers for each in nnx.iter_modules(layer)]:
        for name, child in list(nnx.iter_children(module)):
            if isinstance(child, nnx.Linear):
                setattr(module, str(name), _TransposedLinear(child))
                weakref.finalize(child.kernel.get_value(), _copies.pop, key, None)
    return _copies.setdefault(key, copy) if layers else network


class _TransposedLinear(nnx.Module):
    def __init__(self, linear: nnx.Linear) -> None:
        self.rows, self.bias = nnx.Param(linear.kernel.get_value().T), linear.bias

    def __call__(self, x: Float[Array, "length inputs"]) -> Float[Array, "length outputs"]:
        keep = jax.lax.optimization_barrier  # or XLA would swap the operands back
        y = keep(self.rows[...] @ keep(x.T)).T
        return y if self.bias is None else y + self.bias[...][None]
