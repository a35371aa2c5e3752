"""A copy of a network that a CPU runs faster on a few positions, with the same results.

XLA repacks the right-hand matrix of a product at every call. With few positions, repacking the
weights costs as much as the arithmetic, so this copy stores them transposed, as the left-hand one.
"""

import weakref
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from ssd_jax.utils import backend

_FEW_POSITIONS = 32  # over all of a device's rows
_MOST_WEIGHTS = 2**28  # of a network that is worth keeping twice

_transposes: dict[int, Array] = {}  # by the id of a kernel, for as long as that kernel lives


def for_few_positions(network: Any, positions: int) -> Any:
    """Returns the copy, or the network itself where a copy would be no faster."""
    weights = jax.tree.leaves(network)
    is_small = positions <= _FEW_POSITIONS and sum(x.size for x in weights) <= _MOST_WEIGHTS
    if not (
        is_small and backend.platform() == "cpu" and all(x.dtype == "float32" for x in weights)
    ):
        return network
    copy = nnx.clone(network)
    for _, module in list(nnx.iter_modules(copy.transformer)):
        for name, child in list(nnx.iter_children(module)):
            if isinstance(child, nnx.Linear):
                setattr(module, str(name), _TransposedLinear(child))
    return copy


class _TransposedLinear(nnx.Module):
    def __init__(self, linear: nnx.Linear) -> None:
        self.rows, self.bias = nnx.Param(_transposed(linear.kernel.get_value())), linear.bias

    def __call__(self, x: Float[Array, "length inputs"]) -> Float[Array, "length outputs"]:
        keep = jax.lax.optimization_barrier  # or XLA would swap the operands back
        y = keep(self.rows[...] @ keep(x.T)).T
        return y if self.bias is None else y + self.bias[...][None]


def _transposed(kernel: Float[Array, "inputs outputs"]) -> Float[Array, "outputs inputs"]:
    """Transposing takes longer than writing a sample, so later requests reuse the result."""
    if isinstance(kernel, jax.core.Tracer):
        return kernel.T
    if (key := id(kernel)) not in _transposes:
        _transposes[key] = kernel.T
        weakref.finalize(kernel, _transposes.pop, key)
    return _transposes[key]
