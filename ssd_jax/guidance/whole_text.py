"""Guides as scores of finished texts. A guide of the user's own reads a text as one block."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.guide import Draft, GuideSpec, Score, value_of
from ssd_jax.nn.padding import bucket

_SHORTEST_BLOCK, _LONGEST_ENCODED = 16, 64  # the second fits any pretrained encoder's window


def _score_of(
    probs: Float[Array, "block vocab"],
    score: Score,
    start: Int[Array, ""],
    params: Any,
    target: Any,
) -> Float[Array, ""]:
    return value_of(score, Draft(probs, start[None], jnp.int32(1), jnp.float32(0), params, target))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _value(size: int, tokens: Int[Array, " block"], *others: Any) -> Float[Array, ""]:
    return _score_of(jax.nn.one_hot(tokens, size), *others)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _gradient(size: int, tokens: Int[Array, " block"], *others: Any) -> Float[Array, "block vocab"]:
    return jax.grad(_score_of)(jax.nn.one_hot(tokens, size), *others)


class WholeTextScore:
    """The sum of the guides' scores for the prompt at `index`. A label counts by its distance."""

    def __init__(self, specs: Sequence[GuideSpec], tokenizer: Tokenizer, index: int) -> None:
        self._specs, self._tokenizer, self._index = specs, tokenizer, index
        self.has_goal = all(spec.has_goal for spec in specs)  # which is met at a score of 0
        self._known: dict[str, float] = {}

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._total(new), strict=True))
        return np.array([self._known[text] for text in texts])

    def _total(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        total = np.zeros(len(texts))
        for spec in self._specs:
            if score := spec.text_score:
                total += -score.distances(score(texts)) if score.has_goal else score(texts)
            else:
                total += [float(_value(*self._arguments(spec, text))) for text in texts]
        return total

    def gradient(self, text: str) -> Float[np.ndarray, "block vocab"]:
        """The gradient at each token's one-hot vector. End tokens fill out the block."""
        total: Any = 0.0
        for spec in self._specs:
            own = np.asarray(_gradient(*self._arguments(spec, text)))
            # An encoder's is pooled here, since a pooling reader may drop each position's own.
            total += own + own.sum(axis=0) if spec.text_score and spec.reads_context else own
        return total

    def _arguments(self, spec: GuideSpec, text: str) -> tuple:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(text)[: _LONGEST_ENCODED if spec.text_score else None]
        tokens += [tokenizer.end_id] * (max(bucket(len(tokens)), _SHORTEST_BLOCK) - len(tokens))
        params = spec.params_for(tokenizer, len(tokens), False) if spec.params_for else spec.params
        target = None if spec.targets is None else spec.targets[self._index]
        start = np.int32(tokenizer.start_id)
        return tokenizer.vocab_size, np.array(tokens), spec.score, start, params, target
