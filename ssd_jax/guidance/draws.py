"""Guidance under the joint projection, where a draw is text that a classifier can read.

So the pass that gives a gradient also gives a score. A step draws its block several times, each
time shifted by the gradients at the draws before, and keeps the draw that scores best.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ssd_jax.guidance.gradient import BoundGuide, on_due_rows, without_prompt
from ssd_jax.guidance.guide import Draft, GuideSpec, value_of
from ssd_jax.guidance.projection import Choice, Filter, TokenPrediction, forcing
from ssd_jax.guidance.rules import DefaultRule
from ssd_jax.protocols import NO_TOKEN, NOT_FINITE, Context, Step

# The last step's best draw stands as far as a token that has since lost so many nats.
_MOST_LOST = 1.0


class Reading(NamedTuple):
    """What one guide made of each row's latest draw."""

    score: Float[Array, "*batch"]
    direction: Float[Array, "*batch 1 vocab"]  # of all the gradients so far, the latest most


class Best(NamedTuple):
    tokens: Int[Array, "batch block"]
    log_probs: Float[Array, "batch block"]  # unguided
    merit: Float[Array, " batch"]  # by the guides alone
    is_met: Bool[Array, " batch"]


class DrawState(NamedTuple):
    readings: tuple[Reading, ...]
    best: Best

    @classmethod
    def first(cls, guides: int, prompts: int, block: int, vocab: int) -> Self:
        def zeros(*shape: int, dtype: Any = np.float32) -> Any:
            return np.broadcast_to(dtype(0), (prompts, *shape))

        best = Best(zeros(block, dtype=np.int32), zeros(block), zeros(), zeros(dtype=np.bool_))
        return cls((Reading(zeros(), zeros(1, vocab)),) * guides, best)


def reads_draws(specs: Sequence[GuideSpec]) -> bool:
    """A guide of the user's own may need the probabilities that a draw sets to 0."""
    return all(x.text_score and isinstance(x.rule, DefaultRule) and x.rule.draws for x in specs)


class DrawGuidance(struct.PyTreeNode):
    guides: tuple[BoundGuide, ...]
    end_ids: Int[ArrayLike, " ends"]
    separator: int | None = struct.field(pytree_node=False, default=None)

    last_step = -1

    def advance(self, state: DrawState, *_: Any) -> DrawState:
        return state

    def __call__(
        self, prediction: TokenPrediction, step: Step, state: DrawState
    ) -> tuple[TokenPrediction, DrawState]:
        context, last = without_prompt(step.context, self.separator), state.best
        log_probs, entropies = _log_probs(prediction, last.tokens)
        stands = jnp.cumsum(log_probs < last.log_probs - _MOST_LOST, axis=1) == 0
        stands &= step.number > 0
        rule: Any = jax.tree.map(lambda *x: jnp.max(jnp.array(x)), *map(_numbers, self.guides))
        # The fewer positions are still open, the fewer draws there are.
        most = jnp.ceil(rule["draws"] * (entropies > 0).mean(axis=1)).clip(1) * step.is_writing

        def is_wanted(number: Int[Array, ""], best: Best) -> Bool[Array, " batch"]:
            return (number < most) & ((number == 0) | ~jnp.asarray(best.is_met))

        def draw(before: tuple[Array, Array, DrawState]) -> tuple[Array, Array, DrawState]:
            number, best_total, (readings, best) = before
            logits = forcing(prediction.logits, last.tokens, stands & (number == 0))
            keys = jnp.vectorize(jax.random.fold_in)(prediction.keys, number)
            own = prediction._replace(logits=logits, keys=keys)
            tokens = own.draw(self._shifts(readings, context))[1].tokens

            text = self._until_end(tokens)
            is_known = (text == self._until_end(best.tokens)).all(1) & (step.number + number > 0)
            is_read = is_wanted(number, best) & ~is_known
            readings = tuple(
                on_due_rows(
                    x, functools.partial(_read, x, prediction.time), text, context, y, is_read, 1
                )
                for x, y in zip(self.guides, readings, strict=True)
            )
            log_probs, entropies = _log_probs(prediction, tokens)
            merit, is_met = self._merit(readings, (text == NO_TOKEN).any(axis=1))
            new = _where(
                is_known,
                best._replace(tokens=tokens, log_probs=log_probs),
                Best(tokens, log_probs, merit, is_met),
            )
            surprise = jnp.maximum(-log_probs - entropies, 0).sum(axis=1, where=text != NO_TOKEN)
            total = new.merit - rule["fluency"] * surprise
            wins = is_wanted(number, best) & ((number == 0) | (total > best_total))
            wins |= (tokens == NOT_FINITE).any(axis=1)  # so that the host hears of it
            best_total, best = _where(wins, (total, new), (best_total, best))
            return number + 1, best_total, DrawState(readings, best)

        first = jnp.int32(0), jnp.zeros(len(most)), state
        *_, state = jax.lax.while_loop(lambda x: is_wanted(x[0], x[2].best).any(), draw, first)
        chosen = jax.nn.one_hot(state.best.tokens, prediction.logits.shape[-1], dtype=bool)
        return prediction._replace(forced=Choice(chosen, state.best.tokens)), state

    def _shifts(self, readings: Sequence[Reading], context: Context) -> Filter:
        """Each rule shifts one position at a time, and takes the draw so far for its context."""

        def apply(text: Context, _: Array, logits: Float[Array, "batch vocab"]) -> Array:
            shifts = [
                jax.vmap(x.rule.shift)(y.direction * x.scale, logits[:, None], text)[:, 0]
                for x, y in zip(self.guides, readings, strict=True)
            ]
            return sum(shifts, logits)

        def advance(text: Context, _: Array, tokens: Int[Array, " batch"]) -> Context:
            longer = text.tokens.at[jnp.arange(len(tokens)), text.lengths].set(tokens, mode="drop")
            return Context(longer, text.lengths + 1)

        return Filter(context, apply, advance)

    def _until_end(self, tokens: Int[Array, "batch block"]) -> Int[Array, "batch block"]:
        return jnp.where(jnp.cumsum(jnp.isin(tokens, self.end_ids), axis=1) > 0, NO_TOKEN, tokens)

    def _merit(
        self, readings: Sequence[Reading], ends: Bool[Array, " batch"]
    ) -> tuple[Float[Array, " batch"], Bool[Array, " batch"]]:
        """A label counts by its log odds, as far as its aim. Any other score counts as it is."""
        merit, is_met = jnp.zeros(len(ends)), jnp.ones(len(ends), bool)
        for guide, (score, _) in zip(self.guides, readings, strict=True):
            odds, aim = _log_odds(score), _aim(guide)
            own = jnp.minimum(odds, aim) - _numbers(guide)["ending"] * (ends & (odds < aim))
            merit += jnp.where(jnp.isfinite(guide.goal), own, score)
            is_met &= odds >= aim
        return merit, is_met


