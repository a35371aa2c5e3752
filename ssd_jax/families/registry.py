"""The one place that turns `model.family` into code."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ssd_jax._config import AUTOREGRESSIVE, SSD_LM, Config, SampleConfig
from ssd_jax.families.autoregressive.objective import NextTokenObjective
from ssd_jax.families.autoregressive.sampler import NextTokenSampler
from ssd_jax.families.base import Objective, Sampler
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.families.simplex.sampler import SimplexSampler


class Family(NamedTuple):
    objective: Callable[[Config, int], Objective]  # given the size of the vocabulary
    sampler: Callable[[Any, SampleConfig], Sampler]  # given the network
    unused_settings: tuple[str, ...] = ()


FAMILIES = {
    SSD_LM: Family(SimplexObjective, SimplexSampler.create),
    AUTOREGRESSIVE: Family(
        NextTokenObjective,
        NextTokenSampler.create,
        ("steps", "block_size", "placement", "noise", "early_exit"),
    ),
}
