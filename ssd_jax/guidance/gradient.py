"""Guidance by the gradients of guides, which are added to a prediction's logits."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.guide import BoundGuide, Draft, GuideSpec
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.guidance.tilt import normalized_gain, tilt
from ssd_jax.protocols import AnySampler, Step
from ssd_jax.utils import backend

log = logging.getLogger(__name__)

_ROWS_AT_ONCE_ON_A_CPU = 4
_GRADIENT_STEPS = (0, 0.25, 0.5)  # as shares of a block's steps
_GUIDED_SHARE = 0.85  # of a block's steps; the rest are left free to mend its grammar
_TOKENS_PER_GRADIENT = 8  # for a sampler that writes a token at a time


class GuideState(NamedTuple):
    """What one guide keeps for each sample."""

    target: Any
    has_gradient: Bool[ArrayLike, " batch"]  # whether any gradient so far was other than zero
    gain: Float[ArrayLike, "batch block vocab"] | None = None  # the last gradient, kept for reuse
    is_met: Bool[ArrayLike, " batch"] | None = None  # its goal, after which it takes no gradient


def first_states(
    specs: Sequence[GuideSpec], prompts: int, block: tuple[int, int] | None = None
) -> tuple[GuideState, ...]:
    """Each guide's state for every prompt. `block` is the shape of the logits that it steers."""
    zeros = np.broadcast_to(np.float32(0), (prompts, *block)) if block else None
    unseen = np.zeros(prompts, bool)
    automatic = {"gain": zeros, "is_met": unseen}
    return tuple(
        GuideState(x.targets, unseen, **(automatic if x.is_automatic else {})) for x in specs
    )


class GradientCheck:
    """Warns, once, of a guide whose gradient was zero at every step of the first samples."""

    def __init__(self, specs: Sequence[GuideSpec]) -> None:
        steering = [(n, spec) for n, spec in enumerate(specs, start=1) if spec.steers]
        self._suspects = {i: n for i, (n, spec) in enumerate(steering) if not spec.checksum}

    def note(self, guidance_states: tuple[Any, ...]) -> None:
        states = jax.tree.leaves(guidance_states, lambda x: isinstance(x, GuideState))
        for index, state in enumerate(x for x in states if isinstance(x, GuideState)):
            if state.has_gradient:
                self._suspects.pop(index, None)

    def warn(self) -> None:
        while self._suspects:
            log.warning(
                f"Guide {self._suspects.popitem()[1]} has no gradient, so it steers nothing. "
                "An argmax or a comparison has none. Write its score in terms of draft.probs, "
                "or score the text in plain Python, with generate(rewards=[function])."
            )


class GradientGuidance(struct.PyTreeNode):
    """What guidance of logits and of latents share. The state is a `GuideState` for each guide."""

    guides: tuple[BoundGuide, ...]

    @property
    def last_step(self) -> Int[Array, ""]:
        is_active = jnp.array([guide.active for guide in self.guides]).any(axis=0)
        return len(is_active) - 1 - is_active[::-1].argmax()

    def advance(self, state: Any, written: Any, tokens: Any, counts: Any) -> Any:
        return state


class LogitGuidance(GradientGuidance):
    """The gradients of several guides are taken at the same logits, and summed."""

    # In a model of pairs, the token before a response. Guides don't see the prompt before it.
    separator: int | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def create(
        cls,
        specs: Sequence[GuideSpec],
        tokenizer: Tokenizer,
        sampler: AnySampler,
        responds: bool = False,
    ) -> Self:
        guides = []
        for spec in specs:
            # Without a cache, the context is padded very little already.
            guide, trims = spec.bind(sampler.steps), sampler.caches_context
            if scorer := spec.text_scorer:
                reader = scorer.params_for(tokenizer, sampler.block_size)
                guide = guide.replace(params=reader.replace(pools_gradient=spec.is_automatic))
                trims &= scorer.reads_context
            if spec.is_automatic:
                guide = _economical(guide, sampler, bool(scorer))
            always = (
                backend.platform() == "gpu" and not spec.is_automatic and bool(np.all(guide.fresh))
            )
            guides.append(guide.replace(trims_context=trims, always_runs=always))
        return cls(tuple(guides), tokenizer.start_id if responds else None)

    def __call__(
        self, prediction: TokenPrediction, step: Step, states: tuple[GuideState, ...]
    ) -> tuple[TokenPrediction, tuple[GuideState, ...]]:
        if self.separator is not None:
            step = step._replace(
                context=step.context.without_first(step.context.index_of(self.separator))
            )
        shifts, after = zip(
            *(_shift(x, prediction, step, own) for x, own in zip(self.guides, states, strict=True)),
            strict=True,
        )
        return prediction._replace(logits=sum(shifts, prediction.logits)), after


