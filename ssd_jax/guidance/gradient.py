"""Guidance by the gradients of guides, which are added to a prediction's logits."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from ssd_jax import parallel
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.guide import Draft, GuideSpec, Score, value_of
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.guidance.rules import Rule
from ssd_jax.protocols import Blocks, Context, Step
from ssd_jax.utils import backend
from ssd_jax.utils.rows import update_rows

log = logging.getLogger(__name__)

_ROWS_AT_ONCE_ON_A_CPU = 4
_SHORTEST_CUT = 16  # of a context. Each length is traced and compiled, which takes seconds.
_RULED_OUT = -1e29

State = TypeVar("State")


class BoundGuide(struct.PyTreeNode):
    """A guide as the compiled loop takes it: a pytree, with the steps at which it is active."""

    params: Any
    scale: Float[ArrayLike, ""]
    active: Bool[ArrayLike, " steps"]  # at which it moves the prediction
    score: Score = struct.field(pytree_node=False)
    # Only for guidance of logits:
    rule: Rule = Rule()
    fresh: Bool[ArrayLike, " steps"] | None = None  # at which it takes a gradient
    period: Int[ArrayLike, ""] = 1  # a block takes none unless this divides the tokens before it
    goal: Float[ArrayLike, ""] = math.inf  # it stops once the score is this high
    trims_context: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def for_logits(cls, spec: GuideSpec, tokenizer: Tokenizer, blocks: Blocks) -> Self:
        rule, chosen = spec.rule, spec.steps_of(blocks.steps)
        active, fresh = chosen.copy(), chosen.copy()
        active[chosen], fresh[chosen] = rule.schedule(int(chosen.sum()))
        params = spec.params
        if spec.params_for:
            params = spec.params_for(tokenizer, blocks.block_size, rule.pools_positions)
        goal = spec.text_score.goal if spec.text_score and rule.stops_at_goal else math.inf
        numbers = np.int32(tokens_per_gradient(spec, blocks)), np.float32(goal)
        # Without a cache, the context is padded very little already.
        trims = blocks.caches_context and spec.reads_context
        return cls(params, np.float32(spec.scale), active, spec.score, rule, fresh, *numbers, trims)


def tokens_per_gradient(spec: GuideSpec, blocks: Blocks) -> int:
    return spec.rule.tokens_per_gradient if spec.text_score and blocks.block_size == 1 else 1


class GuideState(NamedTuple):
    """What one guide keeps for each sample."""

    target: Any
    has_gradient: Bool[ArrayLike, " batch"]  # whether any gradient so far was other than zero
    is_met: Bool[ArrayLike, " batch"]  # its goal, after which it takes no gradient
    direction: Float[ArrayLike, "batch block vocab"] | None  # of the last gradient


def first_states(
    specs: Sequence[GuideSpec], prompts: int, block: tuple[int, int] | None = None
) -> tuple[GuideState, ...]:
    """Each guide's state for every prompt. `block` is the shape of the logits that it steers."""
    zeros = np.broadcast_to(np.float32(0), (prompts, *block)) if block else None
    return tuple(GuideState(x.targets, *np.zeros((2, prompts), bool), zeros) for x in specs)  # type: ignore[call-arg]


class GradientCheck:
    """Warns, once, of a guide whose gradient was zero at every step of the first batch."""

    def __init__(self, specs: Sequence[GuideSpec]) -> None:
        self._steering = [(n, spec) for n, spec in enumerate(specs, start=1) if spec.steers]

    def __call__(self, guidance_states: tuple[Any, ...]) -> None:
        states = jax.tree.leaves(guidance_states, lambda x: isinstance(x, GuideState))
        states = [each for each in states if isinstance(each, GuideState)]
        for (number, spec), state in zip(self._steering, states, strict=False):
            if not spec.checksum and not parallel.to_host(state.has_gradient).any():
                log.warning(
                    f"Guide {number} has no gradient, so it steers nothing. "
                    "An argmax or a comparison has none. Write its score in terms of draft.probs, "
                    "or score the text in plain Python, with generate(rewards=[function])."
                )
        self._steering = []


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
    """The gradients of several guides are taken at the same logits, and their shifts summed."""

    # In a model of pairs, the token before a response. Guides don't see the prompt before it.
    separator: int | None = struct.field(pytree_node=False, default=None)

    def __call__(
        self, prediction: TokenPrediction, step: Step, states: tuple[GuideState, ...]
    ) -> tuple[TokenPrediction, tuple[GuideState, ...]]:
        step = step._replace(context=without_prompt(step.context, self.separator))
        shifts, after = zip(
            *(_shift(x, prediction, step, own) for x, own in zip(self.guides, states, strict=True)),
            strict=True,
        )
        return prediction._replace(logits=sum(shifts, prediction.logits)), after


