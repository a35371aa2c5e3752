"""Projects a block onto the texts that an automaton accepts.

The network predicts each position on its own. A backward pass over the block sums the probability
of all the ways to go on from each state, and a forward pass then picks each token given the ones
before it. So every step's block obeys the rules, and the next step fits the other words round it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

Project = Callable[[Float[Array, " vocab"], PRNGKeyArray], tuple[Bool[Array, " vocab"], Array]]


class Constraint(NamedTuple):
    kinds: Int[Array, " vocab"]  # tokens of one kind move every state alike
    moves: Int[Array, "3 states kinds"]  # before `limits`, between them, and after
    limits: Int[Array, "2"]  # the fewest tokens and the most
    outlook: Float[Array, "blocks states"]  # log weight of ending a block there; -inf if hopeless

    def _moves_in(self, block: Int[Array, ""], size: int) -> Int[Array, "block states kinds"]:
        places = block * size + jnp.arange(size)
        return self.moves[(places[:, None] >= self.limits[None, :]).sum(axis=1)]

    def advance(
        self, block: Int[Array, ""], state: Int[Array, ""], tokens: Int[Array, " block"]
    ) -> Int[Array, ""]:
        moves, kinds = self._moves_in(block, len(tokens)), self.kinds[tokens]
        return jax.lax.fori_loop(0, len(tokens), lambda i, at: moves[i, at, kinds[i]], state)

    def project(
        self,
        project: Project,
        block: Int[Array, ""],
        state: Int[Array, ""],
        logits: Float[Array, "block vocab"],
        keys: Key[Array, " block"],
    ) -> tuple[Float[Array, "block vocab"], Bool[Array, "block vocab"], Int[Array, " block"]]:
        """The logits given the rules, and `project`'s two results for them."""
        moves = self._moves_in(block, len(logits))

        def backward(future: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
            move, mass = position
            return jax.nn.logsumexp(mass[None, :] + future[move], axis=1), future

        def forward(at: Array, position: tuple[Array, ...]) -> tuple[Array, Any]:
            move, future, free, key = position
            ruled = free + future[move[at]][self.kinds]
            chosen, token = project(ruled, key)
            return move[at, self.kinds[token]], (ruled, chosen, token)

        masses = jax.vmap(self._log_mass)(logits)
        _, futures = jax.lax.scan(backward, self.outlook[block], (moves, masses), reverse=True)
        _, (ruled, chosen, tokens) = jax.lax.scan(forward, state, (moves, futures, logits, keys))
        return ruled, chosen, tokens

    def _log_mass(self, logits: Float[Array, " vocab"]) -> Float[Array, " kinds"]:
        count = self.moves.shape[-1]
        best = jax.ops.segment_max(logits, self.kinds, count)
        scaled = jnp.exp(logits - best[self.kinds])
        return best + jnp.log(jax.ops.segment_sum(scaled, self.kinds, count))
