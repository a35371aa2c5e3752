"""Lets a CPU's training steps reuse their working memory.

XLA allocates it anew for each step. glibc takes so large a block from the kernel and gives it
back, and the page faults then cost a tenth or more of the step. It can keep the block only in the
heap of the main thread, so steps must run on that thread.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator

import jax

from ssd_jax.utils import backend

_USERS_CHOICE = "JAX_CPU_ENABLE_ASYNC_DISPATCH"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's options
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25}  # as glibc adapts


def _applies() -> bool:
    return platform.libc_ver()[0] == "glibc" and _USERS_CHOICE not in os.environ


def run_on_calling_thread() -> None:
    """Makes CPU programs run on the thread that calls them, if JAX's backend is yet to start."""
    if _applies():
        jax.config.update(_USERS_CHOICE.lower(), False)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[Callable[[], object]]:
    """Yields a function that gives back whatever is free, as leaving also does."""
    if not (_applies() and backend.platform() == "cpu" and jax.device_count() == 1):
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
