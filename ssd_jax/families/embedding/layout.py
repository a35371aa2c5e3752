"""Lays out a target as a Diffusion-LM's fixed-length sequence, and decodes the result."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssd_jax.config.sections import SampleConfig
from ssd_jax.data.targets import Target
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.words import join_words, spaces_after
from ssd_jax.families.embedding.sampler import ANYTHING, SOME_WORD
from ssd_jax.utils.errors import InputError


class Reading(NamedTuple):
    """A sampled sequence, decoded."""

    words: list[str]
    text: str
    gaps: list[str]  # the text that was written in each gap
    tokens: list[int]
    ended: bool


class SequenceLayout:
    """The layout of one target. Only the sizes of its gaps differ between its samples."""

    def __init__(
        self, target: Target, tokenizer: Tokenizer, window: int, settings: SampleConfig
    ) -> None:
        self._tokenizer, self._window, self._pieces = tokenizer, window, target.pieces
        self.given = [tokenizer.split_words(piece) for piece in target.pieces]
        given, gap_count = sum(map(len, self.given)), len(self.given[1:])
        self._count, room = target.word_count, window - 2
        self._fewest = max([span.last + 1 for span in target.spans], default=0)
        if self._fewest > room:
            raise InputError(
                f"the span ends at word {self._fewest - 1}, and the model's are 0 to {room - 1}"
            )
        if (needed := self._count or given + gap_count) > room:
            raise InputError(f"it takes {needed} words, and the model's sequence holds {room}")
        if self._count and self._count < given + gap_count:
            raise InputError(f"{given} given words and their gaps don't fit in {self._count} words")
        # The number of words in all the gaps together: exactly (if fixed), at least and at most.
        self._gap_totals = self._count and self._count - given, self._fewest - given, room - given
        self._gap_range = settings.shortest_gap, settings.longest_gap

    def gap_sizes(self, seed: Sequence[int]) -> list[int]:
        """Draws a number of words for each gap."""
        if not (count := len(self.given[1:])):
            return []
        (exact, least, most), rng = self._gap_totals, np.random.default_rng(seed)
        sizes = rng.integers(*self._gap_range, size=count, endpoint=True)
        total = exact or min(max(sizes.sum(), least), most)
        if total != sizes.sum():
            sizes = 1 + rng.multinomial(total - count, np.full(count, 1 / count))
        return sizes.tolist()

    def known(self, gap_sizes: Sequence[int], prompt: Sequence[int] = ()) -> list[int]:
        """Returns the sampler's context: a token, `SOME_WORD` or `ANYTHING` at each position."""
        tokenizer, inside = self._tokenizer, [*prompt, *[SOME_WORD] * (self._count or self._fewest)]
        if self.given:
            pairs = zip(self.given, [*gap_sizes, 0], strict=True)
            inside = [
                x for words, gap in pairs for x in tokenizer.word_ids(words) + [SOME_WORD] * gap
            ]
        after = [ANYTHING] * self._window
        if self.given or self._count:
            after = [tokenizer.end_id] + [tokenizer.vocab_size] * self._window
        return [tokenizer.start_id, *inside, *after][: self._window]

    def read(self, sequence: Sequence[int], gap_sizes: Sequence[int]) -> Reading:
        """Decodes a sequence. Given words come back as given, even if the model lacks them."""
        marks = self._tokenizer.start_id, self._tokenizer.end_id, self._tokenizer.vocab_size
        tokens = list(itertools.takewhile(lambda token: token not in marks, sequence[1:]))
        words, ended = self._tokenizer.words(tokens), len(tokens) < len(sequence) - 1
        if not self.given:
            return Reading(words, join_words(words), [], tokens, ended)
        at, parts, gaps = 0, [], []
        for piece, given, size in zip(self._pieces, self.given, [*gap_sizes, 0], strict=True):
            words[at : at + len(given)] = given
            at += len(given) + size
            gaps.append(join_words(words[at - size : at]))
            parts += [(piece, at - size - 1)] * bool(given) + [(gaps[-1], at - 1)] * bool(size)
        spaces = spaces_after(words)
        text = "".join(part + " " * spaces[last] for part, last in parts)
        return Reading(words, text, gaps[:-1], tokens, ended)
