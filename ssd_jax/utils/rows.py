"""Spares a CPU the work on those rows of a batch that don't need it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ssd_jax.utils import backend

State = TypeVar("State")
_FEWEST_POSITIONS = 64  # with fewer, a matrix product spends its time on reading the weights


def rows_at_once(rows: int, positions: int) -> int:
    """The part of a batch that is worth running alone, if each row has so many positions."""
    parts = (4, 2) if backend.platform() == "cpu" else ()
    sizes = (rows // x for x in parts if not rows % x)
    return next((size for size in sizes if size * positions >= _FEWEST_POSITIONS), rows)


def update_rows(
    update: Callable[[Any, State], State],
    inputs: Any,
    state: State,
    is_due: Bool[Array, " batch"],
    count: int,
    sort_by: Int[Array, " batch"] | int = 0,
) -> State:
    """Applies `update` to `count` due rows at a time. An array with no rows is passed whole."""
    rows, first = len(is_due), jax.tree.map(jnp.asarray, state)
    order = jnp.lexsort((sort_by + jnp.zeros(rows, jnp.int32), ~is_due))
    order = jnp.pad(order, (0, -rows % count), constant_values=rows)

    def has_rows(array: Any) -> bool:
        return jnp.shape(array)[:1] == (rows,)

    def update_some(number: Int[Array, ""], state: State) -> State:
        chosen = jax.lax.dynamic_slice_in_dim(order, number * count, count)
        places = jnp.where(is_due.at[chosen].get(mode="fill", fill_value=False), chosen, rows)

        def take(array: Any, whole: Any) -> Any:
            return jnp.asarray(array).at[chosen].get(mode="clip") if has_rows(array) else whole

        def put(array: Array, new: Array) -> Array:
            return array.at[places].set(new, mode="drop") if has_rows(array) else new

        new = update(jax.tree.map(take, inputs, inputs), jax.tree.map(take, state, first))
        return jax.tree.map(put, state, new)

    return jax.lax.fori_loop(0, -(-is_due.sum() // count), update_some, first)
