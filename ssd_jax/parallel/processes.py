"""Joins several processes into one job, and lets them exchange small values."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ssd_jax.utils import backend
from ssd_jax.utils.errors import InputError

_SECONDS_TO_LEAVE = 60  # that a process which has failed waits for the others


def join(coordinator: str | None, process_count: int | None, index: int | None) -> None:
    """Joins the other processes. With no `coordinator`, JAX asks the TPU pod or the scheduler."""
    is_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    # The preemption service would hold SIGTERM back until the program polls it, which ours doesn't.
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
    """Makes the CPU appear as `count` devices. Call it before JAX starts its backend."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def is_alone() -> bool:
    """Whether the job has only this process."""
    return jax.process_count() == 1


def process_index() -> int:
    return jax.process_index()


def is_first() -> bool:
    """Whether this is the process that writes and reports."""
    return jax.process_index() == 0


def describe() -> str:
    """Names the job's devices, as in "4 × cpu in 2 processes"."""
    processes = "" if is_alone() else f" in {jax.process_count()} processes"
    device = backend.devices()[0]
    kind = device.device_kind if device.platform == backend.platform() else backend.platform()
    return f"{jax.device_count()} × {kind}{processes}"


def from_each_process(value: Any) -> list[Any]:
    """Gathers a small JSON value from every process, in order of process."""
    if is_alone():
        return [value]
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = multihost_utils.process_allgather(np.int32(len(own))).max()
    padded = np.pad(own, (0, longest - len(own)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises one process's `InputError` or `OSError` in all, so that none waits for it."""
    try:
        yield
    except (InputError, OSError) as error:
        from_each_process(str(error))
        raise
    for message in filter(None, from_each_process(None)):
        raise InputError(message)
