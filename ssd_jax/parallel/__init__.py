"""The one place that knows about devices and hosts.

On one host, work runs under `jax.pmap`. With several, or with sharded weights, the same functions
run under `jit` on a mesh. Every process then makes the same calls, and gets the same results.

Batches are padded with all-zero rows until they divide among the devices, so such a row must
mean "nothing here".
"""

from ssd_jax.parallel.arrays import (
    join_rows,
    map_rows,
    own_shards,
    replicate,
    select_rows,
    spans_processes,
    split_rows,
    take_rows,
    to_host,
    vote,
)
from ssd_jax.parallel.cpu_memory import keeping_freed_memory, tune_for_training
from ssd_jax.parallel.layout import DeviceLayout
from ssd_jax.parallel.processes import (
    describe,
    failing_together,
    from_each_process,
    is_alone,
    is_first,
    join,
    process_index,
    use_virtual_devices,
)

__all__ = [
    "DeviceLayout",
    "describe",
    "failing_together",
    "from_each_process",
    "is_alone",
    "is_first",
    "join",
    "keeping_freed_memory",
    "join_rows",
    "map_rows",
    "select_rows",
    "split_rows",
    "take_rows",
    "own_shards",
    "process_index",
    "replicate",
    "tune_for_training",
    "spans_processes",
    "to_host",
    "use_virtual_devices",
    "vote",
]
