"""The compiled functions of a training run, which later runs in the same process reuse."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ssd_jax.config.sections import Config, TrainConfig
from ssd_jax.data.rows import Batch
from ssd_jax.families.registry import names_extensions, network_sections
from ssd_jax.nn.weights import Weights
from ssd_jax.parallel import DeviceLayout
from ssd_jax.protocols import WeightedSum
from ssd_jax.training.optimizer import by_steps, muon_panel
from ssd_jax.training.state import TrainState
from ssd_jax.training.step import Stepper, StepReport

_PROGRAMS_KEPT = 4
_RANDOM_OPTIONS = "jax_default_prng_impl", "jax_threefry_partitionable"  # a Stepper holds keys


class TrainingPrograms(NamedTuple):
    """A run's functions, each compiled at its first call. They hold no weights."""

    layout: DeviceLayout
    state_shapes: TrainState
    init: Callable[[Weights], TrainState]  # takes any pretrained weights
    take_step: Callable[[TrainState, Batch], tuple[TrainState, StepReport]]
    held_out_sums: Callable[[Weights, Batch], dict[str, WeightedSum]]


def training_programs(config: Config, vocab_size: int) -> TrainingPrograms:
    """Returns the programs for this config: those of a recent run, if it had the same ones.

    A config that names an extension always gets new programs. The user's code may read any field
    or global variable, hold weights of its own, or be replaced under the same name.
    """
    layout = DeviceLayout.of(config.train)
    if names_extensions(config):
        return _build(config, vocab_size, layout)
    train = TrainConfig(steps=config.train.steps, seed=config.train.seed, loss=config.train.loss)
    model = dataclasses.replace(config.model, init_from="", base_model="", base_license="")
    optimizer = dataclasses.replace(by_steps(config), muon_panel=muon_panel(config))
    deciding = dataclasses.replace(
        network_sections(config), model=model, optimizer=optimizer, train=train
    )
    options = tuple(getattr(jax.config, name) for name in _RANDOM_OPTIONS)
    return _recent(deciding, vocab_size, layout, options)


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _recent(
    config: Config, vocab_size: int, layout: DeviceLayout, random_options: tuple[Any, ...]
) -> TrainingPrograms:
    return _build(config, vocab_size, layout)


def _build(config: Config, vocab_size: int, layout: DeviceLayout) -> TrainingPrograms:
    stepper = Stepper.of(config, vocab_size)
    init = stepper.init  # one object, so that JAX traces it once
    shapes = jax.eval_shape(init, {})
    return TrainingPrograms(
        layout=layout,
        state_shapes=shapes,
        init=layout.initializer(init, shapes),
        take_step=layout.train_step(stepper.compute_gradients, stepper.apply_gradients),
        held_out_sums=layout.sum_rows(stepper.held_out_sums),
    )
