"""A guide is a differentiable score of a block. Its gradient moves logits, or latents."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.config.rules import NOT_NEGATIVE, POSITIVE, between, check_fields, check_value
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.rules import DefaultRule, PaperRule, Rule
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.utils.errors import InputError

DEFAULT_STRENGTH = 8.0


class Draft(NamedTuple):
    """What a guide scores: one sample's block, as the network now predicts it."""

    probs: Float[Array, "block vocab"]
    context: Int[Array, " capacity"]  # the clean tokens before the block, then padding
    context_length: Int[Array, ""]
    time: Float[Array, ""]  # t/T, from 1 down to 0
    params: Any  # the guide's
    target: Any  # this prompt's entry in the guide's `targets`
    latents: Float[Array, "block size"] | None = None  # a Diffusion-LM's, which round to `probs`


Score = Callable[[Draft], Float[Array, ""]]


def value_of(score: Score, draft: Draft) -> Float[Array, ""]:
    try:
        value = score(draft)
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"A guide's score must be written in JAX, and this one raised "
            f"{type(error).__name__}. To score the text in plain Python, with no gradient, "
            "use generate(rewards=[function])."
        ) from error
    if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise InputError(f"A guide must give one float, and gave {jax.typeof(value)}.")
    return value


@dataclasses.dataclass(frozen=True, eq=False)
class GuideSpec:
    """A `Guide`'s checked arguments."""

    score: Score
    params: Any
    targets: np.ndarray | None
    rule: Rule
    scale: float  # its strength or its weight
    during: tuple[float, float]
    every: int
    checksum: Callable[[], int] | None = None  # of a classifier's weights, to know it again by
    # Only for a classifier of text or an embedder:
    text_score: TextScore | None = None
    params_for: Callable[[Tokenizer, int, bool], Any] | None = None  # a block size, and if it pools
    reads_context: bool = True

    @property
    def steers(self) -> bool:
        """False at a strength or a weight of 0, where a guide only ranks."""
        return self.scale > 0

    @property
    def has_own_steps(self) -> bool:
        return (self.during, self.every) != ((0, 1), 1)

    @property
    def needs_every_step(self) -> bool:
        """Whether it counts on a block's many steps, as the paper's guidance does."""
        return self.steers and (self.has_own_steps or isinstance(self.rule, PaperRule))

    @property
    def has_default_rule(self) -> bool:
        return (self.rule, self.scale) == (DefaultRule(), DEFAULT_STRENGTH)

    @property
    def is_for_blocks(self) -> bool:
        """Whether it is written for a block, or set up as in the SSD-LM paper."""
        is_own = self.steers and self.text_score is None
        return is_own or isinstance(self.rule, PaperRule) or not self.reads_context

    @property
    def has_goal(self) -> bool:
        return self.text_score is not None and self.text_score.has_goal

    def steps_of(self, steps: int) -> Bool[np.ndarray, " steps"]:
        """Which of a block's steps `during` and `every` choose."""
        start, stop = self.during
        if not (inside := [index for index in range(steps) if start <= index / steps < stop]):
            raise InputError(
                f"None of the {steps} steps is in the guide's range, {start} to {stop}."
            )
        return np.isin(np.arange(steps), inside[:: self.every])


class Guide:
    """Steers sampling toward a higher `score(draft)`, which is written in JAX.

    Args:
        score: A differentiable function from a `Draft` to one number.
        params: Arrays that the score reads as `draft.params`. They are arguments of the compiled
            sampler, whereas arrays that the score closes over are compiled into it.
        targets: An array with an entry for each prompt, which the score reads as `draft.target`.
        strength: The most, in nats, that a step moves a logit, whatever the scale of the score.
            It is 8 by default.
        weight: Chooses the SSD-LM paper's rule, logits += λ · ∇ score, and is its λ.
            A Diffusion-LM takes only this, as the score's factor in control, by default 1.
        during: The part of each block's steps to guide, from 0 (the first) to 1 (the last).
        every: Guide only every so many of those steps.
        rule: How the gradient changes the logits. By default it is `extend.DefaultRule()`, which
            chooses among the tokens that the model finds plausible.
    """

    def __init__(
        self,
        score: Score,
        *,
        params: Any = None,
        targets: Any = None,
        strength: float | None = None,
        weight: float | None = None,
        during: Sequence[float] = (0.0, 1.0),
        every: int = 1,
        rule: Rule | None = None,
    ) -> None:
        if not callable(score):
            raise InputError(f"A guide's score must be a function, not {score!r}.")
        if weight is not None and not (strength is rule is None):
            raise InputError("A weight chooses the paper's rule, so it takes no strength or rule.")
        if not isinstance(rule, Rule | None):
            raise InputError(f"A guide's rule is an instance of extend.Rule, not {rule!r:.60}.")
        targets = None if targets is None else np.asarray(targets)
        if targets is not None and targets.dtype.kind not in "biuf":
            raise InputError("A guide's targets must be numbers, such as token ids.")
        if weight is None:
            name, scale = "strength", DEFAULT_STRENGTH if strength is None else strength
        else:
            name, scale, rule = "weight", weight, PaperRule()
        scale = check_value(f"A guide's {name}", scale, float, NOT_NEGATIVE)
        every = check_value("A guide's every", every, int, POSITIVE)
        ends = [
            check_value("A guide's range", x, float, between(0, 1))
            for x in np.ravel(during).tolist()
        ]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise InputError(f"A guide's range is a start and a later stop, not {during}.")
        check_fields(rule := rule or DefaultRule())
        self._spec = GuideSpec(score, params, targets, rule, scale, tuple(ends), every)


def spec_of(guide: Guide) -> GuideSpec:
    return guide._spec


def from_classifier(guide: Guide, **fields: Any) -> Guide:
    """Sets the fields of its spec that only a classifier's guide has."""
    guide._spec = dataclasses.replace(guide._spec, **fields)
    return guide
