"""A checksum to which each process adds the shards that it holds, however the arrays are split."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import UInt64

from ssd_jax import parallel

_MODULUS = 2**64


def _factors(name: str, axis: int, size: int) -> UInt64[np.ndarray, " {size}"]:
    """An odd number for each place on an axis, so that a change of any one entry shows."""
    x = np.arange(size, dtype=np.uint64) + np.uint64(zlib.crc32(f"{name} {axis}".encode()) << 32)
    for _ in range(2):
        x *= np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(29)
    return x | np.uint64(1)


def _own_sum(name: str, array: Any) -> int:
    """Sums the bits of each entry that this process holds, times the factors of its place."""
    total = 0
    for index, part in parallel.own_shards(array):
        bits = part.view(f"u{part.itemsize}")
        for axis in reversed(range(part.ndim)):
            bits = np.einsum("...i,i", bits, _factors(name, axis, array.shape[axis])[index[axis]])
        total += int(bits)
    return total


def joint_checksum(arrays: Mapping[str, Any]) -> int:
    """Every process must call it, unless the arrays are all on the host."""
    split = {name for name, x in arrays.items() if parallel.spans_processes(x)}
    total = sum(_own_sum(name, x) for name, x in arrays.items() if name not in split)
    if split:
        total += sum(parallel.from_each_process(sum(_own_sum(x, arrays[x]) for x in split)))
    return total % _MODULUS
