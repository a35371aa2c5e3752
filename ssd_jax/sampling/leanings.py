"""How much each token favours the guides, for a masked model to choose its words by."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ssd_jax.families.family import Model
from ssd_jax.guidance.guide import GuideSpec
from ssd_jax.guidance.whole_text import WholeTextScore
from ssd_jax.protocols import NO_TOKEN

_PROBE, _PROBE_WORDS, _RIDGE = ("It was", "."), 128, 1.0


class Leanings:
    """They are in standard deviations over the vocabulary.

    A classifier's gradient is a poor measure of a word that is far from the text's own. So with a
    masked LM, whose embeddings are good, the classifier reads one short sentence with each of its
    likeliest last words, and a ridge regression on the embeddings extends that to all words.
    """

    def __init__(self, model: Model, guides: Sequence[GuideSpec]) -> None:
        self._model, self._guides = model, guides
        self.are_of_words = model.family.fills_only(model) and all(x.text_score for x in guides)

    def at(
        self, score: WholeTextScore, text: str, places: Sequence[int]
    ) -> Float[np.ndarray, "places vocab"]:
        """For the tokens at those `places` of the text."""
        if self.are_of_words:
            return np.tile(self.of_words, (len(places), 1))
        own = np.take(score.gradient(text), places, axis=0, mode="clip")
        centred = own - own.mean(axis=1, keepdims=True)
        return centred / np.maximum(own.std(axis=1, keepdims=True), 1e-30)

    @functools.cached_property
    def of_words(self) -> Float[np.ndarray, " vocab"]:
        tokenizer, reader = self._model.tokenizer, self._model.family.mask_reader(self._model)
        assert reader is not None
        is_word = np.array([x[:1] == b" " and x[1:].isalpha() for x in tokenizer.pieces])
        before, after = tokenizer.opened(tokenizer.encode(_PROBE[0])), tokenizer.encode(_PROBE[1])
        (log_probs,) = reader([[*before, NO_TOKEN, *after, tokenizer.end_id]], [[len(before)]])
        words = np.argsort(-np.where(is_word, log_probs[0], -np.inf))[:_PROBE_WORDS]
        texts = [tokenizer.piece(word).join(_PROBE) for word in words]
        scores = WholeTextScore(self._guides, tokenizer, 0)(texts)

        table = reader.word_table - reader.word_table.mean(axis=0)
        table /= np.linalg.norm(table, axis=1, keepdims=True) + 1e-30
        seen = table[words] - table[words].mean(axis=0)
        dual = np.linalg.solve(seen @ seen.T + _RIDGE * np.eye(len(seen)), scores - scores.mean())
        fitted = table @ (seen.T @ dual).astype(np.float32)
        usual = fitted[is_word] if is_word.any() else fitted
        return (fitted - usual.mean()) / max(usual.std(), 1e-30)
