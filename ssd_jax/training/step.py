"""The training step, as pure functions with no collectives. `parallel` joins them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ssd_jax._config import Config
from ssd_jax.data.dataset import Batch
from ssd_jax.families.base import Objective, Total
from ssd_jax.nn.weights import Weights
from ssd_jax.training.optimizer import build_optimizer
from ssd_jax.training.state import TrainState


class Gradients(NamedTuple):
    loss: Total
    of_sum: Weights  # the gradient of loss.sum


class StepReport(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]


def _sum_over_pieces(function: Callable[[Batch], Any], pieces: Batch) -> Any:
    """Adds up `function` over the leading axis, holding one piece's activations at a time."""
    first = jax.tree.map(lambda x: x[0], pieces)
    if len(pieces.tokens) == 1:
        return function(first)

    def add(total: Any, piece: Batch) -> tuple[Any, None]:
        return jax.tree.map(operator.add, total, function(piece)), None

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))
    return jax.lax.scan(add, zero, pieces)[0]


class Stepper:
    """Batches come as [pieces, rows, ...], the pieces being for gradient accumulation."""

    def __init__(self, objective: Objective, config: Config) -> None:
        self.objective, self.ema = objective, config.optimizer.ema
        self.optimizer = build_optimizer(config.optimizer, config.train.steps)
        keys = jax.random.split(jax.random.key(config.train.seed), 3)
        self.init_key, self.train_key, self.held_out_key = keys

    def init(self, pretrained: Weights) -> TrainState:
        weights = self.objective.init(self.init_key) | pretrained
        averaged = jax.tree.map(jnp.copy, weights) if self.ema else {}
        return TrainState(jnp.int32(0), weights, averaged, self.optimizer.init(weights))

    def compute_gradients(self, state: TrainState, pieces: Batch) -> Gradients:
        key = jax.random.fold_in(self.train_key, state.step)

        def loss_sum(weights: Weights, piece: Batch) -> tuple[Array, Total]:
            loss = self._totals(weights, piece, key, training=True)["loss"]
            return loss.sum, loss

        def gradients(piece: Batch) -> Gradients:
            of_sum, loss = jax.grad(loss_sum, has_aux=True)(state.weights, piece)
            return Gradients(loss, of_sum)

        return _sum_over_pieces(gradients, pieces)

    def apply_gradients(
        self, state: TrainState, summed: Gradients
    ) -> tuple[TrainState, StepReport]:
        # XLA would store each quotient, and each square for the norm. It stores no product.
        share = 1 / summed.loss.weight
        gradients = jax.tree.map(lambda x: x * share, summed.of_sum)
        squares = sum(jnp.vdot(x, x, precision="highest") for x in summed.of_sum.values())
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.weights)
        weights: Any = optax.apply_updates(state.weights, updates)
        averaged: Any = {}
        if self.ema:
            # A short memory at first, or the random start would linger in the average.
            decay = jnp.minimum(self.ema, (1 + state.step) / (10 + state.step))
            averaged = optax.incremental_update(weights, state.averaged, 1 - decay)
        report = StepReport(summed.loss.sum * share, jnp.sqrt(squares) * share)
        return TrainState(state.step + 1, weights, averaged, optimizer), report

    def held_out_totals(self, weights: Weights, pieces: Batch) -> dict[str, Total]:
        """Uses the same noise every time, so that the figures of two steps compare."""
        return _sum_over_pieces(
            lambda piece: self._totals(weights, piece, self.held_out_key, training=False), pieces
        )

    def _totals(
        self, weights: Weights, batch: Batch, key: PRNGKeyArray, training: bool
    ) -> dict[str, Total]:
        def row_totals(row: Any) -> dict[str, Total]:
            row_key = jax.random.fold_in(key, row.numbers)
            return self.objective.loss(weights, row.tokens, row.lengths, row_key, training)

        return jax.tree.map(jnp.sum, jax.vmap(row_totals)(batch))
