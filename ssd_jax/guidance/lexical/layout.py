"""Guidance that holds a gap of a known length open, and gives the tokens that follow it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.projection import TokenPrediction, forcing
from ssd_jax.nn.padding import bucket
from ssd_jax.protocols import Step

# What a position may hold, if its token isn't given.
ANY, TEXT, NEW_WORD, UNSPACED = range(-1, -5, -1)


class Layout(NamedTuple):
    """A row's state has a token or one of those four for each position that it will write."""

    allowed: Bool[ArrayLike, "4 vocab"]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Layout":
        is_text = np.ones(tokenizer.vocab_size, bool)
        is_text[list(tokenizer.special_ids - {tokenizer.unknown_id})] = False
        is_visible = is_text & np.array([bool(piece.strip()) for piece in tokenizer.pieces])
        is_spaced = np.array([piece[:1].isspace() for piece in tokenizer.pieces])
        words, joins = is_visible & tokenizer.follows_a_space, is_visible & ~is_spaced
        # The space before a gap is its first token's, so a token with none would lose it.
        words = words & is_spaced if (words & is_spaced).any() else words
        return cls(np.stack([is_text | True, is_text, words, joins if joins.any() else is_visible]))

    @property
    def last_step(self) -> int:
        return -1

    def __call__(
        self, prediction: TokenPrediction, step: Step, layout: Int[Array, "batch length"]
    ) -> tuple[TokenPrediction, Int[Array, "batch length"]]:
        places = step.written[:, None] + jnp.arange(prediction.logits.shape[1])[None]
        own = jnp.take_along_axis(layout, places, axis=1, mode="fill", fill_value=ANY)
        is_allowed = jnp.asarray(self.allowed)[jnp.maximum(-1 - own, 0)]
        logits = forcing(jnp.where(is_allowed, prediction.logits, -1e30), own, own >= 0)
        return prediction._replace(logits=logits, given=own >= 0), layout

    def advance(self, state: Any, *_: Any) -> Any:
        return state


def first_opening(tokenizer: Tokenizer) -> int:
    """How a text opens. Some tokenizers put a space before its first word, and others don't."""
    return NEW_WORD if tokenizer.pieces[tokenizer.encode("a")[0]][:1] == b" " else UNSPACED


def stacked(layouts: Sequence[Sequence[int]]) -> Int[np.ndarray, "rows length"]:
    """The rows' states, at a length that seldom needs a new program."""
    length = max(bucket(max(map(len, layouts))), 64)
    return np.array([[*each, *[ANY] * (length - len(each))] for each in layouts], np.int32)