def _economical(guide: BoundGuide, sampler: AnySampler, reads_text: bool) -> BoundGuide:
    """Takes few gradients, reuses each, and leaves a block's last steps unguided."""
    numbers = np.arange(sampler.steps)
    fresh = np.isin(numbers, (np.array(_GRADIENT_STEPS) * sampler.steps).astype(int))
    period = _TOKENS_PER_GRADIENT if reads_text and sampler.block_size == 1 else 1
    active = numbers < _GUIDED_SHARE * sampler.steps
    return guide.replace(active=active, fresh=fresh, period=jnp.int32(period))


def _shift(
    guide: BoundGuide, prediction: TokenPrediction, step: Step, state: GuideState
) -> tuple[Float[Array, "batch block vocab"], GuideState]:
    """What a guide adds to the logits. It runs only on the rows that are due a new gradient."""
    logits, (tokens, lengths) = prediction.logits, step.context
    is_writing = jnp.ones(len(logits), bool) if step.is_writing is None else step.is_writing
    is_due = is_writing & jnp.asarray(guide.fresh)[step.number] & (step.written % guide.period == 0)
    is_met = jnp.zeros_like(is_due) if state.is_met is None else jnp.asarray(state.is_met)
    kept = jnp.zeros_like(logits) if state.gain is None else state.gain
    gradient = functools.partial(_gradient, guide, prediction.time)
    rows = logits, tokens, lengths, state.target
    before = kept, state.has_gradient, is_met
    gain, has_gradient, is_met = _on_due_rows(guide, gradient, rows, is_due & ~is_met, before)
    state = state._replace(has_gradient=has_gradient | state.has_gradient)
    if guide.rule != "automatic":
        return guide.scale * gain, state
    shift = jax.vmap(tilt, (None, 0, 0, 0, 0))(guide.scale, gain, logits, tokens, lengths)
    shift = jnp.where(jnp.asarray(guide.active)[step.number], shift, 0)
    return shift, state._replace(gain=gain, is_met=is_met)


def _on_due_rows(
    guide: BoundGuide, function: Callable[..., Any], rows: Any, is_due: Array, results: Any
) -> Any:
    """Replaces the due rows' `results` by `function`'s, a few rows at a time."""
    _, tokens, lengths, _ = rows
    is_cpu = backend.platform() == "cpu"
    count = min(_ROWS_AT_ONCE_ON_A_CPU, len(is_due)) if is_cpu else len(is_due)
    # A classifier costs as much on padding as on text, so it gets a context cut close to size.
    halvings = range(3 if guide.trims_context else 1)
    sizes = sorted({max(tokens.shape[1] >> each, 1) for each in halvings})

    def trimmed(size: int, logits: Array, tokens: Array, *others: Any) -> Any:
        return jax.vmap(function)(logits, tokens[:, :size], *others)

    def fitting(longest: Int[Array, ""]) -> Int[Array, ""]:
        return (longest > jnp.array(sizes[:-1], int)).sum()

    def update_all(size: int) -> Any:
        choose = functools.partial(jax.vmap(jnp.where), is_due)
        return jax.tree.map(choose, trimmed(size, *rows), results)

    def update_some(number: Array, results: Any) -> Any:
        chosen = jax.lax.dynamic_slice_in_dim(order, number * count, count)
        branches = [functools.partial(trimmed, size) for size in sizes]
        own = jax.tree.map(lambda x: x[chosen], rows)
        new = jax.lax.switch(fitting((lengths * is_due)[chosen].max()), branches, *own)
        places = jnp.where(is_due[chosen], chosen, len(is_due))
        return jax.tree.map(lambda old, x: old.at[places].set(x, mode="drop"), results, new)

    rows, results = jax.tree.map(jnp.asarray, (rows, results))
    if guide.always_runs:
        return update_all(sizes[-1])
    if count == len(is_due):
        branches: Any = [lambda: results, *(functools.partial(update_all, size) for size in sizes)]
        return jax.lax.switch(is_due.any() * (1 + fitting((lengths * is_due).max())), branches)
    order = jnp.argsort(jnp.where(is_due, lengths, tokens.shape[1] + 1))
    return jax.lax.fori_loop(0, -(-is_due.sum() // count), update_some, results)


def _gradient(
    guide: BoundGuide,
    time: Float[Array, ""],
    logits: Float[Array, "block vocab"],
    context: Int[Array, " capacity"],
    length: Int[Array, ""],
    target: Any,
) -> tuple[Float[Array, "block vocab"], Bool[Array, ""], Bool[Array, ""]]:
    """One row's gradient in its rule's form, whether it is other than 0, and if the goal is met."""

    def score(probs: Float[Array, "block vocab"]) -> Float[Array, ""]:
        return guide.value(Draft(probs, context, length, time, guide.params, target))

    if guide.rule == "weight":  # the SSD-LM paper's
        gradient = jax.grad(lambda x: score(jax.nn.softmax(x)))(logits)
        return gradient, gradient.any(), jnp.bool(False)
    probs = jax.nn.softmax(logits)
    value, gradient = jax.value_and_grad(score)(probs)
    is_met = (guide.rule == "automatic") & (value >= guide.met_at)
    return jnp.where(is_met, 0, normalized_gain(gradient, probs)), gradient.any(), is_met
