"""Guidance by the gradients of guides, which are added to a prediction's logits."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.guide import BoundGuide, Draft, GuideSpec
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.protocols import AnySampler, Step


class GradientGuidance(struct.PyTreeNode):
    """What guidance of logits and of latents share. The state is each guide's targets."""

    guides: tuple[BoundGuide, ...]

    @property
    def last_step(self) -> Int[Array, ""]:
        is_active = jnp.array([guide.active for guide in self.guides]).any(axis=0)
        return len(is_active) - 1 - is_active[::-1].argmax()

    def advance(self, state: Any, written: Any, tokens: Any, counts: Any) -> Any:
        return state


class LogitGuidance(GradientGuidance):
    """The gradients of several guides are taken at the same logits, and summed."""

    @classmethod
    def create(cls, specs: Sequence[GuideSpec], tokenizer: Tokenizer, sampler: AnySampler) -> Self:
        guides = []
        for spec in specs:
            # Without a cache, the context is padded very little already.
            guide, trims = spec.bind(sampler.steps), sampler.caches_context
            if scorer := spec.text_scorer:
                guide = guide.replace(params=scorer.params_for(tokenizer, sampler.block_size))
                trims &= scorer.reads_context
            guides.append(guide.replace(trims_context=trims))
        return cls(tuple(guides))

    def __call__(self, prediction: TokenPrediction, step: Step, state: Any) -> TokenPrediction:
        pairs = zip(self.guides, state, strict=True)
        shifts = (_shift(guide, prediction, step, targets) for guide, targets in pairs)
        return prediction._replace(logits=sum(shifts, prediction.logits))


def _shift(
    guide: BoundGuide, prediction: TokenPrediction, step: Step, targets: Any
) -> Float[Array, "batch block vocab"]:
    """What a guide adds to the logits. At a step where it is inactive, nothing of it runs."""
    tokens, lengths = step.context
    # A classifier costs as much on padding as on text, so it gets a context cut close to size.
    halvings = range(4 if guide.trims_context else 1)
    sizes = sorted({max(tokens.shape[1] >> each, 1) for each in halvings})

    def guided(size: int) -> Array:
        rows = prediction.logits, tokens[:, :size], lengths, targets
        return jax.vmap(functools.partial(_shift_row, guide, prediction.time))(*rows)

    fitting = jnp.searchsorted(jnp.array(sizes[:-1], int), lengths.max())
    branches = [functools.partial(jnp.zeros_like, prediction.logits)]
    branches += [functools.partial(guided, size) for size in sizes]
    is_active = jnp.asarray(guide.active)[step.number]
    return jax.lax.switch(jnp.where(is_active, 1 + fitting, 0), branches)


def _shift_row(
    guide: BoundGuide,
    time: Float[Array, ""],
    logits: Float[Array, "block vocab"],
    context: Int[Array, " capacity"],
    length: Int[Array, ""],
    target: Any,
) -> Float[Array, "block vocab"]:
    def score(probs: Float[Array, "block vocab"]) -> Float[Array, ""]:
        return guide.value(Draft(probs, context, length, time, guide.params, target))

    if guide.is_weighted:  # the SSD-LM paper's rule
        return guide.scale * jax.grad(lambda x: score(jax.nn.softmax(x)))(logits)

    # The gradient in the logits is this gain times the probability, so it can hardly raise
    # a token that is unlikely so far. The gain itself is the natural gradient.
    probs = jax.nn.softmax(logits)
    gain = jax.grad(score)(probs)
    mean = (probs * gain).sum(axis=-1, keepdims=True)
    rounding = 1e-4 * jnp.abs(mean).max() + 1e-30  # rounding error must not be scaled up
    gain -= mean
    return guide.scale * gain / jnp.maximum(jnp.abs(gain).max(), rounding)
