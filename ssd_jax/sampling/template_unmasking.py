"""Fills a template with a masked model, choosing each gap's length by the fit of its neighbours."""

import numpy as np

from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.lexical.layout import Layout
from ssd_jax.guidance.whole_text import WholeTextScore
from ssd_jax.protocols import NO_TOKEN, Continuation, Frame
from ssd_jax.sampling.gaps import LENGTHS, Gap, Parts, text_after
from ssd_jax.sampling.leanings import Leanings
from ssd_jax.sampling.unmasking import Fill, Shift, Unmasker, shift_of

_OF_A_MASKED_LM = {1: 4, 2: 3, 3: 2, 4: 1, 5: 1, 6: 1}  # it has seldom seen more masks in a row
_UNFILLED = [NO_TOKEN] * 2  # stands for a gap that is yet to be filled
_USUAL_LOSS = 1.25  # in nats. Without so much for each token, the shortest fill would always win.


class TemplateUnmasker:
    def __init__(
        self,
        model: Model,
        request: Request,
        layout: Layout,
        leanings: Leanings,
        prompt: int,
        rng: np.random.Generator,
    ) -> None:
        self._tokenizer, self._responds = model.tokenizer, model.responds
        self._unmasker = Unmasker(model, layout, request.settings, rng)
        self._leanings = leanings
        guides = [each for each in request.guides if each.steers]
        self._score = WholeTextScore(guides, model.tokenizer, prompt)
        self._strength = max((each.scale for each in guides), default=0.0)
        counts = {length: LENGTHS.count(length) for length in LENGTHS}
        self._counts = _OF_A_MASKED_LM if model.family.fills_only(model) else counts

    def fills(self, context: list[int], parts: Parts, room: int) -> list[Continuation]:
        """Fills each gap from the left, and then again, given the others and under the guides.

        `room` is the tokens that the gaps may take in all.
        """
        count, unseen = len(parts.gaps), len(context) if self._responds else 1
        fills = [Fill(0, _UNFILLED[: max(room // count, 1)])] * count
        again = range(count if self._strength else count - 1)
        for turn, index in enumerate([*range(count), *again]):
            pieces = [x.tokens + after for x, (_, after) in zip(fills, parts.gaps, strict=True)]
            opening, after = parts.gaps[index]
            gap = Gap(
                before=context + parts.first + sum(pieces[:index], []),
                opening=opening,
                length=room - sum(len(x.tokens) for x in fills) + len(fills[index].tokens),
                after=[*after, *sum(pieces[index + 1 :], []), self._tokenizer.end_id],
            )
            fills[index] = self._best(gap, fills[index] if turn >= count else None, unseen)
        texts = [Continuation(0, 0, each.tokens) for each in fills]
        for text, fill in zip(texts, fills, strict=True):
            text.frames = [Frame(0, 0, 0, *each) for each in enumerate(fill.frames)]
        texts[0].calls = self._unmasker.calls
        return texts

    def _best(self, gap: Gap, earlier: Fill | None, unseen: int) -> Fill:
        """The best fill of up to the gap's length. Guides don't read the first `unseen` tokens."""

        def text(fill: Fill) -> str:
            return self._tokenizer.decode(
                gap.before[unseen:] + fill.tokens + gap.after[:-1]
            ).strip()

        unmasker, is_guided = self._unmasker, bool(earlier and self._strength)
        lengths = [x for x in self._counts if x <= min(max(gap.length, 1), unmasker.longest)]
        shift: Shift = 0.0
        if earlier and is_guided:
            (leanings,) = self._leanings.at(self._score, text(earlier), [len(gap.before) - unseen])
            shift = shift_of(leanings, self._strength)
        gaps, counts = [gap._replace(length=x) for x in lengths], [self._counts[x] for x in lengths]
        fills = unmasker.fills(gaps, counts, [shift] * len(gaps))
        rows, start = [gap.before + each.tokens + gap.after for each in fills], len(gap.before)
        beside = [unmasker.neighbours(row, start, len(row) - len(gap.after)) for row in rows]
        misfits = np.array([each.sum() for each in unmasker.pseudo_losses(rows, beside)])
        misfits += [each.loss - _USUAL_LOSS * len(each.tokens) for each in fills]
        if is_guided:
            scores = self._score(list(map(text, fills)))
            if not self._score.has_goal:  # such a score has no scale
                scores = self._strength * scores / max(np.ptp(scores), 1e-30)
            misfits -= scores
        is_cut = ["\ufffd" in text_after(self._tokenizer, each.tokens) for each in fills]
        return fills[np.lexsort(np.array([misfits, is_cut]))[0]]  # half of a character comes last
