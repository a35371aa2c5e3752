"""Keeps two processes from writing one output."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from ssd_jax.utils.errors import InputError


def lock_file_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Refuses at once if another process has the lock. A killed process loses it."""
    try:
        lock = filelock.FileLock(lock_file_of(path)).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}.") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows can't remove an open file
                lock_file_of(path).unlink()
