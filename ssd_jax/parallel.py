"""The one place that knows about devices: everything runs under `jax.pmap`, on all local ones.

Callers hold whole batches and one copy of the weights. Batches are filled out with all-zero rows
until they divide among the devices, so such a row must mean "nothing here".
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")
_AXIS = "devices"


def describe() -> str:
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"


def replicate(tree: Tree) -> Tree:
    """Puts a copy on each device once, which `pmap` would otherwise do at every call."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.device_put(tree, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))


def _split(rows: Tree, *pieces: int) -> Tree:
    """[rows, ...] -> [devices, *pieces, rows per piece, ...]"""
    leading = (jax.local_device_count(), *pieces)

    def split(array: np.ndarray) -> np.ndarray:
        filler = np.zeros((-len(array) % np.prod(leading), *array.shape[1:]), array.dtype)
        return np.concatenate([array, filler]).reshape(*leading, -1, *array.shape[1:])

    return jax.tree.map(split, rows)


def map_rows(function: Callable[..., jax.Array]) -> Callable[[tuple, Any], np.ndarray]:
    """Spreads `function(*shared, rows)`, which gives a result for each row."""
    mapped = jax.pmap(lambda shared, rows: function(*shared, rows), _AXIS, in_axes=(None, 0))

    def run(shared: tuple, rows: Any) -> np.ndarray:
        results = np.concatenate(np.asarray(mapped(shared, _split(rows))))
        return results[: len(jax.tree.leaves(rows)[0])]

    return run


def sum_rows(function: Callable[[Any, Any], Tree], pieces: int) -> Callable[[Any, Any], Tree]:
    """Spreads `function(shared, rows)`, which gives a sum over [pieces, rows, ...]."""

    def summed(shared: Any, rows: Any) -> Tree:
        return jax.lax.psum(function(shared, rows), _AXIS)

    mapped = jax.pmap(summed, _AXIS, in_axes=(None, 0), out_axes=None)
    return lambda shared, rows: mapped(shared, _split(rows, pieces))


def train_step(
    compute: Callable[[Any, Any], Any], apply: Callable[[Any, Any], Tree], pieces: int
) -> Callable[[Any, Any], Tree]:
    """Joins the halves of a training step, summing `compute` over devices. Consumes the state."""

    def step(state: Any, rows: Any) -> Tree:
        return apply(state, jax.lax.psum(compute(state, rows), _AXIS))

    mapped = jax.pmap(step, _AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)
    return lambda state, rows: mapped(state, _split(rows, pieces))
