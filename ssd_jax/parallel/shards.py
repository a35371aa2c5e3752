"""Weights that are divided among the devices (FSDP): how they are split, and gathered for use."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from ssd_jax.parallel.arrays import AXIS, Tree, mesh_sharding, on_mesh
from ssd_jax.utils.deferred import Deferred, is_deferred


def _split_axis(array: Any) -> int | None:
    """A matrix's longest axis that divides evenly. Vectors are too small to be worth splitting."""
    sizes = [size * (size % jax.device_count() == 0) for size in array.shape]
    return sizes.index(max(sizes)) if len(sizes) > 1 and any(sizes) else None


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def split_sharding(array: Any) -> NamedSharding:
    return mesh_sharding(*_spec(_split_axis(array)))


@functools.cache  # one function for an axis, since pytrees are compared by it
def _gather(axis: int) -> Callable[[Array], Array]:
    return functools.partial(jax.lax.all_gather, axis_name=AXIS, axis=axis, tiled=True)


def sum_with_shards(function: Callable[[Any, Any], Tree], shared: Any, rows: Any) -> Tree:
    """Sums `function(shared, own_rows)` over the devices. It gets each split array as `Deferred`.

    A `Deferred` in its result is the gradient of one. That is summed already, and it stays split.
    """
    arrays, given = jax.tree.flatten(shared)
    axes = [_split_axis(each) for each in arrays]
    kinds, structures = list(dict.fromkeys([None, *axes])), []

    def on_device(parts: list[Array], own_rows: Any) -> list[dict[int, Array]]:
        pairs = zip(parts, axes, strict=True)
        deferred = [x if axis is None else Deferred(x, _gather(axis)) for x, axis in pairs]
        result = function(jax.tree.unflatten(given, deferred), own_rows)
        leaves, tree = jax.tree.flatten(result, is_deferred)
        structures.append(tree)
        split = [x.fetch.keywords["axis"] if is_deferred(x) else None for x in leaves]
        summed = [x.part if is_deferred(x) else jax.lax.psum(x, AXIS) for x in leaves]
        # Grouped by axis, since shard_map must be told the layout before it sees the result.
        return [{n: x for n, x in enumerate(summed) if split[n] == kind} for kind in kinds]

    groups = on_mesh(on_device, list(map(_spec, axes)), list(map(_spec, kinds)))(arrays, rows)
    leaves = {number: x for group in groups for number, x in group.items()}
    return jax.tree.unflatten(structures[-1], [leaves[number] for number in sorted(leaves)])
