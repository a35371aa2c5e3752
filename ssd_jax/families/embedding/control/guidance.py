"""Diffusion-LM's control: Adagrad on the next latents, toward the guides' scores and fluency."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.embedding.network import Embeddings
from ssd_jax.families.embedding.sampler import LatentPrediction
from ssd_jax.guidance.gradient import BoundGuide, GradientGuidance, GuideState
from ssd_jax.guidance.guide import Draft, GuideSpec, value_of
from ssd_jax.guidance.rules import PaperRule
from ssd_jax.protocols import Step
from ssd_jax.utils.errors import InputError

Latents = Float[Array, "length size"]


class Adagrad(NamedTuple):
    updates: Int[Array, ""]
    rate: Float[Array, ""]
    fluency_weight: Float[Array, ""]

    @classmethod
    def create(cls, settings: SampleConfig) -> "Adagrad":
        rate, weight = jnp.float32([settings.control_rate, settings.fluency_weight])
        return cls(jnp.int32(settings.control_updates), rate, weight)

    def maximize(
        self,
        score: Callable[[Latents], Float[Array, ""]],
        start: Latents,
        mean: Latents,
        deviation: Float[Array, ""],
    ) -> Latents:
        """Raises λ · log N(x; mean, deviation²) + score(x) (Li et al. 2022, section 5.1)."""

        def update(_: Any, carried: tuple[Latents, Latents]) -> tuple[Latents, Latents]:
            x, squares = carried
            of_score = jax.grad(score)(x)
            of_fluency = self.fluency_weight * (mean - x) / deviation**2
            # A row that is asked for nothing must not depend on having guided batch-mates.
            gradient = of_score + of_score.any() * of_fluency
            squares += gradient**2
            return x + self.rate * gradient * jax.lax.rsqrt(squares), squares

        return jax.lax.fori_loop(0, self.updates, update, (start, jnp.full_like(start, 1e-10)))[0]


class LatentGuidance(GradientGuidance):
    """Moves x_s at the positions that aren't known. The scores of several guides are summed."""

    embeddings: Embeddings
    adagrad: Adagrad

    @classmethod
    def create(
        cls, specs: Sequence[GuideSpec], embeddings: Embeddings, settings: SampleConfig
    ) -> Self:
        guides = []
        for spec in specs:
            has_weight = isinstance(spec.rule, PaperRule)
            if not (has_weight or spec.has_default_rule):
                raise InputError(
                    "A guide of a Diffusion-LM takes a weight, and no strength or rule."
                )
            active = spec.steps_of(settings.steps)
            active[-1] = False  # the last step's prediction is the result, so nothing follows it
            if not active.any():
                raise InputError(
                    "Guides and classifiers act between two steps. Set steps to 2 or more, "
                    "and start a guide's range before the last step."
                )
            weight = jnp.float32(spec.scale if has_weight else 1)
            guides.append(BoundGuide(spec.params, weight, active, spec.score))
        return cls(tuple(guides), embeddings, Adagrad.create(settings))

    def __call__(
        self, prediction: LatentPrediction, step: Step, states: tuple[GuideState, ...]
    ) -> tuple[LatentPrediction, tuple[GuideState, ...]]:
        is_due = jnp.array([guide.active for guide in self.guides])[:, step.number].any()
        move = functools.partial(self._move_row, step.number, prediction.time, prediction.deviation)
        targets = tuple(state.target for state in states)
        rows = prediction.x_s, prediction.mean, step.context.tokens, targets
        x_s = jax.lax.cond(is_due, jax.vmap(move), lambda *x: x[0], *rows)
        # The guides share one gradient here, so it shows only whether any of them has one.
        has_moved = (x_s != prediction.x_s).any(axis=(1, 2))
        after = (state._replace(has_gradient=state.has_gradient | has_moved) for state in states)
        return prediction._replace(x_s=x_s), tuple(after)

    def _move_row(
        self,
        number: Any,
        time: Float[Array, ""],
        deviation: Float[Array, ""],
        x_s: Latents,
        mean: Latents,
        known: Int[Array, " length"],
        targets: tuple[Any, ...],
    ) -> Latents:
        def score(x: Latents) -> Float[Array, ""]:
            probs, total = jax.nn.softmax(self.embeddings.rounding(x))[:, :-1], jnp.float32(0)
            for guide, target in zip(self.guides, targets, strict=True):
                draft = Draft(probs, known[:0], jnp.int32(0), time, guide.params, target, x)
                total += (
                    jnp.asarray(guide.active)[number] * guide.scale * value_of(guide.score, draft)
                )
            return total

        moved = self.adagrad.maximize(score, x_s, mean, deviation)
        return jnp.where((known >= 0)[:, None], x_s, moved)
