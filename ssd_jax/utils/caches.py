"""Where downloads and compiled programs are kept between runs."""

import contextlib
import functools
import os
from pathlib import Path

from filelock import FileLock

# For each JAX option: JAX's own default, and the value that replaces it.
_CACHE_OPTIONS = {
    "jax_compilation_cache_max_size": (-1, 2**31),
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.2),
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ssd_jax"


def _drop_unfinished(folder: Path) -> None:
    """JAX writes a program and then its access time. One that was cut off would jam its cache."""
    with FileLock(folder / ".lockfile", timeout=10):  # the lock that JAX itself takes
        for program in folder.glob("*-cache"):
            accessed = program.with_name(program.name.removesuffix("cache") + "atime")
            if not accessed.exists() or accessed.stat().st_mtime_ns < program.stat().st_mtime_ns:
                program.unlink()


@functools.cache  # once a process, so that a later change by the user stands
def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compile cache, and leaves alone any option that the user set."""
    import jax  # imported late, since commands that only read files don't need it

    options = jax.config.values
    has_folder = options["jax_compilation_cache_dir"] is not None
    if has_folder or not options["jax_enable_compilation_cache"]:
        return
    # A host that had a program would skip the autotuning in which the others wait for it.
    if jax.distributed.is_initialized() and jax.default_backend() == "gpu":
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):  # a read-only home only costs time
        folder.mkdir(parents=True, exist_ok=True)
        _drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        for name, (default, ours) in _CACHE_OPTIONS.items():
            if options[name] == default and name.upper() not in os.environ:
                jax.config.update(name, ours)
