"""Everything that changes in training, and its form in a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Int

from ssd_jax.nn.weights import Weights, check_shapes
from ssd_jax.storage.checkpoints import Checkpoint


class TrainState(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    averaged: Weights  # the EMA of the weights; empty when that is off
    optimizer: optax.OptState

    @property
    def sampling_weights(self) -> Weights:
        return self.averaged or self.weights


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def to_groups(state: TrainState) -> dict[str, Mapping[str, np.ndarray]]:
    """Flat dictionaries on the host, so that no class or device layout is stored."""
    groups = {name: _named(getattr(state, name)) for name in ("weights", "averaged", "optimizer")}
    return {name: jax.device_get(arrays) for name, arrays in groups.items() if arrays}


def from_checkpoint(checkpoint: Checkpoint, step: int, template: TrainState) -> TrainState:
    def restore(group: str) -> Any:
        tree = getattr(template, group)
        expected = _named(tree)
        found = checkpoint.read(group) if expected else {}
        check_shapes(found, expected, str(checkpoint.path))
        return jax.tree.unflatten(jax.tree.structure(tree), [found[name] for name in expected])

    return TrainState(jax.numpy.int32(step), *map(restore, ("weights", "averaged", "optimizer")))
