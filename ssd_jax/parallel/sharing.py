"""Shares out work on whole matrices, such as Muon's, which every device would otherwise repeat."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from ssd_jax.parallel.arrays import AXIS, Tree, mesh_sharding

OfMatrix = Callable[[Float[Array, "rows columns"]], Float[Array, "rows columns"]]
_LEAST_SHARE_BUSY = 1 / 4  # of the devices; with fewer matrices, padding costs more than it saves


def _in_turns(function: OfMatrix, matrices: Tree, turn: Callable[[list[Array]], Array]) -> Tree:
    """Maps over the matrices. A `turn` takes one of the same shape for each device."""
    (leaves, tree), count = jax.tree.flatten(matrices), jax.device_count()
    alike = defaultdict(list)
    results: dict[int, Array] = {}
    for number, leaf in enumerate(leaves):
        alike[leaf.shape].append(number)
    for numbers in alike.values():
        for start in range(0, len(numbers), count):
            taken = [leaves[number] for number in numbers[start : start + count]]
            done: Any = map(function, taken)
            if len(taken) > max(count * _LEAST_SHARE_BUSY, 1):
                done = turn(taken + [jnp.zeros_like(taken[0])] * (count - len(taken)))
            results |= zip(numbers[start : start + len(taken)], done, strict=False)
    return jax.tree.unflatten(tree, [results[number] for number in range(len(leaves))])


def share_under_pmap(function: OfMatrix, matrices: Tree) -> Tree:
    def turn(each: list[Array]) -> Array:
        own = jax.lax.select_n(jax.lax.axis_index(AXIS), *each)
        return jax.lax.all_gather(function(own), AXIS)

    return _in_turns(function, matrices, turn)


def share_on_mesh(
    sharding_of: Callable[[Array], NamedSharding], function: OfMatrix, matrices: Tree
) -> Tree:
    def turn(each: list[Array]) -> Array:
        spec = sharding_of(each[0]).spec
        split = 1 + tuple(spec).index(AXIS) if AXIS in spec else None

        def on_device(parts: Array) -> Array:
            if split is None:
                return jax.lax.all_gather(function(parts[jax.lax.axis_index(AXIS)]), AXIS)
            own = jax.lax.all_to_all(parts, AXIS, 0, split, tiled=True)
            return jax.lax.all_to_all(function(own[0])[None], AXIS, split, 0, tiled=True)

        stacked, mesh = PartitionSpec(None, *spec), mesh_sharding().mesh
        mapped = jax.shard_map(
            on_device, mesh=mesh, in_specs=stacked, out_specs=stacked, check_vma=False
        )
        return mapped(jnp.stack(each))

    return _in_turns(function, matrices, turn)
