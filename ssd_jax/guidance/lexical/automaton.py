"""Projects a block onto the texts that an automaton accepts.

A backward pass over the block sums the probability of all the ways to go on from each state, as if
the positions were independent. The projection then picks each token given the ones before it.
So every step's block obeys the rules.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.guidance.lexical.patterns import DONE, START
from ssd_jax.guidance.projection import Filter, TokenPrediction
from ssd_jax.protocols import Step

# The penalty, in nats, for each required token that a block leaves to later ones. It grows with
# each free token, or a word that is seldom likely would be put off until the text had ended.
_FIRST_COST, _COST_PER_FREE_TOKEN, _MOST_COST = 3.0, 0.25, 12.0


class ConstraintGuidance(NamedTuple):
    """An automaton on tokens. A sample's guidance state is its state in the automaton."""

    kinds: Int[Array, " vocab"]  # each token's class; those of a kind have the same transitions
    moves: Int[Array, "3 states kinds"]  # next states: before `limits`, between them, and after
    limits: Int[Array, "2"]  # the least and the greatest length, in tokens
    can_finish: Bool[Array, "written states"]  # whether a text can still meet every rule from there
    owed: Float[Array, " states"]  # the fewest tokens that lead from there to meeting the rules
    late_cost: Float[Array, ""]  # of not ending the text when under half a block is left
    pace: Float[Array, ""]  # the required tokens that fall due with each free token

    @property
    def last_step(self) -> int:
        return -1

    def __call__(
        self, prediction: TokenPrediction, step: Step, state: Int[Array, " batch"]
    ) -> tuple[TokenPrediction, Int[Array, " batch"]]:
        futures = jax.vmap(self._futures)(step.written, state, prediction.logits)

        def apply(at: Array, position: Array, logits: Array) -> Array:
            moves = self.moves[self._stage(step.written + position), at]
            return logits + jnp.take_along_axis(futures[:, position], moves, axis=1)[:, self.kinds]

        def advance(at: Array, position: Array, tokens: Array) -> Array:
            return self.moves[self._stage(step.written + position), at, self.kinds[tokens]]

        rules = Filter(state, apply, advance)
        if prediction.joint is not None:
            return prediction._replace(filters=(*prediction.filters, rules)), state
        logits, choice = prediction.draw(rules)  # self-conditioning then sees the rules too
        return prediction._replace(logits=logits, forced=choice), state

    def advance(
        self,
        state: Int[Array, " batch"],
        written: Int[Array, " batch"],
        tokens: Int[Array, "batch block"],
        counts: Int[Array, " batch"],
    ) -> Int[Array, " batch"]:
        def read(position: Array, at: Array) -> Array:
            moved = self.moves[self._stage(written + position), at, self.kinds[tokens[:, position]]]
            return jnp.where(position < counts, moved, at)

        return jax.lax.fori_loop(0, tokens.shape[1], read, state)

    def _futures(
        self, written: Int[Array, ""], state: Int[Array, ""], logits: Float[Array, "block vocab"]
    ) -> Float[Array, "block states"]:
        """For one row, the log weight of being in each state after each position."""
        stages = self._stage(written + jnp.arange(len(logits)))

        def backward(future: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
            stage, mass = position
            return jax.nn.logsumexp(mass[None, :] + future[self.moves[stage]], axis=1), future

        masses = jax.vmap(self._log_mass)(logits)
        final = self._final_log_weights(written, state, len(logits))
        return jax.lax.scan(backward, final, (stages, masses), reverse=True)[1]

    def _stage(self, places: Int[Array, " n"]) -> Int[Array, " n"]:
        """The index into `moves` for each position: how many of `limits` it has reached."""
        return (places[:, None] >= self.limits[None, :]).sum(axis=1)

    def _final_log_weights(
        self, written: Int[Array, ""], state: Int[Array, ""], size: int
    ) -> Float[Array, " states"]:
        """The log weight of ending the block in each state."""
        after, most = written + size, self.limits[1]
        is_late = (most - after < size / 2) & (jnp.arange(len(self.owed)) != DONE)
        free = after - (self.owed[START] - self.owed[state])
        cost = jnp.clip(_FIRST_COST + _COST_PER_FREE_TOKEN * free, _FIRST_COST, _MOST_COST)
        # A token that is due costs the most, so the words come one by one and not all at the limit.
        left = jnp.minimum(self.owed, self.owed[START])
        due = jnp.clip(self.pace * free - (self.owed[START] - left), 0, left)
        costs = cost * self.owed + (_MOST_COST - cost) * due + self.late_cost * is_late
        return jnp.where(self.can_finish[jnp.minimum(after, most + 1)], -costs, -jnp.inf)

    def _log_mass(self, logits: Float[Array, " vocab"]) -> Float[Array, " kinds"]:
        """The log-sum-exp of the logits of each kind of token."""
        count = self.moves.shape[-1]
        best = jax.ops.segment_max(logits, self.kinds, count)
        scaled = jnp.exp(logits - best[self.kinds])
        return best + jnp.log(jax.ops.segment_sum(scaled, self.kinds, count))
