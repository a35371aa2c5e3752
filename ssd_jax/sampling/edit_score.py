"""How the editor scores a sentence: as a whole and, for a classifier's label, by its phrases too.

One strong word can make a classifier sure of a sentence whose other words still say the opposite.
Each phrase of such a sentence, read alone, shows what is left to change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ssd_jax.data.words import is_word
from ssd_jax.guidance.whole_text import WholeTextScore

Words = tuple[str, ...]  # and marks, each with the white space before it

_PHRASE = 4  # words
_PHRASES_SHARE = 0.4  # of a sentence's score
# A neutral phrase may never meet the goal. In log odds, the phrases' mean need only come this near
# to it, or rise this far.
_NEAR_ENOUGH, _RISE_OF_PHRASES = 0.2, 9.0


def joined(words: Sequence[str]) -> str:
    return "".join(words).strip()


def _phrases(words: Words) -> list[str]:
    bounds = [0, *[n for n, word in enumerate(words) if is_word(word)][1:], len(words)]
    found = zip(bounds, bounds[_PHRASE:] or bounds[-1:], strict=False)
    return [joined(words[start:stop]) for start, stop in found]


class Scores(NamedTuple):
    whole: Float[np.ndarray, " sentences"]
    phrases: Float[np.ndarray, " sentences"]

    @property
    def total(self) -> Float[np.ndarray, " sentences"]:
        return self.whole + _PHRASES_SHARE * (self.phrases - self.whole)


class EditScore:
    def __init__(self, score: WholeTextScore) -> None:
        self.has_goal, self.gradient, self._score = score.has_goal, score.gradient, score
        self._known: dict[str, float] = {}  # candidates share most of their phrases

    def __call__(self, sentences: Sequence[Words]) -> Scores:
        whole = self.of_texts(list(map(joined, sentences)))
        if not self.has_goal:
            return Scores(whole, whole)
        phrases = list(map(_phrases, sentences))
        self.of_texts([phrase for each in phrases for phrase in each])
        return Scores(whole, np.array([self.of_texts(each).mean() for each in phrases]))

    def of_texts(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._score(new), strict=True))
        return np.array([self._known[text] for text in texts])

    def needs_no_edit(self, words: Sequence[str]) -> bool:
        return self.has_goal and self.of_texts([joined(words)])[0] >= 0

    def meet_goal(self, scores: Scores, original: Words) -> Bool[np.ndarray, " sentences"]:
        """Whether each of these edits of `original` is finished."""
        enough = min(self([original]).phrases[0] + _RISE_OF_PHRASES, -_NEAR_ENOUGH)
        return self.has_goal & (scores.whole >= 0) & (scores.phrases >= enough)
