"""Everything that changes in training, and its form in a checkpoint."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ssd_jax.nn.weights import Weights, check_shapes
from ssd_jax.storage.checkpoints import Groups
from ssd_jax.storage.migrations import with_todays_names


class TrainState(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    averaged: Weights  # the EMA of the weights that are trained; empty when that is off
    optimizer: optax.OptState
    rate_share: Float[Array, ""] | None = None  # of the next step, which a time budget sets

    @property
    def sampling_weights(self) -> Weights:
        return self.weights | self.averaged


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


_GROUPS = "weights", "averaged", "optimizer"


def to_groups(state: TrainState) -> Groups:
    """Flattens the state into dictionaries of named arrays, so a checkpoint stores no class."""
    return {name: arrays for name in _GROUPS if (arrays := _named(getattr(state, name)))}


def from_groups(groups: Groups, step: int, template: TrainState, source: str) -> TrainState:
    """The inverse of `to_groups`. It checks the arrays against the shapes in `template`."""

    def restore(group: str) -> Any:
        tree, found = getattr(template, group), with_todays_names(groups.get(group, {}))
        check_shapes(found, expected := _named(tree), source)
        return jax.tree.unflatten(jax.tree.structure(tree), [found[name] for name in expected])

    count: Any = np.int32(step)
    return TrainState(count, *map(restore, _GROUPS))
