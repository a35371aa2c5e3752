"""The one place that knows about devices: everything runs under `jax.pmap`, on all local ones.

Callers hold whole batches and one copy of the weights. Batches are filled out with all-zero rows
until they divide among the devices, so such a row must mean "nothing here".
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")
_AXIS = "devices"
_BATCHES_AHEAD = 2


def describe() -> str:
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"


def _sharding(*axes: str) -> jax.sharding.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))


def replicate(tree: Tree) -> Tree:
    """Puts a copy on each device once, which `pmap` would otherwise do at every call."""
    return jax.device_put(tree, _sharding())


def _split(rows: Tree, *pieces: int) -> Tree:
    """[rows, ...] -> [devices, *pieces, rows per piece, ...]"""
    leading = (jax.local_device_count(), *pieces)

    def split(array: np.ndarray) -> np.ndarray:
        filler = np.zeros((-len(array) % np.prod(leading), *array.shape[1:]), array.dtype)
        return np.concatenate([array, filler]).reshape(*leading, -1, *array.shape[1:])

    return jax.tree.map(split, rows)


def _summed(tree: Tree) -> Tree:
    """XLA copies every array even to sum over one device."""
    return jax.lax.psum(tree, _AXIS) if jax.lax.axis_size(_AXIS) > 1 else tree


def map_rows(function: Callable[..., Tree]) -> Callable[[tuple, Any], Tree]:
    """Spreads `function(*shared, rows)`, which gives results for each row, on the host."""
    mapped = jax.pmap(lambda shared, rows: function(*shared, rows), _AXIS, in_axes=(None, 0))

    def run(shared: tuple, rows: Any) -> Tree:
        results, count = jax.device_get(mapped(shared, _split(rows))), len(jax.tree.leaves(rows)[0])
        return jax.tree.map(lambda x: np.concatenate(x)[:count], results)

    return run


def sum_rows(function: Callable[[Any, Any], Tree], pieces: int) -> Callable[[Any, Any], Tree]:
    """Spreads `function(shared, rows)`, which gives a sum over [pieces, rows, ...]."""
    mapped = jax.pmap(
        lambda *given: _summed(function(*given)), _AXIS, in_axes=(None, 0), out_axes=None
    )
    return lambda shared, rows: mapped(shared, _split(rows, pieces))


def prefetch(
    make_rows: Callable[[int], Tree], numbers: Iterable[int], pieces: int
) -> Iterator[tuple[Tree, Tree]]:
    """Yields each batch, and the same laid out on the devices, from a thread that works ahead."""

    def prepare(number: int) -> tuple[Tree, Tree]:
        rows = make_rows(number)
        return rows, jax.device_put(_split(rows, pieces), _sharding(_AXIS))

    coming: deque[Future[tuple[Tree, Tree]]] = deque()
    with ThreadPoolExecutor(1) as thread:
        for number in numbers:
            coming.append(thread.submit(prepare, number))
            if len(coming) > _BATCHES_AHEAD:
                yield coming.popleft().result()
        yield from (each.result() for each in coming)


def train_step(
    compute: Callable[[Any, Any], Any], apply: Callable[[Any, Any], Tree]
) -> Callable[[Any, Any], Tree]:
    """Joins the halves of a training step, summing `compute` over devices.

    It takes rows from `prefetch`, and consumes the state.
    """

    def step(state: Any, rows: Any) -> Tree:
        return apply(state, _summed(compute(state, rows)))

    return jax.pmap(step, _AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)
