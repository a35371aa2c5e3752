"""The one place that knows about devices and hosts.

On one host, work runs under `jax.pmap`. With several, or with sharded weights, the same functions
run under `jit` on a mesh. Every process then makes the same calls, and gets the same results.

Batches are filled out with all-zero rows until they divide among the devices, so such a row must
mean "nothing here".
"""

import contextlib
import functools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ssd_jax._config import TrainConfig
from ssd_jax._errors import InputError

Tree = TypeVar("Tree")
_AXIS = "devices"
_BATCHES_AHEAD = 2
_SECONDS_TO_LEAVE = 60  # that a process which has failed waits for the others


def join(coordinator: str | None, process_count: int | None, index: int | None) -> None:
    """Joins the other processes. With no `coordinator`, JAX asks the TPU pod or the scheduler."""
    is_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    # It would swallow SIGTERM until a training step asks for it, which may be hours away, or never.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        process_count,
        index,
        cluster_detection_method="deactivate" if coordinator else None,
        coordinator_bind_address=coordinator if is_loopback else None,  # else on every interface
        shutdown_timeout_seconds=_SECONDS_TO_LEAVE,
    )


def use_virtual_devices(count: int) -> None:
    """Before JAX has looked for its devices."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def is_alone() -> bool:
    return jax.process_count() == 1


def process_index() -> int:
    return jax.process_index()


def is_first() -> bool:
    """Whether this is the process that writes and reports."""
    return jax.process_index() == 0


def describe() -> str:
    processes = "" if is_alone() else f" in {jax.process_count()} processes"
    return f"{jax.device_count()} × {jax.local_devices()[0].device_kind}{processes}"


def from_each_process(value: Any) -> list[Any]:
    """Every process's own `value`, which is small and fits JSON."""
    if is_alone():
        return [value]
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = multihost_utils.process_allgather(np.int32(len(own))).max()
    padded = np.pad(own, (0, longest - len(own)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A mistake found by one process is raised by all, or the others would wait for it."""
    try:
        yield
    except (InputError, OSError) as error:
        from_each_process(str(error))
        raise
    for message in filter(None, from_each_process(None)):
        raise InputError(message)


def vote(yes: bool) -> Any:
    """Whether any process says yes. It is queued on the devices, and reading it waits for them."""
    own = np.full(jax.local_device_count(), yes, np.int32)
    return _largest()(jax.make_array_from_process_local_data(_sharding(_AXIS), own))


@functools.cache
def _largest() -> Callable[[jax.Array], jax.Array]:
    return jax.jit(jax.numpy.max, out_shardings=_sharding())


def _sharding(*axes: str | None) -> NamedSharding:
    # In order of process, so that each one's rows of a batch are a slice.
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(*axes))


def _put(tree: Tree, shardings: Any) -> Tree:
    if is_alone():
        return jax.device_put(tree, shardings)

    def put(array: Any, sharding: NamedSharding) -> jax.Array:
        # device_put would send each array round, to check that all the hosts have the same.
        whole = np.asarray(array, jax.numpy.result_type(array))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return jax.tree.map(put, tree, jax.tree.broadcast(shardings, tree))


def replicate(tree: Tree) -> Tree:
    """Puts a copy on each device once, which would otherwise happen at every call."""
    return _put(tree, _sharding())


def to_host(tree: Tree) -> Tree:
    """Whole arrays on every host. Shards are gathered an array at a time, to spare the devices."""

    def whole(array: Any) -> Any:
        if array.is_fully_addressable or array.is_fully_replicated:
            return array
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.device_get(jax.tree.map(whole, tree))


def _own_rows(count: int, pieces: int) -> slice:
    share = math.ceil(count / (jax.device_count() * pieces)) * pieces * jax.local_device_count()
    return slice(share * jax.process_index(), share * (jax.process_index() + 1))


def _lay_out(own_rows: Tree, count: int, *pieces: int) -> Tree:
    """This host's part of `count` rows -> [devices, *pieces, rows per piece, ...]"""
    part = _own_rows(count, math.prod(pieces))

    def lay_out(array: np.ndarray) -> jax.Array:
        filler = np.zeros((part.stop - part.start - len(array), *array.shape[1:]), array.dtype)
        shape = jax.local_device_count(), *pieces, -1, *array.shape[1:]
        local = np.concatenate([array, filler]).reshape(shape)
        return jax.make_array_from_process_local_data(_sharding(_AXIS), local)

    return jax.tree.map(lay_out, own_rows)


def _split(rows: Tree, *pieces: int) -> Tree:
    count = len(jax.tree.leaves(rows)[0])
    part = _own_rows(count, math.prod(pieces))
    return _lay_out(jax.tree.map(lambda x: x[part], rows), count, *pieces)


def _summed(tree: Tree) -> Tree:
    """XLA copies every array even to sum over one device."""
    return jax.lax.psum(tree, _AXIS) if jax.lax.axis_size(_AXIS) > 1 else tree


def _on_mesh(function: Callable[[Any, Any], Tree]) -> Callable[[Any, Any], Tree]:
    """Each device gets all of the first argument and its own rows, and gives the same result."""
    return jax.shard_map(
        lambda shared, rows: function(shared, jax.tree.map(lambda x: x[0], rows)),
        mesh=_sharding().mesh,
        in_specs=(PartitionSpec(), PartitionSpec(_AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,  # or jax.grad would sum over the devices by itself, for each piece
    )


def map_rows(function: Callable[..., Tree]) -> Callable[[tuple, Any], Tree]:
    """Spreads `function(*shared, rows)`, which gives results for each row, on the host."""

    def on_device(shared: tuple, rows: Any) -> Tree:
        return function(*shared, rows)

    mapped: Callable[[Any, Any], Tree]
    if is_alone():
        mapped = jax.pmap(on_device, _AXIS, in_axes=(None, 0))
    else:
        mapped = jax.jit(_on_mesh(lambda *given: jax.lax.all_gather(on_device(*given), _AXIS)))

    def run(shared: tuple, rows: Any) -> Tree:
        results, count = jax.device_get(mapped(shared, _split(rows))), len(jax.tree.leaves(rows)[0])
        return jax.tree.map(lambda x: np.concatenate(x)[:count], results)

    return run


class Layout(NamedTuple):
    """How a run's batches and state lie on the devices."""

    batch_size: int
    pieces: int = 1  # that each device takes its rows in
    is_sharded: bool = False

    @classmethod
    def of(cls, train: TrainConfig) -> "Layout":
        rows = math.ceil(train.batch_size / jax.device_count())
        pieces = max(train.accumulation, math.ceil(rows / (train.rows_at_once or rows)))
        return cls(train.batch_size, min(pieces, rows), train.shard_weights)

    @property
    def piece_rows(self) -> int:
        return math.ceil(self.batch_size / (jax.device_count() * self.pieces))

    @property
    def _uses_pmap(self) -> bool:
        return is_alone() and not self.is_sharded

    def shardings(self, state: Any) -> Any:
        """A sharded matrix is cut along its longest axis that divides among the devices."""

        def sharding(array: Any) -> NamedSharding:
            sizes = [size * (size % jax.device_count() == 0) for size in array.shape]
            if not self.is_sharded or len(sizes) < 2 or not any(sizes):
                return _sharding()
            return _sharding(*[None] * sizes.index(max(sizes)), _AXIS)

        return jax.tree.map(sharding, state)

    def place(self, state: Tree) -> Tree:
        return _put(state, self.shardings(state))

    def create(self, init: Callable[[Any], Tree], given: Any) -> Tree:
        """`init(given)`, made where it belongs."""
        shardings = self.shardings(jax.eval_shape(init, given))
        return jax.jit(init, out_shardings=shardings)(self.place(given))

    def prefetch(
        self, make_rows: Callable[[int, slice], Tree], steps: Iterable[int]
    ) -> Iterator[Tree]:
        """Yields each step's batch on the devices, from a thread that works ahead.

        `make_rows(step, part)` gives the part of the batch that this host's devices take.
        """
        part = _own_rows(self.batch_size, self.pieces)

        def prepare(step: int) -> Tree:
            return _lay_out(make_rows(step, part), self.batch_size, self.pieces)

        coming: deque[Future[Tree]] = deque()
        with ThreadPoolExecutor(1) as thread:
            for step in steps:
                coming.append(thread.submit(prepare, step))
                if len(coming) > _BATCHES_AHEAD:
                    yield coming.popleft().result()
            yield from (each.result() for each in coming)

    def sum_rows(self, function: Callable[[Any, Any], Tree]) -> Callable[[Any, Any], Tree]:
        """Spreads `function(shared, rows)`, a sum over [pieces, rows, ...]."""

        def summed(shared: Any, rows: Any) -> Tree:
            return _summed(function(shared, rows))

        mapped: Callable[[Any, Any], Tree]
        if self._uses_pmap:
            mapped = jax.pmap(summed, _AXIS, in_axes=(None, 0), out_axes=None)
        else:
            mapped = jax.jit(_on_mesh(summed))

        def run(shared: Any, rows: Any) -> Tree:
            count = len(jax.tree.leaves(rows)[0])
            pieces = math.ceil(count / (self.piece_rows * jax.device_count()))
            return jax.device_get(mapped(shared, _split(rows, pieces)))

        return run

    def train_step(
        self, compute: Callable[[Any, Any], Any], apply: Callable[[Any, Any], Any]
    ) -> Any:
        """Joins the halves of a training step, summing `compute` over devices.

        It takes rows from `prefetch`, and consumes the state. Sharded weights are gathered once
        for all the pieces. The optimizer's state never is.
        """

        def summed(state: Any, rows: Any) -> Any:
            return _summed(compute(state, rows))

        def step_on_device(state: Any, rows: Any) -> Any:
            return apply(state, summed(state, rows))

        def laid_out(tree: Tree) -> Tree:
            return jax.lax.with_sharding_constraint(tree, self.shardings(tree))

        def step_on_mesh(state: Any, rows: Any) -> Any:
            return laid_out(apply(state, laid_out(_on_mesh(summed)(state, rows))))

        if not self._uses_pmap:
            return jax.jit(step_on_mesh, donate_argnums=0)
        return jax.pmap(step_on_device, _AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)

    def abstract(self, state: Any, row: Any) -> tuple[Any, Any]:
        """The step's arguments as shapes alone, given those of the state and of one row."""

        def like(array: Any, sharding: NamedSharding, *leading: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype, sharding=sharding)

        leading = jax.device_count(), self.pieces, self.piece_rows
        rows = jax.tree.map(lambda x: like(x, _sharding(_AXIS), *leading), row)
        return jax.tree.map(like, state, self.shardings(state)), rows
