"""A network in its arithmetic's type, for the many calls of sampling."""

from typing import TypeVar

import jax

Network = TypeVar("Network")


def with_matrices_as(network: Network, dtype: str) -> Network:
    """Rounds the matrices once, and not at each step, which also halves the bytes to read."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, network)
