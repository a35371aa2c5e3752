"""Where downloads and compiled programs are kept between runs."""

import contextlib
import os
from pathlib import Path

from filelock import FileLock

_MOST_COMPILED_BYTES = 2**31  # past this, the programs unused for longest go
_SECONDS_WORTH_KEEPING = 0.2


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ssd_jax"


def _drop_unfinished(folder: Path) -> None:
    """JAX writes a program, then its time. One without a time was cut off, and jams the cache."""
    with FileLock(folder / ".lockfile", timeout=10):  # JAX's own
        for program in folder.glob("*-cache"):
            if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
                program.unlink()


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or turned it off."""
    import jax  # not for the commands that only read files

    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):  # a read-only home only costs time
        folder.mkdir(parents=True, exist_ok=True)
        _drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        for name, value in {
            "jax_compilation_cache_max_size": _MOST_COMPILED_BYTES,
            "jax_persistent_cache_min_compile_time_secs": _SECONDS_WORTH_KEEPING,
        }.items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)
