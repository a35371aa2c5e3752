"""A guide is a differentiable score of a block. Its gradient moves logits, or latents."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ssd_jax.config.rules import NOT_NEGATIVE, POSITIVE, between, check_value
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError

DEFAULT_STRENGTH = 8.0


class _Default(int):
    """Tells a default from the same number given on purpose."""


_ALL_STEPS, _EVERY_STEP = (0.0, 1.0), _Default(1)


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
Rule = Literal["automatic", "strength", "weight"]  # how a gradient becomes a shift of the logits


class BoundGuide(struct.PyTreeNode):
    """A guide as the compiled loop takes it: a pytree, with the steps at which it is active."""

    params: Any
    scale: Float[Array, ""]  # its strength or its weight
    active: Bool[ArrayLike, " steps"]  # at which it moves the prediction
    fresh: Bool[ArrayLike, " steps"]  # at which it takes a gradient; the others reuse the last
    period: Int[ArrayLike, ""]  # a block takes none unless this divides the tokens before it
    met_at: Float[ArrayLike, ""]  # under the automatic rule, it stops once the score is this high
    score: Score = struct.field(pytree_node=False)
    rule: Rule = struct.field(pytree_node=False)
    trims_context: bool = struct.field(pytree_node=False, default=True)
    # Whether it runs on every row at every step, with no branch for a GPU to wait at.
    always_runs: bool = struct.field(pytree_node=False, default=False)

    def value(self, draft: Draft) -> Float[Array, ""]:
        try:
            value = self.score(draft)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"A guide's score must be written in JAX, and this one raised "
                f"{type(error).__name__}. To score the text in plain Python, with no gradient, "
                "use generate(rewards=[function])."
            ) from error
        if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise InputError(f"A guide must give one float, and gave {jax.typeof(value)}.")
        return value


class TextScorer(NamedTuple):
    """What a guide has when it comes from a classifier of text, or from an embedder."""

    params_for: Callable[[Tokenizer, int], Any]  # given the model's tokenizer and block size
    score_texts: Callable[[Sequence[str]], Float[np.ndarray, " texts"]]  # for ranking
    reads_context: bool
    met_at: float  # the score that is good enough; infinite if higher is always better

    def shortfalls(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        """How far each text is from its label, in log odds, which tell 0.99 from 0.999."""
        log_probs = np.append(
            np.minimum(self.score_texts(texts), self.met_at, dtype=float), self.met_at
        )
        odds = log_probs - np.log(-np.expm1(log_probs))
        return odds[-1] - odds[:-1]


@dataclasses.dataclass(frozen=True, eq=False)
class GuideSpec:
    """A `Guide`'s checked arguments."""

    score: Score
    params: Any
    targets: np.ndarray | None
    strength: float | None
    weight: float | None
    during: tuple[float, float]
    every: int
    is_automatic: bool  # the user gave none of those four
    text_scorer: TextScorer | None = None
    checksum: Callable[[], int] | None = None  # of a classifier's weights, to know it again by

    @property
    def steers(self) -> bool:
        """False at a strength or a weight of 0, where a guide only ranks."""
        return 0 not in (self.strength, self.weight)

    @property
    def has_default_steps(self) -> bool:
        return (self.during, self.every) == ((0, 1), 1)

    @property
    def needs_blocks(self) -> bool:
        """Whether it is written or set up for diffusion, and not for one token at a time."""
        reads_text = self.text_scorer is not None and self.text_scorer.reads_context
        return not (reads_text and self.is_automatic)

    @property
    def has_goal(self) -> bool:
        """Whether some score is good enough, as a label's is."""
        return self.text_scorer is not None and self.text_scorer.met_at < math.inf

    def bind(self, steps: int, default_scale: float = DEFAULT_STRENGTH) -> BoundGuide:
        start, stop = self.during
        inside = [index for index in range(steps) if start <= index / steps < stop]
        if not inside:
            raise InputError(
                f"None of the {steps} steps is in the guide's range, {start} to {stop}."
            )
        active = np.isin(np.arange(steps), inside[:: self.every])
        scale = next(x for x in (self.weight, self.strength, default_scale) if x is not None)
        by_hand: Rule = "strength" if self.weight is None else "weight"
        rule: Rule = "automatic" if self.is_automatic else by_hand
        met_at = np.float32(self.text_scorer.met_at if self.text_scorer else math.inf)
        steps_and_goal = active, active, np.int32(1), met_at
        return BoundGuide(self.params, jnp.float32(scale), *steps_and_goal, self.score, rule)


class Guide:
    """Steers sampling toward a higher `score(draft)`, which is written in JAX.

    By default the gradient chooses among the tokens that the model finds plausible, which keeps the
    text fluent. With any of the last four arguments it is added as it is, with no safeguard.

    Args:
        score: A differentiable function from a `Draft` to one number.
        params: Arrays that the score reads as `draft.params`. They are arguments of the compiled
            sampler, whereas arrays that the score closes over are compiled into it.
        targets: An array with an entry for each prompt, which the score reads as `draft.target`.
        strength: The most, in nats, that a step moves a logit, whatever the scale of the score.
        weight: In place of `strength`, the SSD-LM paper's λ: logits += λ · ∇ score.
            A Diffusion-LM takes only this, as the score's factor in control, by default 1.
        during: The part of each block's steps to guide, from 0 (the first) to 1 (the last).
        every: Guide only every so many of those steps.
    """

    def __init__(
        self,
        score: Score,
        *,
        params: Any = None,
        targets: Any = None,
        strength: float | None = None,
        weight: float | None = None,
        during: Sequence[float] = _ALL_STEPS,
        every: int = _EVERY_STEP,
    ) -> None:
        is_automatic = strength is weight is None and during is _ALL_STEPS and every is _EVERY_STEP
        if not callable(score):
            raise InputError(f"A guide's score must be a function, not {score!r}.")
        if strength is not None and weight is not None:
            raise InputError("Give a guide a strength or a weight, not both.")
        targets = None if targets is None else np.asarray(targets)
        if targets is not None and targets.dtype.kind not in "biuf":
            raise InputError("A guide's targets must be numbers, such as token ids.")
        strength, weight = (
            None if x is None else check_value(f"A guide's {name}", x, float, NOT_NEGATIVE)
            for name, x in (("strength", strength), ("weight", weight))
        )
        every = int(check_value("A guide's every", every, int, POSITIVE))
        ends = np.ravel(during).tolist()
        ends = [check_value("A guide's range", x, float, between(0, 1)) for x in ends]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise InputError(f"A guide's range is a start and a later stop, not {during}.")
        self._spec = GuideSpec(
            score, params, targets, strength, weight, tuple(ends), every, is_automatic
        )


def spec_of(guide: Guide) -> GuideSpec:
    return guide._spec


def from_classifier(
    guide: Guide, checksum: Callable[[], int], scorer: TextScorer | None = None
) -> Guide:
    """Marks `guide` as a classifier's, which is a classifier of text if it has a `scorer`."""
    guide._spec = dataclasses.replace(guide._spec, text_scorer=scorer, checksum=checksum)
    return guide
