"""The precision of arithmetic: a network's compute dtype, and float32 products in full."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Network = TypeVar("Network")
Function = TypeVar("Function", bound=Callable[..., Any])


def in_full_precision(function: Function) -> Function:
    """By default, a GPU rounds a float32 product's operands to TF32, and a TPU to bfloat16."""

    @functools.wraps(function)
    def precise(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return precise  # type: ignore[return-value]


def with_matrices_as(network: Network, dtype: str) -> Network:
    """Casts the matrices to `dtype` once, so that a step needn't, and has fewer bytes to read."""
    if all(x.dtype == dtype for x in jax.tree.leaves(network)):  # rebuilding one is slow
        return network
    return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, network)
