"""What you need to add a schedule, a transition, a loss, a rule, a search or a family."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ssd_jax.config import extensions
from ssd_jax.config.sections import SECTIONS
from ssd_jax.families.autoregressive.family import AutoregressiveFamily
from ssd_jax.families.base import BaseSampler, TextFamily
from ssd_jax.families.embedding.family import EmbeddingFamily
from ssd_jax.families.masked.family import MaskedFamily
from ssd_jax.families.registry import FAMILIES
from ssd_jax.families.schedules import SCHEDULE_NAMES
from ssd_jax.families.simplex.family import SimplexFamily
from ssd_jax.families.transitions import TRANSITIONS
from ssd_jax.guidance.projection import Projection, TokenPrediction
from ssd_jax.guidance.rules import DefaultRule, Rule
from ssd_jax.nn.transformer import Transformer
from ssd_jax.protocols import Context, Example, LossInputs, Step, WeightedSum
from ssd_jax.sampling.search.base import BestOf, Retry
from ssd_jax.sampling.search.beams import Beams
from ssd_jax.sampling.search.particles import Particles
from ssd_jax.sampling.search.scores import Scores
from ssd_jax.utils.errors import InputError

__all__ = [
    "AutoregressiveFamily",
    "BaseSampler",
    "Beams",
    "BestOf",
    "Context",
    "DefaultRule",
    "EmbeddingFamily",
    "Example",
    "LossInputs",
    "MaskedFamily",
    "Particles",
    "Projection",
    "Retry",
    "Rule",
    "Scores",
    "SimplexFamily",
    "Step",
    "TextFamily",
    "TokenPrediction",
    "Transformer",
    "WeightedSum",
    "register_family",
    "register_loss",
    "register_schedule",
    "register_transition",
]

_Definition = TypeVar("_Definition")


def register_schedule(name: str) -> Callable[[_Definition], _Definition]:
    """Decorates `schedule(time) -> alpha_bar`, for `diffusion.schedule` or `embedding.schedule`.

    It gets a NumPy array of times t/T, and must fall from about 1 at 0 to about 0 at 1.
    """
    return _registering("schedule", name, SCHEDULE_NAMES)


def register_transition(name: str) -> Callable[[_Definition], _Definition]:
    """Decorates a step from level t to s, for the sampling setting `transition`.

    The function is `(x_0, x_t, alpha_bar_t, alpha_bar_s) -> (mean, deviation)`, written in JAX as
    `ssd_jax.diffusion.ddpm` is. The sampler adds `deviation` times its usual noise to the mean.
    """
    return _registering("transition", name, TRANSITIONS)


def register_loss(name: str) -> Callable[[_Definition], _Definition]:
    """Decorates `loss(inputs: LossInputs) -> a number for each position`, for `train.loss`."""
    return _registering("loss", name, ())


def register_family(name: str) -> Callable[[_Definition], _Definition]:
    """Decorates a subclass of `TextFamily` or of a built-in family, for `model.family`."""
    # Users have stored models of their own under the name "masked", which must still open.
    return _registering("family", name, FAMILIES.keys() - {MaskedFamily.name}, _name_family)


def _name_family(name: str, family: Any) -> None:
    if not (isinstance(family, type) and issubclass(family, TextFamily | EmbeddingFamily)):
        raise InputError(f"The family {name!r} must be a subclass of ssd_jax.extend.TextFamily.")
    if family in FAMILIES.values():
        raise InputError(f"The family {name!r} must be a subclass, and not {family.name} itself.")
    needed = "network", "objective", *["sampler"] * (not issubclass(family, AutoregressiveFamily))
    if missing := [x for x in needed if getattr(family, x) is getattr(TextFamily, x)]:
        raise InputError(f"The family {name!r} must define {' and '.join(missing)}.")
    if vars(family).get("name", name) != name:
        raise InputError(f"The class is the family {family.name!r} already. Subclass it.")
    for section in set(family.sections) - set(SECTIONS):
        raise InputError(f"There is no section {section!r}. Put your own in `custom_settings`.")
    for key, default in family.custom_settings.items():
        if type(default) not in (bool, int, float, str):
            raise InputError(f"custom_settings[{key!r}] must be a bool, an int, a float or a str.")
    family.name = name


def _registering(
    kind: str,
    name: str,
    built_in: Collection[str],
    prepare: Callable[[str, Any], None] = lambda name, definition: None,
) -> Callable[[_Definition], _Definition]:
    if not isinstance(name, str) or not name or name in built_in:
        raise InputError(
            f'Give the {kind} a name that ssd_jax does not use, as in @register_{kind}("mine"), '
            f"and not {name!r}."
        )

    def decorate(definition: _Definition) -> _Definition:
        prepare(name, definition)
        extensions.register(kind, name, definition)
        return definition

    return decorate
