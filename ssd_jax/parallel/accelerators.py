"""Compiles programs for an H100, or lowers them for a TPU, on a machine that has neither."""

import contextlib
import importlib.metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from ssd_jax.utils import backend
from ssd_jax.utils.errors import InputError

_GPUS_IN_A_HOST = 8
_OPTIONS: dict[str, dict[str, Any]] = {
    # For a CPU, XLA drops the barriers that put off remat's second pass, and so saves no memory.
    "cpu": {"xla_disable_hlo_passes": "cse_barrier_expander"},
    # Tuning times kernels on the device. Without it, some of Triton's products fail to compile.
    "gpu": {"xla_gpu_autotune_level": "0", "xla_gpu_enable_triton_gemm": False},
}


def planning_for(accelerator: str | None) -> contextlib.AbstractContextManager[None]:
    """Inside this, each local device stands for an "h100" or a "tpu". None changes nothing."""
    if accelerator is None:
        return contextlib.nullcontext()
    if accelerator == "tpu":
        return backend.planned("tpu", jax.devices())
    return backend.planned("gpu", _h100s(jax.device_count()))


def _h100s(count: int) -> list[Any]:
    if not {"jax-cuda12-pjrt", "jax-cuda13-pjrt"} & {
        each.name.replace("_", "-") for each in importlib.metadata.distributions()
    }:
        raise InputError(
            "Compiling for an H100 needs XLA's GPU compiler, which runs on Linux with no GPU. "
            'In a clone, install it with: pip install ".[h100]"'
        )
    hosts = -(-count // _GPUS_IN_A_HOST)
    return topologies.get_topology_desc(
        "h100",
        "cuda",
        target_config=Path(__file__).with_name("h100.txtpb").read_text(),
        topology=f"1x{hosts}x{min(count, _GPUS_IN_A_HOST)}",
    ).devices[:count]


def compile_ahead(function: Any, *arguments: Any) -> jax.stages.Compiled | None:
    """Compiles a jitted function from shapes. For an absent TPU, it only lowers, and gives None."""
    if backend.is_planned() and backend.platform() == "tpu":
        function.trace(*arguments).lower(lowering_platforms=("tpu",))
        return None
    is_real_gpu = backend.platform() == "gpu" and not backend.is_planned()
    options = None if is_real_gpu else _OPTIONS.get(backend.platform())
    return function.lower(*arguments).compile(options)
