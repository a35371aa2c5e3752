"""Spreads a training run's batches, state and steps over the devices."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from ssd_jax.config.sections import TrainConfig
from ssd_jax.parallel.arrays import (
    AXIS,
    Tree,
    host_slice,
    lay_out,
    mesh_sharding,
    on_mesh,
    put,
    split_rows,
    sum_over_devices,
)
from ssd_jax.parallel.processes import is_alone
from ssd_jax.parallel.shards import split_sharding, sum_with_shards
from ssd_jax.parallel.sharing import share_on_mesh, share_under_pmap
from ssd_jax.utils import backend

_BATCHES_AHEAD = 2


class DeviceLayout(NamedTuple):
    """How a run's batches and state are divided among the devices."""

    batch_size: int
    microbatches: int = 1  # for each device's rows of a batch
    is_sharded: bool = False

    @classmethod
    def of(cls, train: TrainConfig) -> "DeviceLayout":
        """Takes the fewest microbatches that `accumulation` and `rows_at_once` allow."""
        rows = math.ceil(train.batch_size / jax.device_count())
        microbatches = max(train.accumulation, math.ceil(rows / (train.rows_at_once or rows)))
        return cls(train.batch_size, min(microbatches, rows), train.shard_weights)

    @property
    def microbatch_rows(self) -> int:
        """The number of rows in one device's microbatch."""
        return math.ceil(self.batch_size / (jax.device_count() * self.microbatches))

    @property
    def _uses_pmap(self) -> bool:
        return is_alone() and not self.is_sharded and not backend.is_planned()

    def shardings(self, state: Any) -> Any:
        """Each array's sharding: replicated, or split on its longest axis that divides evenly."""
        return jax.tree.map(
            lambda x: split_sharding(x) if self.is_sharded else mesh_sharding(), state
        )

    def place(self, state: Tree) -> Tree:
        """Moves arrays from the host to the devices, with their `shardings`."""
        return put(state, self.shardings(state))

    def initializer(self, init: Callable[[Any], Tree], shapes: Tree) -> Callable[[Any], Tree]:
        """Compiles `init`, so that its result, of these `shapes`, is made on the right devices."""
        compiled = jax.jit(init, out_shardings=self.shardings(shapes))
        return lambda given: compiled(self.place(given))

    def prefetch(
        self, make_rows: Callable[[int, slice], Tree], steps: Iterable[int]
    ) -> Iterator[Tree]:
        """Yields each step's batch on the devices, from a thread that works ahead.

        `make_rows(step, part)` gives the part of the batch that this host's devices take.
        """
        part = host_slice(self.batch_size, self.microbatches)

        def prepare(step: int) -> Tree:
            return lay_out(make_rows(step, part), self.batch_size, self.microbatches)

        coming: deque[Future[Tree]] = deque()
        with ThreadPoolExecutor(1) as thread:
            for step in steps:
                coming.append(thread.submit(prepare, step))
                if len(coming) > _BATCHES_AHEAD:
                    yield coming.popleft().result()
            yield from (each.result() for each in coming)

    def sum_rows(self, function: Callable[[Any, Any], Tree]) -> Callable[[Any, Any], Tree]:
        """Runs `function(shared, microbatches)` on each device's rows, and sums the results."""

        mapped = self._compiled(self._summed(function))

        def run(shared: Any, rows: Any) -> Tree:
            count = len(jax.tree.leaves(rows)[0])
            microbatches = math.ceil(count / (self.microbatch_rows * jax.device_count()))
            return jax.device_get(mapped(shared, split_rows(rows, microbatches)))

        return run

    def train_step(self, compute: Callable[[Any, Any], Any], apply: Callable[..., Any]) -> Any:
        """Joins the halves of a training step, summing `compute` over devices.

        The step takes rows from `prefetch`, and donates the state's buffers. `compute` gets
        sharded weights as `Deferred`, to gather when it needs them. `apply` also gets a map that
        shares matrices among the devices.
        """
        summed = self._summed(compute)
        share: Any = share_under_pmap
        if not self._uses_pmap:
            share = functools.partial(share_on_mesh, self.shardings)

        def step(state: Any, rows: Any) -> Any:
            result = apply(state, summed(state, rows), share)
            if self._uses_pmap:
                return result
            return jax.lax.with_sharding_constraint(result, self.shardings(result))

        return self._compiled(step, donate_argnums=0)

    def _summed(self, function: Callable[[Any, Any], Tree]) -> Callable[[Any, Any], Tree]:
        def summed(shared: Any, rows: Any) -> Tree:
            return sum_over_devices(function(shared, rows))

        if self.is_sharded:
            return functools.partial(sum_with_shards, function)
        return summed if self._uses_pmap else on_mesh(summed)

    def _compiled(self, function: Callable[[Any, Any], Any], **options: Any) -> Any:
        if self._uses_pmap:
            return jax.pmap(function, AXIS, in_axes=(None, 0), out_axes=None, **options)
        return jax.jit(function, **options)

    def abstract(self, state: Any, row: Any) -> tuple[Any, Any]:
        """The step's arguments as shapes alone, given those of the state and of one row."""

        def like(array: Any, sharding: NamedSharding, *leading: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype, sharding=sharding)

        leading = jax.device_count(), self.microbatches, self.microbatch_rows
        rows = jax.tree.map(lambda x: like(x, mesh_sharding(AXIS), *leading), row)
        return jax.tree.map(like, state, self.shardings(state)), rows