def without_prompt(context: Context, separator: int | None) -> Context:
    return context if separator is None else context.without_first(context.index_of(separator))


def _shift(
    guide: BoundGuide, prediction: TokenPrediction, step: Step, state: GuideState
) -> tuple[Float[Array, "batch block vocab"], GuideState]:
    """What a guide adds to the logits. It runs only on the rows that are due a new gradient."""
    is_due = jnp.asarray(guide.fresh)[step.number] & (step.written % guide.period == 0)
    is_due &= jnp.asarray(step.is_writing) & ~jnp.asarray(state.is_met)
    gradient = functools.partial(_with_gradient, guide, prediction.time)
    state = on_due_rows(
        guide, gradient, prediction.logits, step.context, state, is_due, _ROWS_AT_ONCE_ON_A_CPU
    )
    scaled = jnp.asarray(state.direction) * guide.scale
    shift = jax.vmap(guide.rule.shift)(scaled, prediction.logits, step.context)
    return jnp.where(jnp.asarray(guide.active)[step.number], shift, 0), state


def _with_gradient(
    guide: BoundGuide,
    time: Float[Array, ""],
    logits: Float[Array, "block vocab"],
    context: Context,
    state: GuideState,
) -> GuideState:
    """One row's state, with the direction of a new gradient."""

    def score(probs: Float[Array, "block vocab"]) -> Float[Array, ""]:
        return value_of(guide.score, Draft(probs, *context, time, guide.params, state.target))

    # A settled position has ruled out all its other tokens, and a score may take their logs.
    is_out = logits < _RULED_OUT
    probs = jax.nn.softmax(jnp.where(is_out, logits.max(axis=1, keepdims=True) - 30, logits))
    value, gradient = jax.value_and_grad(score)(probs)
    gradient = jnp.where((~is_out).sum(axis=1, keepdims=True) == 1, 0, gradient)
    is_met = value >= guide.goal
    direction = jnp.where(is_met, 0, guide.rule.direction(gradient, probs))
    return GuideState(state.target, state.has_gradient | gradient.any(), is_met, direction)


def on_due_rows(
    guide: BoundGuide,
    update: Callable[[Array, Context, State], State],
    blocks: Shaped[Array, "batch block ..."],
    context: Context,
    state: State,
    is_due: Bool[Array, " batch"],
    rows_on_a_cpu: int,
) -> State:
    """Applies `update` to the due rows. A CPU takes a few at a time, so the others cost nothing."""
    capacity, is_cpu = context.tokens.shape[1], backend.platform() == "cpu"
    count = min(rows_on_a_cpu, len(is_due)) if is_cpu else len(is_due)
    # A classifier costs as much on padding as on text, so it gets a context cut close to size.
    cuts = (capacity >> 2, capacity >> 1) if guide.trims_context else ()
    sizes = [*(size for size in cuts if size >= _SHORTEST_CUT), capacity]

    def trimmed(size: int, blocks: Array, context: Context, state: State) -> State:
        rows = blocks, context._replace(tokens=context.tokens[:, :size]), state
        if count > 1:
            return jax.vmap(update)(*rows)
        # Under vmap, both branches of a cond would run.
        return jax.tree.map(lambda x: x[None], update(*jax.tree.map(lambda x: x[0], rows)))

    def update_some(inputs: tuple[Array, Context, Array], state: State) -> State:
        *own, lengths = inputs
        fitting = (lengths.max() > jnp.array(sizes[:-1], int)).sum()
        return jax.lax.switch(fitting, [functools.partial(trimmed, x) for x in sizes], *own, state)

    inputs = blocks, context, context.lengths * is_due
    return update_rows(update_some, inputs, state, is_due, count, context.lengths)
