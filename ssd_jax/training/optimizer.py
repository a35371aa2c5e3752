"""AdamW or Muon, with warm-up, decay and clipping."""

import dataclasses

import optax

from ssd_jax.config.sections import WHOLE_MATRICES, Config, OptimizerConfig
from ssd_jax.nn.weights import Weights
from ssd_jax.training.muon import automatic_panel, muon


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The schedule: a linear warm-up, and then the configured decay until step `steps`."""
    peak, warmup = config.learning_rate, config.warmup_steps
    remaining = max(steps - warmup, 1)
    decay = {
        "linear": optax.linear_schedule(peak, 0.0, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "none": optax.constant_schedule(peak),
    }[config.decay]
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), decay], [warmup])


def by_steps(config: Config) -> OptimizerConfig:
    """The part of the schedule that goes by steps. A time budget decays the rate by itself."""
    return (
        dataclasses.replace(config.optimizer, decay="none")
        if config.train.minutes
        else config.optimizer
    )


def _decaying(weights: Weights) -> dict[str, bool]:
    """Which weights get weight decay: the matrices, except fixed embeddings."""
    return {
        name: getattr(weight, "ndim", 0) > 1 and not name.endswith("fixed_table")
        for name, weight in weights.items()
    }


def _optimizer_names(weights: Weights) -> dict[str, str]:
    """Assigns linear layers' kernels to Muon, and tables and vectors to AdamW."""
    return {name: "muon" if name.endswith(".kernel") else "adamw" for name in weights}


def muon_panel(config: Config) -> int:
    tokens = config.train.batch_size * config.model.max_length
    return config.optimizer.muon_panel or automatic_panel(tokens)


def build_optimizer(
    config: OptimizerConfig, steps: int, panel: int = WHOLE_MATRICES
) -> optax.GradientTransformationExtraArgs:
    rate, decay = learning_rate(config, steps), config.weight_decay
    optimizer = optax.adamw(rate, config.beta1, config.beta2, weight_decay=decay, mask=_decaying)
    if config.name == "muon":
        parts = {"muon": muon(rate, decay, panel), "adamw": optimizer}
        optimizer = optax.partition(parts, _optimizer_names)
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, optimizer)
