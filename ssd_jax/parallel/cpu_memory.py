"""Lets a CPU's training steps reuse their working memory.

XLA allocates it anew for each step. glibc takes so large a block from the kernel and gives it
back, and the page faults then cost a tenth or more of the step. It can keep the block only in the
heap of the main thread, so steps must run on that thread. These settings are the whole process's,
and malloc's can't be read back, so only a command asks for them, and never `fit`.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator

import jax

from ssd_jax.utils import backend

_ASYNC_DISPATCH = "JAX_CPU_ENABLE_ASYNC_DISPATCH"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's options
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25}  # as glibc adapts
_is_tuned = False


def tune_for_training() -> None:
    """Call it before JAX's backend starts. It leaves alone a process that the user has tuned."""
    global _is_tuned
    is_users = any(name == _ASYNC_DISPATCH or name.startswith("MALLOC_") for name in os.environ)
    is_users |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if _is_tuned := platform.libc_ver()[0] == "glibc" and not is_users:
        jax.config.update(_ASYNC_DISPATCH.lower(), False)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[Callable[[], object]]:
    """Yields a function that gives back whatever is free, as leaving also does."""
    if not (_is_tuned and backend.platform() == "cpu" and jax.device_count() == 1):
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    for option in _KEEPING.items():
        libc.mallopt(*option)
    try:
        yield lambda: libc.malloc_trim(0)
    finally:
        for option in _USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
