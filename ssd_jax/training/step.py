"""The training step, as pure functions with no collectives. `parallel` joins them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.data.rows import Batch
from ssd_jax.families.registry import family_of, is_built_in
from ssd_jax.nn.transformer import layer_prefixes
from ssd_jax.nn.weights import Weights, weights_of, with_weights
from ssd_jax.protocols import Objective, WeightedSum
from ssd_jax.training.optimizer import build_optimizer, by_steps, muon_panel
from ssd_jax.training.state import TrainState
from ssd_jax.utils.deferred import fetched


class Gradients(NamedTuple):
    """A loss and its gradient, not yet divided by the loss's weight."""

    loss: WeightedSum
    of_sum: Weights  # the gradient of loss.sum
    figures: dict[str, WeightedSum] = {}  # the objective's others, such as the loss's terms


class StepReport(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    figures: dict[str, WeightedSum]


def batch_sums(
    objective: Objective, network: Any, batch: Batch, key: PRNGKeyArray, training: bool
) -> dict[str, WeightedSum]:
    """Adds up the objective's figures over a batch. Each row's key comes from its own number."""

    def row_sums(row: Batch) -> dict[str, WeightedSum]:
        return objective.loss(network, row.examples, jax.random.fold_in(key, row.numbers), training)

    return jax.tree.map(jnp.sum, jax.vmap(row_sums)(batch))


def _sum_over_microbatches(function: Callable[[Batch], Any], microbatches: Batch) -> Any:
    """Adds up `function` over the leading axis, holding one microbatch's activations at a time."""
    first = jax.tree.map(lambda x: x[0], microbatches)
    if jnp.shape(microbatches.numbers)[0] == 1:
        return function(first)

    def add(total: Any, microbatch: Batch) -> tuple[Any, None]:
        return jax.tree.map(operator.add, total, function(microbatch)), None

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))
    return jax.lax.scan(add, zero, microbatches)[0]


class Stepper:
    """Computes gradients and applies them. Batches come as [microbatches, rows, ...]."""

    def __init__(
        self, build: Callable[[nnx.Rngs], nnx.Module], objective: Objective, config: Config
    ) -> None:
        self.build, self.objective, self.ema = build, objective, config.optimizer.ema
        self.template = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self.optimizer = build_optimizer(by_steps(config), config.train.steps, muon_panel(config))
        self.is_trained = functools.partial(family_of(config).is_trained, config)
        # A user's own network might read a layer's weights anywhere, so it gets them all whole.
        self._fetched_later = layer_prefixes(self.template) if is_built_in(config) else ()
        keys = jax.random.split(jax.random.key(config.train.seed), 3)
        self.init_key, self.train_key, self.held_out_key = keys

    @classmethod
    def of(cls, config: Config, vocab_size: int) -> Self:
        """The stepper for the network and the objective of the config's family."""
        family = family_of(config)
        build = functools.partial(family.network, config, vocab_size)
        return cls(build, family.objective(config, vocab_size), config)

    def init(self, pretrained: Weights) -> TrainState:
        """The state at step 0: random weights, except for those in `pretrained`."""
        weights = weights_of(self.build(nnx.Rngs(self.init_key))) | pretrained
        trained = self._trained(weights)
        averaged = jax.tree.map(jnp.copy, trained) if self.ema else {}
        return TrainState(jnp.int32(0), weights, averaged, self.optimizer.init(trained))

    def _trained(self, weights: Weights) -> Weights:
        return {name: x for name, x in weights.items() if self.is_trained(name)}

    def _network(self, weights: Weights) -> nnx.Module:
        """Fetches sharded weights, except those that a layer fetches for itself when it runs."""
        now = {name: x for name, x in weights.items() if not name.startswith(self._fetched_later)}
        return with_weights(self.template, weights | fetched(now))

    def compute_gradients(self, state: TrainState, microbatches: Batch) -> Gradients:
        """The gradient of the loss's sum, so that it adds over microbatches and devices."""
        key = jax.random.fold_in(self.train_key, state.step)

        def loss_sum(weights: Weights, batch: Batch) -> tuple[Array, dict[str, WeightedSum]]:
            network = self._network(state.weights | weights)
            sums = batch_sums(self.objective, network, batch, key, training=True)
            return sums["loss"].sum, sums

        def gradients(batch: Batch) -> Gradients:
            of_sum, sums = jax.grad(loss_sum, has_aux=True)(self._trained(state.weights), batch)
            return Gradients(sums.pop("loss"), of_sum, sums)

        return _sum_over_microbatches(gradients, microbatches)

    def apply_gradients(
        self, state: TrainState, summed: Gradients, map_matrices: Callable[..., Any] = jax.tree.map
    ) -> tuple[TrainState, StepReport]:
        """Divides the summed gradient by its weight, and updates the weights and their average.

        `map_matrices` applies Muon's function to each matrix, and may share them among devices.
        """
        # XLA fuses a multiplication and a vdot, where it would store each quotient and square.
        share = 1 / summed.loss.weight
        gradients = jax.tree.map(lambda x: x * share, summed.of_sum)
        squares = sum(jnp.vdot(x, x, precision="highest") for x in summed.of_sum.values())
        before = self._trained(state.weights)
        updates, optimizer = self.optimizer.update(
            gradients, state.optimizer, before, map_matrices=map_matrices
        )
        if state.rate_share is not None:  # every update is in proportion to the learning rate
            updates = optax.tree.scale(state.rate_share, updates)
        weights: Any = optax.apply_updates(before, updates)
        averaged: Any = {}
        if self.ema:
            # A short memory at first, or the random start would linger in the average.
            decay = jnp.minimum(self.ema, (1 + state.step) / (10 + state.step))
            averaged = optax.incremental_update(weights, state.averaged, 1 - decay)
        report = StepReport(summed.loss.sum * share, jnp.sqrt(squares) * share, summed.figures)
        return TrainState(state.step + 1, state.weights | weights, averaged, optimizer), report

    def held_out_sums(self, weights: Weights, microbatches: Batch) -> dict[str, WeightedSum]:
        """Sums the objective's figures with fixed noise, so that evaluations are comparable."""

        def sums(batch: Batch) -> dict[str, WeightedSum]:
            network = self._network(weights)
            return batch_sums(self.objective, network, batch, self.held_out_key, training=False)

        return _sum_over_microbatches(sums, microbatches)
