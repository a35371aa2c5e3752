"""Classifier-free guidance (Ho and Salimans 2022), for any sampler that predicts logits.

The sampler runs twice: on the context, and on the context less its prompt. The logits are then
free + scale · (prompted − free).
"""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import SampleConfig
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.protocols import AnySampler, Context, DraftingSampler, Model, Step
from ssd_jax.utils.errors import InputError


def with_classifier_free_guidance(
    sampler: AnySampler, model: Model, settings: SampleConfig
) -> AnySampler:
    """A family that doesn't write from left to right applies `cfg_scale` itself."""
    if settings.cfg_scale == 1 or not model.family.continues_text:
        return sampler
    kind: Any = _Drafting if isinstance(sampler, DraftingSampler) else _Blocks
    return kind(sampler, jnp.float32(settings.cfg_scale), model.tokenizer.start_id)


class _Twice(struct.PyTreeNode):
    inner: Any
    scale: Float[Array, ""]
    separator: int = struct.field(pytree_node=False)

    block_size = property(lambda self: self.inner.block_size)
    steps = property(lambda self: self.inner.steps)
    caches_context = property(lambda self: self.inner.caches_context)

    def _prompt_lengths(self, context: Context) -> Int[Array, " batch"]:
        return jnp.maximum(context.index_of(self.separator) - 1, 0)

    def _unprompted(self, context: Context) -> Context:
        """The context as prompt dropout leaves it: two start tokens, and the response so far."""
        tokens, lengths = context.without_first(cut := self._prompt_lengths(context))
        return Context(
            tokens.at[:, 0].set(jnp.where(cut > 0, self.separator, tokens[:, 0])), lengths
        )

    def _mixed(self, prompted: Any, free: Any) -> TokenPrediction:
        if not isinstance(prompted, TokenPrediction):
            raise InputError("cfg_scale needs a sampler whose predict gives a TokenPrediction.")
        return prompted._replace(logits=free.logits + self.scale * (prompted.logits - free.logits))


class _Blocks(_Twice):
    early_exit = property(lambda self: self.inner.early_exit)
    init = property(lambda self: self.inner.init)
    transition = property(lambda self: self.inner.transition)
    tokens = property(lambda self: self.inner.tokens)

    def prefill(self, context: Context, earlier: Any = None) -> Any:
        contexts = context, self._unprompted(context)
        return tuple(map(self.inner.prefill, contexts, earlier or (None, None)))

    def predict(self, caches: Any, state: Any, step: Step) -> TokenPrediction:
        steps = step, step._replace(context=self._unprompted(step.context))
        return self._mixed(*map(self.inner.predict, caches, (state, state), steps))


class _Drafting(_Twice):
    window = property(lambda self: self.inner.window)
    draft_length = property(lambda self: self.inner.draft_length)

    def begin(self, context: Context) -> tuple[Any, Any]:
        begun = map(self.inner.begin, (context, self._unprompted(context)))
        caches, verdicts = zip(*begun, strict=True)
        return (caches, self._prompt_lengths(context)), verdicts

    def verify(
        self, cache: Any, tokens: Int[Array, "batch places"], cached: Int[Array, " batch"]
    ) -> tuple[Any, Any]:
        caches, cut = cache
        read = map(self.inner.verify, caches, (tokens, tokens), (cached, cached - cut))
        caches, verdicts = zip(*read, strict=True)
        return (caches, cut), verdicts

    def predict(self, verdicts: Any, place: Int[Array, ""], step: Step) -> TokenPrediction:
        return self._mixed(*(self.inner.predict(each, place, step) for each in verdicts))

    def draft(self, verdicts: Any, *others: Any) -> Int[Array, "batch draft"]:
        return self.inner.draft(verdicts[0], *others)
