"""Fills a template a gap at a time, with the candidate that best fits the words round it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ssd_jax.config.rules import refuse_conflicts
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.words import needs_space
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.lexical.constraints import literals_of
from ssd_jax.guidance.lexical.layout import NEW_WORD, TEXT, UNSPACED, Layout, first_opening
from ssd_jax.guidance.rules import DefaultRule
from ssd_jax.protocols import Continuation, Frame
from ssd_jax.sampling.batching import Writer
from ssd_jax.sampling.gaps import (
    LENGTHS,
    Gap,
    Parts,
    fill,
    misfits,
    text_after,
    tokens_after,
    write_layouts,
)
from ssd_jax.sampling.leanings import Leanings
from ssd_jax.sampling.template_unmasking import TemplateUnmasker
from ssd_jax.sampling.watching import Recorder


def _can_infill(model: Model, request: Request) -> bool:
    """Other constraints need the automaton, and so do guides, except on a masked model."""
    others, guides = (
        request.constraints._replace(template=None),
        [x for x in request.guides if x.steers],
    )
    if request.constraints.template is None or others.any_given or not request.settings.stop_at_end:
        return False
    if model.family.mask_reader(model) is None:
        return request.is_joint and not guides
    of_loop = request.changed & {"steps", "unmasking", "tolerance"}
    return not of_loop and all(x.rule == DefaultRule() and not x.has_own_steps for x in guides)


class Infiller(NamedTuple):
    model: Model
    request: Request
    parts: list[Parts]  # for each prompt
    layout: Layout
    leanings: Leanings

    @classmethod
    def of(cls, model: Model, request: Request) -> Self | None:
        """None if the automaton must write it, as it must a gap inside a word: "un___ed"."""
        if not _can_infill(model, request):
            return None
        tokenizer, parts = model.tokenizer, []
        literals = literals_of(request.constraints.template, tokenizer)
        fills_only, most = model.family.fills_only(model), request.settings.max_new_tokens
        for prompt in [""] * len(request.prompts) if model.responds else request.prompts:
            if (own := _parts(tokenizer, prompt, literals, is_exact=not fills_only)) is None:
                return None
            problems = {
                "The template has a word that the tokenizer doesn't know.": (
                    tokenizer.unknown_id in own.given
                ),
                f"The template needs more than max_new_tokens, which is {most}.": (
                    len(own.given) + len(own.gaps) > most
                ),
            }
            if any(problems.values()) and not fills_only:
                return None  # and the automaton says why
            refuse_conflicts(problems)
            parts.append(own)
        return cls(
            model,
            request,
            parts,
            Layout.of(tokenizer),
            Leanings(model, [x for x in request.guides if x.steers]),
        )

    def write(self, writer: Writer, wanted: Sequence[Continuation]) -> Iterator[Continuation]:
        return (self._filled(writer, text) for text in wanted)

    def _filled(self, writer: Writer, text: Continuation) -> Continuation:
        parts, context = self.parts[text.prompt], writer.codec.context(text)
        rng = np.random.default_rng([writer.seed, text.prompt, text.sample])
        room = writer.codec.max_new_tokens - 1 - len(parts.given)
        if self.model.family.mask_reader(self.model):
            filler = TemplateUnmasker(
                self.model, self.request, self.layout, self.leanings, text.prompt, rng
            )
            fills = filler.fills(context, parts, room)
        else:
            fills = self._denoised(writer, context + parts.first, parts, room, rng)

        text, blocks = text.copy(tokens=list(parts.first), ended=True, is_finished=True), 0
        for chosen, (_, after) in zip(fills, parts.gaps, strict=True):
            if watcher := writer.watcher:
                watcher.begin([text])
                for frame in sorted(chosen.frames):
                    watcher(Frame(text.prompt, text.sample, blocks + frame.block, *frame[3:]))
            text.calls, blocks = text.calls + chosen.calls, blocks + len(chosen.frames)
            text.tokens += chosen.tokens + after
        return text.copy(gaps=[text_after(self.model.tokenizer, x.tokens).strip() for x in fills])

    def _denoised(
        self, writer: Writer, before: list[int], parts: Parts, room: int, rng: np.random.Generator
    ) -> list[Continuation]:
        """Fills the gaps from the left. `room` is the tokens that they may take in all."""
        # A watcher is shown only the chosen candidates, so all of them are recorded first.
        writer = writer._replace(guidance=(self.layout,), watcher=writer.watcher and Recorder())
        fills = []
        for number, (opening, after) in enumerate(parts.gaps, start=1):
            later = len(parts.gaps) - number
            gap = Gap(before, opening, room - later, after)
            fills.append(chosen := self._best(writer, gap, not later, int(rng.integers(2**32))))
            before, room = before + chosen.tokens + after, room - len(chosen.tokens)
        return fills

    def _best(self, writer: Writer, gap: Gap, is_last: bool, seed: int) -> Continuation:
        """The best fill of up to the gap's length, with the calls of all the candidates."""
        calls, ends = 0, [self.model.tokenizer.end_id] * writer.decoder.block_size * is_last
        if is_last and not gap.after:  # nothing follows, so the model may end it by itself
            (free,) = write_layouts(writer, [gap.before], [[gap.opening]], [gap.length + 1], seed)
            is_text = np.asarray(self.layout.allowed)[-1 - TEXT, free.tokens].all()
            if free.ended and is_text and len(free.tokens) <= gap.length:
                return free
            calls = free.calls
        gaps = [gap._replace(length=min(x, gap.length), after=gap.after + ends) for x in LENGTHS]
        drawn, scored = fill(writer, gaps, seed), gap._replace(after=gap.after + ends[:1])
        chosen = drawn[misfits(self.model, scored, [each.tokens for each in drawn]).argmin()]
        return chosen.copy(calls=calls + sum(each.calls + 1 for each in drawn))  # with the head's


def _parts(
    tokenizer: Tokenizer, prompt: str, literals: Sequence[str], is_exact: bool
) -> Parts | None:
    """Unless it `is_exact`, the spaces round marks may change, as WordPiece changes them."""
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
    if not (is_exact or (is_spelled and None not in others)):
        literal = tokenizer.encode_literally(bare)
        first, others = literal[0], [*literal[1:]]
        is_spelled = not any(x[:1].isalnum() for x in texts[1:])
        openings = [first_opening(tokenizer)] * len(openings)
    if not is_spelled or None in others or any(x[-1:].isalnum() for x in texts[:-1]):
        return None
    return Parts(first, list(zip(openings, others, strict=True)))  # type: ignore[arg-type]