def _numbers(guide: BoundGuide) -> dict[str, Any]:
    return {name: getattr(guide.rule, name) for name in ("draws", "margin", "fluency", "ending")}


def _log_odds(log_prob: Float[ArrayLike, "*any"]) -> Float[Array, "*any"]:
    return jnp.subtract(log_prob, jnp.log(-jnp.expm1(jnp.minimum(log_prob, -1e-30))))


def _aim(guide: BoundGuide) -> Float[Array, ""]:
    """The log odds at which a guide rests. They are infinite for a score with no goal."""
    return _log_odds(guide.goal) + _numbers(guide)["margin"]


def _where(rows: Bool[Array, " batch"], these: Any, others: Any) -> Any:
    return jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: rows, these), these, others)


def _log_probs(
    prediction: TokenPrediction, tokens: Int[Array, "batch block"]
) -> tuple[Float[Array, "batch block"], Float[Array, "batch block"]]:
    """Each token's log-probability with no guide, and the entropy there, which is 0 if settled."""
    assert prediction.joint is not None
    positions = jnp.arange(tokens.shape[1])
    corrections = jax.vmap(prediction.joint.correction, (0, None), 1)(positions, tokens)
    log_probs = jax.nn.log_softmax(prediction.logits + corrections)
    own = jnp.take_along_axis(log_probs, tokens[..., None], axis=2, mode="clip")[..., 0]
    return own, -(jnp.exp(log_probs) * log_probs).sum(axis=2)


def _read(
    guide: BoundGuide,
    time: Float[Array, ""],
    tokens: Int[Array, " block"],
    context: Context,
    before: Reading,
) -> Reading:
    """One row's score, and one direction for all of its positions, which is steadier."""

    def score(probs: Float[Array, "block vocab"]) -> Float[Array, ""]:
        return value_of(guide.score, Draft(probs, *context, time, guide.params, None))

    probs = jax.nn.one_hot(tokens, jnp.shape(before.direction)[-1])
    value, pull_back = jax.vjp(score, probs)

    def direction() -> Float[Array, "1 vocab"]:
        gradient = pull_back(jnp.ones_like(value))[0].mean(axis=0, keepdims=True)
        mean = probs.sum(axis=0, keepdims=True) / jnp.maximum(probs.sum(), 1)
        total = before.direction + guide.rule.direction(gradient, mean)
        return total / jnp.maximum(jnp.abs(total).max(), 1e-30)

    # A guide at its aim rests, and so needs no backward pass.
    rests = _log_odds(value) >= _aim(guide)
    return Reading(value, jax.lax.cond(rests, lambda: jnp.zeros_like(before.direction), direction))
