"""Moves arrays between hosts and devices, and maps a function over rows on all devices."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ssd_jax.parallel.processes import is_alone
from ssd_jax.utils import backend

Tree = TypeVar("Tree")
AXIS = "devices"
_WHOLE = PartitionSpec()


def vote(yes: bool) -> Any:
    """Returns whether any process passed true, as a device array that blocks only when read."""
    own = np.full(jax.local_device_count(), yes, np.int32)
    return _largest()(jax.make_array_from_process_local_data(mesh_sharding(AXIS), own))


@functools.cache
def _largest() -> Callable[[jax.Array], jax.Array]:
    return jax.jit(jax.numpy.max, out_shardings=mesh_sharding())


def mesh_sharding(*axes: str | None) -> NamedSharding:
    """A sharding on the one-axis mesh of all devices. With no `axes`, it replicates."""
    # In order of process, so that each one's rows of a batch are a slice.
    devices = sorted(backend.devices(), key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(*axes))


def put(tree: Tree, shardings: Any) -> Tree:
    """Like `jax.device_put`, for arrays that are in place, or of which every host has a copy."""
    if is_alone():
        return jax.device_put(tree, shardings)

    def one(array: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(array, jax.Array) and array.sharding == sharding:
            return array
        # device_put would send each array to every host, to check that the copies are equal.
        whole = np.asarray(array, jax.numpy.result_type(array))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return jax.tree.map(one, tree, jax.tree.broadcast(shardings, tree))


def replicate(tree: Tree) -> Tree:
    """Copies the arrays to every device, so that later calls don't each copy them."""
    leaves, structure = jax.tree.flatten(tree)  # once, since a network takes long to flatten
    return jax.tree.unflatten(structure, put(leaves, mesh_sharding()))


def to_host(tree: Tree) -> Tree:
    """Copies whole arrays to every host, gathering one at a time to save device memory."""

    def whole(array: Any) -> Any:
        return multihost_utils.process_allgather(array, True) if spans_processes(array) else array

    return jax.device_get(jax.tree.map(whole, tree))


def spans_processes(array: Any) -> bool:
    """Whether other processes hold parts of the array that this one lacks."""
    is_on_devices = isinstance(array, jax.Array)
    return is_on_devices and not (array.is_fully_addressable or array.is_fully_replicated)


def own_shards(array: Any) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Copies the parts that this process holds to the host, one at a time, each with its index."""
    if isinstance(array, jax.Array) and not array.is_fully_replicated:
        yield from ((shard.index, np.asarray(shard.data)) for shard in array.addressable_shards)
    else:
        yield (slice(None),) * np.ndim(array), np.asarray(array)


def host_slice(count: int, microbatches: int) -> slice:
    """Which of a batch's `count` rows this host's devices take."""
    per_device = math.ceil(count / (jax.device_count() * microbatches)) * microbatches
    share = per_device * jax.local_device_count()
    return slice(share * jax.process_index(), share * (jax.process_index() + 1))


def lay_out(own_rows: Tree, count: int, *microbatches: int) -> Tree:
    """Pads this host's share of `count` rows, and shards it as [devices, *microbatches, rows]."""
    part = host_slice(count, math.prod(microbatches))

    def one(array: np.ndarray) -> jax.Array:
        filler = np.zeros((part.stop - part.start - len(array), *array.shape[1:]), array.dtype)
        shape = jax.local_device_count(), *microbatches, -1, *array.shape[1:]
        local = np.concatenate([array, filler]).reshape(shape)
        return jax.make_array_from_process_local_data(mesh_sharding(AXIS), local)

    return jax.tree.map(one, own_rows)


def split_rows(rows: Tree, *microbatches: int) -> Tree:
    """Like `lay_out`, given the whole batch."""
    count = min(map(len, jax.tree.leaves(rows)), default=1)
    part = host_slice(count, math.prod(microbatches))
    return lay_out(jax.tree.map(lambda x: x[part], rows), count, *microbatches)


def sum_over_devices(tree: Tree) -> Tree:
    """A `psum`, which is skipped on one device, where XLA would still copy every array."""
    return jax.lax.psum(tree, AXIS) if jax.lax.axis_size(AXIS) > 1 else tree


def on_mesh(
    function: Callable[[Any, Any], Tree], shared_specs: Any = _WHOLE, result_specs: Any = _WHOLE
) -> Callable[[Any, Any], Tree]:
    """Maps `function(shared, own_rows)` over the mesh. By default, all must give one result."""
    return jax.shard_map(
        lambda shared, rows: function(shared, jax.tree.map(lambda x: x[0], rows)),
        mesh=mesh_sharding().mesh,
        in_specs=(shared_specs, PartitionSpec(AXIS)),
        out_specs=result_specs,
        check_vma=False,  # or jax.grad would sum over the devices by itself, for each microbatch
    )


def map_rows(function: Callable[..., Tree], in_place: bool = False) -> Callable[[tuple, Any], Tree]:
    """Runs `function(*shared, rows)` on each device's rows, as `split_rows` lays them out.

    With `in_place`, the result reuses the memory of the rows.
    """

    def on_device(shared: tuple, rows: Any) -> Tree:
        return function(*shared, rows)

    def as_a_shard(shared: tuple, rows: Any) -> Tree:
        return jax.tree.map(lambda x: x[None], on_device(shared, rows))

    donated = (1,) * in_place
    if is_alone():
        return jax.pmap(on_device, AXIS, in_axes=(None, 0), donate_argnums=donated)
    return jax.jit(on_mesh(as_a_shard, result_specs=PartitionSpec(AXIS)), donate_argnums=donated)


def join_rows(rows: Tree) -> Tree:
    """The inverse of `split_rows`, on the host, with any padding left at the end."""
    return jax.tree.map(np.concatenate, to_host(rows))


def take_rows(rows: Tree, indices: np.ndarray) -> Tree:
    """`rows[indices]`, for rows that are laid out on the devices."""
    return _on_rows(_taken)(split_rows(indices), rows)


def select_rows(is_first: np.ndarray, first: Tree, second: Tree) -> Tree:
    return _on_rows(_selected)(split_rows(is_first), first, second)


def _taken(indices: jax.Array, rows: jax.Array) -> jax.Array:
    return rows[*divmod(indices, rows.shape[1])]


def _selected(is_first: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return jax.numpy.where(jax.numpy.expand_dims(is_first, range(2, first.ndim)), first, second)


@functools.cache
def _on_rows(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Applies `function` to each array that has an entry for each row, and keeps the others."""

    def on_trees(each_row: jax.Array, *trees: Any) -> Any:
        def one(*arrays: jax.Array) -> jax.Array:
            has_rows = arrays[0].shape[:2] == each_row.shape
            return function(each_row, *arrays) if has_rows else arrays[0]

        return jax.tree.map(one, *trees)

    return jax.jit(on_trees, out_shardings=mesh_sharding(AXIS))
