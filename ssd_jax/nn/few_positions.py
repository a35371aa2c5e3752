"""A copy of a Transformer that a CPU runs faster on a few positions, with the same results.

XLA repacks the right-hand matrix of a product at every call. With few positions, repacking the
weights costs as much as the arithmetic, so this copy stores them transposed, as the left-hand one.
"""

import weakref

import jax
from flax import nnx
from jaxtyping import Array, Float

from ssd_jax.nn.transformer import Transformer
from ssd_jax.utils import backend

FEW_POSITIONS = 32  # over all of a device's rows

_transposes: dict[int, Array] = {}  # by the id of a kernel, for as long as that kernel lives


def for_few_positions(transformer: Transformer) -> Transformer | None:
    """Returns the copy, or None where it would be no faster."""
    if backend.platform() != "cpu" or transformer.config.dtype != "float32":
        return None
    copy = nnx.clone(transformer)
    for _, module in list(nnx.iter_modules(copy)):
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
