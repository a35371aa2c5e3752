"""Fills a template a gap at a time, with the candidate that best fits the words round it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.words import needs_space
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.lexical.constraints import literals_of
from ssd_jax.guidance.lexical.layout import NEW_WORD, TEXT, UNSPACED, Layout, first_opening
from ssd_jax.protocols import Continuation, Frame
from ssd_jax.sampling.batching import Writer
from ssd_jax.sampling.gaps import Gap, fill, misfits, text_after, tokens_after, write_layouts
from ssd_jax.sampling.watching import Recorder

# A gap's candidates, in tokens. Short gaps are the commonest, and have the fewest ways to fit.
_LENGTHS = (*range(1, 17), *range(1, 9), *range(1, 5), *range(1, 5))


def _can_infill(request: Request) -> bool:
    """Other constraints need the automaton, and a guide would have to read every candidate."""
    others = request.constraints._replace(template=None)
    is_alone = not (others.any_given or any(guide.steers for guide in request.guides))
    has_template = request.constraints.template is not None and request.settings.stop_at_end
    return request.is_joint and has_template and is_alone


class _Parts(NamedTuple):
    """A template in tokens, after one prompt."""

    first: list[int]
    gaps: list[tuple[int, list[int]]]  # how each opens, and the tokens that follow it

    @property
    def given(self) -> list[int]:
        return [*self.first, *(token for _, after in self.gaps for token in after)]


class Infiller(NamedTuple):
    model: Model
    parts: list[_Parts]  # for each prompt
    layout: Layout

    @classmethod
    def of(cls, model: Model, request: Request) -> Self | None:
        """None if the automaton must write it, as it must a gap inside a word: "un___ed"."""
        if not _can_infill(request):
            return None
        tokenizer, parts = model.tokenizer, []
        literals = literals_of(request.constraints.template, tokenizer)
        for prompt in [""] * len(request.prompts) if model.responds else request.prompts:
            if (own := _parts(tokenizer, prompt, literals)) is None:
                return None
            fewest = len(own.given) + len(own.gaps)
            if fewest > request.settings.max_new_tokens or tokenizer.unknown_id in own.given:
                return None  # and the automaton says why
            parts.append(own)
        return cls(model, parts, Layout.of(tokenizer))

    def write(self, writer: Writer, wanted: Sequence[Continuation]) -> Iterator[Continuation]:
        return (self._filled(writer, text) for text in wanted)

    def _filled(self, writer: Writer, text: Continuation) -> Continuation:
        (first, gaps), context = self.parts[text.prompt], writer.codec.context(text)
        # A watcher is shown only the chosen candidates, so all of them are recorded first.
        watcher, recorder = writer.watcher, writer.watcher and Recorder()
        writer = writer._replace(guidance=(self.layout,), watcher=recorder)
        rng, blocks = np.random.default_rng([writer.seed, text.prompt, text.sample]), 0
        text, written = text.copy(tokens=list(first), ended=True, is_finished=True), []
        for number, (opening, after) in enumerate(gaps, start=1):
            owed = len(after) + sum(1 + len(later) for _, later in gaps[number:])
            room = writer.codec.max_new_tokens - 1 - len(text.tokens) - owed
            gap, seed = Gap(context + text.tokens, opening, room, after), int(rng.integers(2**32))
            chosen = self._best(writer, gap, number == len(gaps), seed)
            if watcher:
                watcher.begin([text])
                for frame in sorted(chosen.frames):
                    watcher(Frame(text.prompt, text.sample, blocks + frame.block, *frame[3:]))
            text.calls, blocks = text.calls + chosen.calls, blocks + len(chosen.frames)
            text.tokens += chosen.tokens + after
            written.append(text_after(self.model.tokenizer, chosen.tokens).strip())
        return text.copy(gaps=written)

    def _best(self, writer: Writer, gap: Gap, is_last: bool, seed: int) -> Continuation:
        """The best fill of up to the gap's length, with the calls of all the candidates."""
        calls, ends = 0, [self.model.tokenizer.end_id] * writer.decoder.block_size * is_last
        if is_last and not gap.after:  # nothing follows, so the model may end it by itself
            (free,) = write_layouts(writer, [gap.before], [[gap.opening]], [gap.length + 1], seed)
            is_text = np.asarray(self.layout.allowed)[-1 - TEXT, free.tokens].all()
            if free.ended and is_text and len(free.tokens) <= gap.length:
                return free
            calls = free.calls
        gaps = [gap._replace(length=min(x, gap.length), after=gap.after + ends) for x in _LENGTHS]
        drawn, scored = fill(writer, gaps, seed), gap._replace(after=gap.after + ends[:1])
        chosen = drawn[misfits(self.model, scored, [each.tokens for each in drawn]).argmin()]
        return chosen.copy(calls=calls + sum(each.calls + 1 for each in drawn))  # with the head's


def _parts(tokenizer: Tokenizer, prompt: str, literals: Sequence[str]) -> _Parts | None:
    kept = tokenizer.trimmed(prompt)
    is_spaced = bool(tokenizer.cut_space(prompt)) or needs_space(
        kept or " ", literals[0][:4] or "a"
    )
    texts = [" " * is_spaced + literals[0], *literals[1:]]
    # A space before a gap belongs to the gap's first token.
    bare = [x.removesuffix(" ") for x in texts[:-1]] + texts[-1:]
    openings = [NEW_WORD if x.endswith(" ") else UNSPACED for x in texts[:-1]]
    if not kept and not texts[0]:
        openings[0] = first_opening(tokenizer)
    first = tokens_after(tokenizer, bare[0]) if kept else tokenizer.encode_literally(bare[:1])[0]
    others = [tokens_after(tokenizer, x) for x in bare[1:]]
    is_spelled = first is not None and text_after(tokenizer, first).strip(" ") == bare[0].strip(" ")
    if not is_spelled or None in others or any(x[-1:].isalnum() for x in texts[:-1]):
        return None
    return _Parts(first, list(zip(openings, others, strict=True)))  # type: ignore[arg-type]
