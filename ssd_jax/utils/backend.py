"""The devices that programs are written for: the local ones, unless a dry run plans for others.

Code that takes another path on a CPU, a GPU or a TPU asks `platform` while it is being traced.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

_planned: list[tuple[str, Sequence[Any]]] = []


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return _planned[-1][0] if _planned else jax.default_backend()


def devices() -> Sequence[Any]:
    return _planned[-1][1] if _planned else jax.devices()


def is_planned() -> bool:
    return bool(_planned)


@contextlib.contextmanager
def planned(name: str, stand_ins: Sequence[Any]) -> Iterator[None]:
    """Traces programs as for the platform of that name, and lays them out on `stand_ins`."""
    _planned.append((name, stand_ins))
    try:
        with _TRACED_FOR(name):
            yield
    finally:
        _planned.pop()


# It is part of the key of JAX's caches, so a trace for one platform is never reused for another.
_TRACED_FOR = jax.make_user_context()
