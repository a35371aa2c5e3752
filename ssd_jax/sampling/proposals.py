"""What the editor asks of a model: new words for spans, and how much each harms fluency."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float

from ssd_jax.config.rules import updated
from ssd_jax.families.token_losses import losses_after
from ssd_jax.guidance.gradient import BoundGuide, LogitGuidance, first_states
from ssd_jax.guidance.guide import Draft, Guide, spec_of
from ssd_jax.guidance.lexical.layout import Layout
from ssd_jax.guidance.rules import DefaultRule
from ssd_jax.guidance.whole_text import WholeTextScore
from ssd_jax.protocols import NO_TOKEN
from ssd_jax.sampling.gaps import Gap, fill
from ssd_jax.sampling.leanings import Leanings
from ssd_jax.sampling.plan import Plan
from ssd_jax.sampling.unmasking import Fill, Unmasker, shift_of

Row = list[int]  # a sentence's tokens, between the start token and the end token
Harms = Float[np.ndarray, " rows"]  # in log odds of a label

_LENGTHS = (0, *[1, 2] * 4, *[3, 4] * 3, 5)  # of a span's denoised candidates, in tokens
_USUAL_LOSS = 2.5  # in nats: a token does no harm up to this
_HARM_BY_THE_HEAD = 1.75  # of a nat, which keeps the rise in perplexity under a half
_WIDENING = 8  # divides the model's cuts, since the word that a guide wants is often a rare one

_COUNTS = {0: 1, 1: 8, 2: 2}  # of a span's unmasked candidates, by their length
_STRENGTH = 6.0
_COOLING = 0.4  # multiplies the temperature, since an edit wants the best words, and not variety
_HARM_BESIDE = 1.5  # of a nat on a neighbour, where broken grammar shows; one on a new token is 1
# A word is worth so many log odds for each standard deviation of its leaning, between these two.
_WORTH, _NEUTRAL, _PLAIN = 2.0, 1.0, 2.5


class Proposer(Protocol):
    most_read: int | None  # of the candidates with the least rough harm, by the guides

    @property
    def calls(self) -> int: ...

    def fills(self, text: str, gaps: Sequence[Gap]) -> list[Fill]:
        """Candidates of several lengths for each of the text's gaps, drawn under the guides."""

    def leaning(self, row: Row) -> float:
        """What its words are worth by themselves, in log odds, as far as that is known."""

    def rough_harms(self, old: Row, rows: Sequence[Row], losses: Sequence[float]) -> Harms:
        """What can be afforded of `harms` for every candidate. `losses` are those of `fills`."""

    def harms(self, old: Row, rows: Sequence[Row]) -> Harms:
        """How much less fluent than `old` each row is."""


class Shared(NamedTuple):
    """What all the edits of one request use."""

    plan: Plan
    layout: Layout
    leanings: Leanings


def proposer_for(shared: Shared, score: WholeTextScore, rng: np.random.Generator) -> Proposer:
    model = shared.plan.model
    return (_ByMasks if model.family.mask_reader(model) else _ByDenoising)(shared, score, rng)


def _change(old: Row, new: Row) -> tuple[int, int]:
    """The counts of tokens that are the same before the change, and after it."""
    start = len(os.path.commonprefix([old, new]))  # type: ignore[type-var]
    return start, len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]]))  # type: ignore[type-var]


def _linear_score(draft: Draft) -> Float[Array, ""]:
    return (draft.probs @ draft.target).sum()


class _ByDenoising:
    """Writes candidates in the compiled loop, and reads them by any next-token head."""

    def __init__(self, shared: Shared, score: WholeTextScore, rng: np.random.Generator) -> None:
        self._model, self._writer = shared.plan.model, shared.plan.writer
        self._layout, self._score, self._rng, self.calls = shared.layout, score, rng, 0
        self.most_read = 40 if self._model.has_next_token_probabilities else None

    def leaning(self, row: Row) -> float:
        return 0.0

    def fills(self, text: str, gaps: Sequence[Gap]) -> list[Fill]:
        """One gradient of the guides serves all the candidates, as a guide that is linear."""
        gradient = self._score.gradient(text)
        gradients = gradient[[min(len(gap.before), len(gradient)) - 1 for gap in gaps]]
        writer, tokenizer = self._writer, self._model.tokenizer
        block, owners = writer.decoder.block_size, np.repeat(range(len(gaps)), len(_LENGTHS))
        ends = [tokenizer.end_id] * (block - 1)
        gaps = [x._replace(length=n, after=x.after + ends) for x in gaps for n in _LENGTHS]
        rule = DefaultRule(plausible=DefaultRule.plausible / _WIDENING)
        spec = spec_of(Guide(_linear_score, targets=gradients[owners], rule=rule))
        guidance = LogitGuidance((BoundGuide.for_logits(spec, tokenizer, writer.decoder),))
        states = first_states([spec], len(gaps), (block, tokenizer.vocab_size))
        writer = writer._replace(guidance=(self._layout, guidance), inspect=lambda _: None)
        texts = fill(writer, gaps, int(self._rng.integers(2**32)), states)
        self.calls += sum(each.calls for each in texts)
        return [Fill(owner, text.tokens) for owner, text in zip(owners, texts, strict=True)]

    def rough_harms(self, old: Row, rows: Sequence[Row], losses: Sequence[float]) -> Harms:
        return self.harms(old, rows)

    def harms(self, old: Row, rows: Sequence[Row]) -> Harms:
        """The loss of the new and the later tokens, above what is usual and what they had.

        A comparison of whole likelihoods would reward the removal of any rare word.
        """
        if not self._model.has_next_token_probabilities:
            return np.zeros(len(rows))
        texts = [each[1:] for each in (old, *rows)]
        (before, _), *found = losses_after(self._model, [old[:1]] * len(texts), texts)
        self.calls, harms = self.calls + len(texts), []
        for new, (losses, _) in zip(texts[1:], found, strict=True):
            start, kept = _change(texts[0], new)
            earlier = np.append(np.zeros(len(new) - kept - start), before[len(before) - kept :])
            harms.append((losses[start:] - earlier.clip(_USUAL_LOSS)).clip(0).sum())
        # The worse the model knows such text, the less its own words can be trusted there.
        return _HARM_BY_THE_HEAD * np.array(harms) * (before.mean() / _USUAL_LOSS) ** 2


