"""Fills a template a gap at a time, with the candidate that best fits the words round it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.words import needs_space
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.lexical.constraints import literals_of
from ssd_jax.guidance.lexical.layout import NEW_WORD, UNSPACED, Layout, first_opening
from ssd_jax.protocols import Continuation
from ssd_jax.sampling.batching import Writer
from ssd_jax.sampling.gaps import Gap, fill, misfits, tokens_after, write_layouts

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
        writer = writer._replace(guidance=(self.layout,))
        return (self._filled(writer, text) for text in wanted)

    def _filled(self, writer: Writer, text: Continuation) -> Continuation:
        (first, gaps), context = self.parts[text.prompt], writer.codec.context(text)
        rng = np.random.default_rng([writer.seed, text.prompt, text.sample])
        text = text.copy(tokens=list(first), ended=True, is_finished=True)
        for number, (opening, after) in enumerate(gaps, start=1):
            owed = len(after) + sum(1 + len(later) for _, later in gaps[number:])
            room = writer.codec.max_new_tokens - 1 - len(text.tokens) - owed
            before, seed = context + text.tokens, int(rng.integers(2**32))
            if number == len(gaps) and not after:  # nothing follows, so the model ends it
                (chosen,) = drawn = write_layouts(writer, [before], [[opening]], [room], seed)
                chosen.tokens = [x for x in chosen.tokens if self.layout.allowed[1, x]]
            else:
                ends = [self.model.tokenizer.end_id] * writer.decoder.block_size
                following = after + ends * (number == len(gaps))
                lengths = [min(each, room) for each in _LENGTHS]
                drawn = fill(writer, [Gap(before, opening, x, following) for x in lengths], seed)
                scored = [Gap(before, opening, 0, following[: len(after) + 1])] * len(drawn)
                chosen = drawn[misfits(self.model, scored, [x.tokens for x in drawn]).argmin()]
                text.calls += len(drawn)  # the head's
            text.calls += sum(each.calls for each in drawn)
            text.tokens += chosen.tokens + after
            blocks = text.frames[-1].block + 1 if text.frames else 0
            text.frames += [x._replace(block=x.block + blocks) for x in sorted(chosen.frames)]
        return text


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
    if first is None or None in others or any(x[-1:].isalnum() for x in texts[:-1]):
        return None
    return _Parts(first, list(zip(openings, others, strict=True)))  # type: ignore[arg-type]
