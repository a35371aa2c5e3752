"""A weight of which a device holds only a part, until the code that needs it fetches the rest."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import struct
from jaxtyping import Array

Tree = TypeVar("Tree")


class Deferred(struct.PyTreeNode):
    part: Array
    fetch: Callable[[Array], Array] = struct.field(pytree_node=False)  # makes it whole


def is_deferred(value: Any) -> bool:
    return isinstance(value, Deferred)


def has_deferred(tree: Any) -> bool:
    return any(map(is_deferred, jax.tree.leaves(tree, is_deferred)))


def fetched(tree: Tree) -> Tree:
    """The tree with a whole array in place of each `Deferred`."""
    return jax.tree.map(
        lambda x: x.fetch(x.part) if is_deferred(x) else x, tree, is_leaf=is_deferred
    )
