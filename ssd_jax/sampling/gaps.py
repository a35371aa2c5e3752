"""Fills gaps whose length isn't known, for templates and for editing.

Each candidate has its own length. It starts as that many positions of noise, before the clean
tokens that follow the gap, so the denoiser sees both sides.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.family import Model
from ssd_jax.families.token_losses import losses_after
from ssd_jax.guidance.lexical.layout import TEXT, stacked
from ssd_jax.protocols import Continuation, Sample
from ssd_jax.sampling.batching import Batch, Writer

_ROWS = 32  # of a batch of candidates
_FOLLOWING = 24  # tokens after a gap that count; no block or fit reaches further
# A gap's candidates, in tokens. Short gaps are the commonest, and have the fewest ways to fit.
LENGTHS = (*range(1, 17), *range(1, 9), *range(1, 5), *range(1, 5))


class Gap(NamedTuple):
    before: list[int]  # with the start token
    opening: int  # what its first token may be, as in a `Layout`
    length: int
    after: list[int]  # with the end token, if the text ends there


class Parts(NamedTuple):
    """A template in tokens, after one prompt."""

    first: list[int]
    gaps: list[tuple[int, list[int]]]  # how each opens, and the tokens that follow it

    @property
    def given(self) -> list[int]:
        return [*self.first, *(token for _, after in self.gaps for token in after)]


@dataclasses.dataclass
class _Contexts:
    """The codec of candidates, each of which counts as a prompt."""

    contexts: list[list[int]]
    longest_context: int
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    window_token: int | None
    next_document: list[int] | None = None

    def context(self, continuation: Continuation) -> list[int]:
        return self.contexts[continuation.prompt]

    def decode(self, continuation: Continuation) -> Sample:
        raise NotImplementedError

    def text_before(self, prompt: int) -> str:
        return ""


def write_layouts(
    writer: Writer,
    contexts: Sequence[list[int]],
    layouts: Sequence[Sequence[int]],
    lengths: Sequence[int],
    seed: int,
    *states: Any,
) -> list[Continuation]:
    """Writes up to `lengths` tokens of each layout. The writer's first guidance is a `Layout`.

    `states` are those of any further guidance, with an entry for each layout.
    """
    codec, size = writer.codec, 1 if len(layouts) == 1 else _ROWS
    cut = [x[writer.decoder.window_start(len(x), codec.longest_context) :] for x in contexts]
    most = max(codec.max_new_tokens, *lengths)
    own = _Contexts(cut, codec.longest_context, most, codec.stop_tokens, codec.window_token)
    states = stacked(layouts), *states
    writer = writer._replace(codec=own, guidance_states=states, seed=seed, batch_size=size)
    texts = [Continuation(number, 0) for number in range(len(layouts))]
    for first in range(0, len(texts), size):
        Batch(writer, texts[first : first + size]).write(lengths[first : first + size])
    return [text.copy(tokens=text.tokens[:x]) for text, x in zip(texts, lengths, strict=True)]


def fill(writer: Writer, gaps: Sequence[Gap], seed: int, *states: Any) -> list[Continuation]:
    """One candidate for each gap."""
    layouts = [[x.opening, *[TEXT] * x.length][: x.length] + x.after[:_FOLLOWING] for x in gaps]
    contexts, lengths = [gap.before for gap in gaps], [gap.length for gap in gaps]
    return write_layouts(writer, contexts, layouts, lengths, seed, *states)


def misfits(model: Model, gap: Gap, fills: Sequence[list[int]]) -> Float[np.ndarray, " fills"]:
    """How badly each fill fits, in nats, by the next-token head.

    It is the loss of the tokens that follow, plus that of the fill less what the head expected to
    lose there. The whole loss would always be least for the shortest fill.
    """
    texts = [own + gap.after[:_FOLLOWING] for own in fills]
    found = zip(losses_after(model, [gap.before] * len(fills), texts), fills, strict=True)
    return np.array(
        [losses.sum() - expected[: len(own)].sum() for (losses, expected), own in found]
    )


def text_after(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """The text of tokens that follow a word, since some tokenizers space a token by that."""
    word = tokenizer.encode("a")
    return tokenizer.decode(word + tokens)[len(tokenizer.decode(word)) :]


def tokens_after(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """The tokens of a text that follows a word, or None if it would join that word or change."""
    word, both = tokenizer.encode_literally(["a", "a" + text])
    is_apart = both[: len(word)] == word and not text[:1].isalnum()
    return (
        both[len(word) :] if is_apart and text_after(tokenizer, both[len(word) :]) == text else None
    )
