"""What a config would cost, from shapes alone. No weight is made, and no text is read."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from ssd_jax import parallel
from ssd_jax.config.sections import Config
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.data.rows import Batch
from ssd_jax.families.registry import family_of
from ssd_jax.parallel.accelerators import compile_ahead
from ssd_jax.protocols import Example
from ssd_jax.training.fit import check_sample_section
from ssd_jax.training.step import Stepper
from ssd_jax.utils import backend


class AbstractStep(NamedTuple):
    """A training step, with shapes in place of its arguments."""

    stepper: Stepper
    layout: parallel.DeviceLayout
    function: Any
    arguments: tuple[Any, Batch]  # the state, and rows as [devices, microbatches, rows, ...]


def abstract_step(config: Config, vocab_size: int) -> AbstractStep:
    stepper = Stepper.of(config, vocab_size)
    layout = parallel.DeviceLayout.of(config.train)
    tokens: Any = np.zeros(config.model.max_length, np.int32)
    positions = tokens if config.data.prompt_column else None
    row = Batch(Example(tokens, tokens[0], tokens > 0, None, positions), tokens[0])
    function = layout.train_step(stepper.compute_gradients, stepper.apply_gradients)
    arguments = layout.abstract(jax.eval_shape(stepper.init, {}), row)
    return AbstractStep(stepper, layout, function, arguments)


def product_flops(jaxpr: Any) -> int:
    """Counts the FLOPs of matrix products. Unlike XLA, it counts every iteration of a scan."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * equation.outvars[0].aval.size
        inner = sum(map(product_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def step_flops(step: AbstractStep) -> int:
    """Counts a step's FLOPs on all devices, including remat, the optimizer and padding rows."""
    (state, rows), stepper = step.arguments, step.stepper
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    own_rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
    compute, gradients = jax.make_jaxpr(stepper.compute_gradients, return_shape=True)(
        state, own_rows
    )
    apply = jax.make_jaxpr(stepper.apply_gradients)(state, gradients)
    return jax.device_count() * product_flops(compute.jaxpr) + product_flops(apply.jaxpr)


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.3f} GB"


def report(config: Config) -> Iterator[str]:
    """Yields the lines that `--dry_run` prints, with those that are slow to compute last."""
    config, tokenizer = family_of(config).outline(config)
    check_sample_section(config)
    if tokenizer is None and config.tokenizer.kind == "hub":
        tokenizer = from_hub(config.tokenizer.name)
    vocab_size = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size
    step, train = abstract_step(config, vocab_size), config.train
    state, layout, bound = step.arguments[0], step.layout, "" if tokenizer else " at most"

    weights = sum(x.size for x in state.weights.values())
    yield f"Parameters: {weights:,}{bound}, with a vocabulary of {vocab_size:,}{bound}"
    yield f"Devices: {parallel.describe()}{', with sharded weights' * layout.is_sharded}"
    yield (
        f"A step: {train.batch_size:,} rows of {config.model.max_length:,} tokens. "
        f"Each device takes {layout.microbatches:,} × {layout.microbatch_rows:,} rows."
    )
    flops = step_flops(step)
    yield f"FLOPs per step: {flops:.3e}, and {flops * train.steps:.3e} in {train.steps:,} steps"

    if (compiled := compile_ahead(step.function, *step.arguments)) is None:
        yield "The step lowers for a TPU. Only a TPU's own compiler can plan its memory."
        return
    memory: Any = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    yield (
        f"Memory per device: {_gigabytes(kept + memory.temp_size_in_bytes)}, of which "
        f"{_gigabytes(kept)} is the state and the batch. "
        f"This is the {backend.platform().upper()} compiler's plan."
    )
    if layout.is_sharded and (train.eval_samples or train.best_by != "loss"):
        whole = sum(x.size * x.dtype.itemsize for x in state.weights.values())
        yield (
            f"Memory per device while an evaluation samples: at least {_gigabytes(kept + whole)}, "
            "since that gathers the whole model."
        )
