"""An approximation of the paper's sampler, in which only every so many steps are exact.

The steps between reuse a bidirectional context's keys and values, as Fast-dLLM (arXiv 2505.22618)
does for masked models, and compute the logits of only a shortlist of tokens.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.families.simplex.sampler import BlockState, SimplexSampler
from ssd_jax.families.simplex.sparse import SMALLEST_VOCABULARY
from ssd_jax.nn.attention import Cache
from ssd_jax.protocols import Context, Step

_UNIFORM_STEPS_FOR_A_PLACED_ONE, _REFRESH_EVERY, _TOKENS_FOR_ONE_SHORTLISTED = 4, 25, 16


def fast_settings(settings: SampleConfig, vocab_size: int) -> dict[str, Any]:
    """What `fast` stands for, given a model's other settings."""
    is_dense = settings.projection == "multi_hot" or settings.transition != "renoise"
    fewer = _UNIFORM_STEPS_FOR_A_PLACED_ONE if settings.placement == "uniform" else 1
    return {
        "steps": -(-settings.steps // fewer),
        "placement": "informative",
        "early_exit": SampleConfig.early_exit,
        "noise": "dense" if is_dense or vocab_size < SMALLEST_VOCABULARY else "sparse",
        "refresh_every": _REFRESH_EVERY,
        "shortlist": vocab_size // _TOKENS_FOR_ONE_SHORTLISTED,
    }


class Shortlist(NamedTuple):
    logits: Float[Array, "*batch block vocab"]  # of all tokens, at the last exact pass
    tokens: Int[Array, "*batch shortlist"]
    rows: Float[Array, "*batch shortlist width"]  # of the output table


class Reused(NamedTuple):
    """What an exact pass leaves for the steps after it."""

    context: Cache
    shortlist: Shortlist | None


class FastSampler(SimplexSampler):
    period: Int[Array, ""]
    shortlist: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig, **_: Any) -> Self:
        period = jnp.int32(min(settings.refresh_every, settings.steps))
        return super().create(network, settings, period=period, shortlist=settings.shortlist)

    @property
    def refresh_every(self) -> Int[Array, ""]:
        return self.period

    def prefill(self, context: Context, earlier: Reused | None = None) -> Reused:
        """A block's first step refreshes, so all but a causal context's cache may be zeros."""
        if earlier is not None and not self.caches_context:
            return earlier
        exact = super().prefill(context, earlier and earlier.context)
        if earlier is None:
            keys = jax.random.split(jax.random.key(0), len(context.lengths))
            step = Step(jnp.int32(0), keys, context, context.lengths)
            shapes = jax.eval_shape(lambda: self._exact_pass(exact, self.init(keys), step))
            earlier = jax.tree.map(jnp.zeros_like, shapes)
        return earlier._replace(context=exact or earlier.context)

    def refresh(self, cache: Reused, state: BlockState, step: Step) -> Reused:
        return self._exact_pass(cache.context if self.caches_context else None, state, step)

    def logits(
        self, cache: Reused, state: BlockState, step: Step
    ) -> Float[Array, "batch block vocab"]:
        hidden, _ = self.read(cache.context, state, step)
        if cache.shortlist is None:
            return self.network.logits(hidden)
        return jax.vmap(self._updated)(cache.shortlist, hidden, state.tokens)

    def _exact_pass(self, cache: Cache | None, state: BlockState, step: Step) -> Reused:
        hidden, cache = self.read(cache, state, step)
        if not self.shortlist:
            return Reused(cache, None)
        logits = self.network.logits(hidden)
        tokens = jax.lax.top_k(jax.nn.log_softmax(logits).max(axis=1), self.shortlist)[1]
        return Reused(cache, Shortlist(logits, tokens, self.network.output_rows[tokens]))

    def _updated(
        self, shortlist: Shortlist, hidden: Float[Array, "block width"], drawn: Int[Array, " block"]
    ) -> Float[Array, "block vocab"]:
        """New logits for the shortlist and for the last draw, so that a rare token can stay.

        The other tokens keep their old logits, moved as far as the shortlist's have on average.
        """
        head, (old, tokens, rows) = self.network.head, shortlist
        listed = head.among(hidden, rows, tokens)
        own = head.among(hidden, self.network.output_rows[drawn], drawn)
        moved = old + (listed - old[:, tokens]).mean(axis=1, keepdims=True)
        return moved.at[:, jnp.append(tokens, drawn)].set(jnp.hstack([listed, own]))