class _ByMasks:
    """Unmasks candidates, and reads each token near a change given all the others."""

    most_read: int | None = 32

    def __init__(self, shared: Shared, score: WholeTextScore, rng: np.random.Generator) -> None:
        (plan, layout, self._leanings), self._score = shared, score
        cooler = {"temperature": _COOLING * plan.request.settings.temperature}
        settings = updated(plan.request.settings, cooler | {"top_p": 1.0, "min_p": 0.0})
        self._unmasker = Unmasker(plan.model, layout, settings, rng)
        self._worth = np.zeros(plan.model.tokenizer.vocab_size)
        if self._leanings.are_of_words:
            leanings = self._leanings.of_words
            beyond = np.abs(leanings).clip(_NEUTRAL, _PLAIN) - _NEUTRAL
            self._worth = _WORTH * np.sign(leanings) * beyond

    @property
    def calls(self) -> int:
        return self._unmasker.calls

    def leaning(self, row: Row) -> float:
        """A sure classifier hardly moves when one of several opposed words goes, but this does."""
        worth = self._worth[row[1:-1]]
        return worth.clip(None, 0).sum() + worth.max(initial=0)

    def _unopposed(self, tokens: list[int]) -> list[int]:
        """Masks the words that oppose the guides, since a model would go on in their vein."""
        return [NO_TOKEN if self._worth[token] < -1 else token for token in tokens]

    def fills(self, text: str, gaps: Sequence[Gap]) -> list[Fill]:
        leanings = self._leanings.at(self._score, text, [len(gap.before) - 1 for gap in gaps])
        gaps = [
            gap._replace(before=self._unopposed(gap.before), after=self._unopposed(gap.after))
            for gap in gaps
        ]
        sized = [gap._replace(length=length) for gap in gaps for length in _COUNTS]
        shifts = [shift for shift in shift_of(leanings, _STRENGTH) for _ in _COUNTS]
        fills = self._unmasker.fills(sized, [*_COUNTS.values()] * len(gaps), shifts)
        return [each._replace(gap=each.gap // len(_COUNTS)) for each in fills]

    def rough_harms(self, old: Row, rows: Sequence[Row], losses: Sequence[float]) -> Harms:
        return (np.array(losses) - _USUAL_LOSS).clip(0)

    def harms(self, old: Row, rows: Sequence[Row]) -> Harms:
        """The loss of the new tokens and of those beside them, as `_ByDenoising` counts it."""
        new, beside, earlier = [], [], []  # places in each row, and those beside them in `old`
        for row in rows:
            start, kept = _change(old, row)
            new.append(range(start, len(row) - kept))
            beside.append(self._unmasker.neighbours(row, start, len(row) - kept))
            earlier.append([x if x < start else x + len(old) - len(row) for x in beside[-1]])
        unopposed = [
            [row[n] if n in own else x for n, x in enumerate(self._unopposed(row))]
            for row, own in zip(rows, new, strict=True)
        ]
        needed, before = sorted(set().union(*earlier)), np.zeros(len(old))
        read = self._unmasker.pseudo_losses([old, *unopposed, *rows], [needed, *new, *beside])
        before[needed], of_new, of_beside = read[0], read[1 : 1 + len(rows)], read[1 + len(rows) :]
        harms = [
            (own - _USUAL_LOSS).clip(0).sum()
            + _HARM_BESIDE * (others - before[places].clip(_USUAL_LOSS)).clip(0).sum()
            for own, others, places in zip(of_new, of_beside, earlier, strict=True)
        ]
        return np.array(harms)
