"""Edits a text by noising and denoising a few of its words, until it satisfies the guides.

A round noises the spans round the words that count most against the guides. It denoises each at
several lengths, under the guides, and keeps the result that gains most for what it costs.
"""

import dataclasses
import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from ssd_jax.config.rules import between, check_value, refuse_conflicts
from ssd_jax.data.chat import TemplatedChat
from ssd_jax.data.words import SPELLED_WORD, is_word
from ssd_jax.families.family import Model
from ssd_jax.guidance.lexical.layout import NEW_WORD, Layout, first_opening
from ssd_jax.guidance.whole_text import WholeTextScore
from ssd_jax.protocols import Sample
from ssd_jax.sampling.gaps import Gap, text_after, tokens_after
from ssd_jax.sampling.leanings import Leanings
from ssd_jax.sampling.plan import Plan, plan_of
from ssd_jax.sampling.proposals import Shared, proposer_for
from ssd_jax.sampling.request import SearchRequest, check_request
from ssd_jax.utils.errors import InputError

Words = tuple[str, ...]  # and marks, each with the white space before it

DEFAULT_AMOUNT = 0.5
_MAX_CHARACTERS = 20_000
_WORD = regex.compile(rf"\s*+(?:{SPELLED_WORD})")
_PAIRED_MARK = regex.compile(r'["“”«»\p{Ps}\p{Pe}]')  # a span might take only one of the two
_LONGEST_SENTENCE = 40  # in words and marks; a longer one is edited in parts
_PLACES, _REACH = 2, 2  # a span has one of the worst words, and up to so many others
_OF_WRITING = "steps", "unmasking", "tolerance", "stop_at_end", "top_p", "min_p"
_FINALISTS = 6  # the candidates whose fluency is read in full
_COST_OF_A_WORD = 0.5  # in log odds, for changing it


class EditPlan(NamedTuple):
    plan: Plan  # whose prompts are the texts
    amount: float


def plan_edit(
    model: Model, texts: str | Sequence[str], amount: float | None = None, **arguments: Any
) -> EditPlan:
    """Takes `edit`'s arguments. Sampling settings apply to the words that the model puts in."""
    if not model.family.continues_text:
        raise InputError(
            f"A model of the family {model.family.name} can't edit. To rewrite a part of a text, "
            "give it a template with a gap there."
        )
    if model.responds:
        raise InputError("A model of pairs can't edit, since it doesn't continue a text.")
    request, search = check_request(model, texts, **arguments)
    refuse_conflicts(
        {
            "Editing needs a guide, such as a classifier with a label.": not request.guides,
            "Editing takes an amount, and no guide's strength, weight, steps or rule.": any(
                guide.has_own_steps or not guide.has_default_rule for guide in request.guides
            ),
            "Editing takes no lexical constraint, reward, particles, attempts, best_of or "
            "max_new_tokens.": (
                request.constraints.any_given
                or search != SearchRequest([])
                or "max_new_tokens" in request.changed
            ),
            "An edit rewrites a whole text, so it takes no stop string and no messages.": (
                request.stop or any(isinstance(text, TemplatedChat) for text in request.prompts)
            ),
            f"A masked model's edit takes no {' or '.join(_OF_WRITING)}.": (
                model.family.mask_reader(model) and request.changed & {*_OF_WRITING}
            ),
            f"A text to edit can have at most {_MAX_CHARACTERS:,} characters.": any(
                len(text) > _MAX_CHARACTERS for text in request.prompts
            ),
        }
    )
    amount = DEFAULT_AMOUNT if amount is None else amount
    amount = check_value("amount", amount, float, between(0, 1))
    # Rows of different lengths gain nothing from drafts.
    plain = {"verify": False, "next_token": True} if request.settings.verify else {}
    named = {**request.named, **plain}
    request = dataclasses.replace(request, named=named, warns_of_prompts=False, is_edit=True)
    return EditPlan(plan_of(model, request, search), amount)


def edits_of(edit: EditPlan, skip: int = 0) -> Iterator[Sample]:
    """Yields `num_samples` edits of each of the plan's prompts, past `skip`."""
    model, request = edit.plan.model, edit.plan.request
    shared = Shared(edit.plan, Layout.of(model.tokenizer), Leanings(model, request.guides))
    for number in range(skip, len(request.prompts) * request.num_samples):
        index, sample = divmod(number, request.num_samples)
        editor = _Editor(shared, index, sample)
        text = editor.edit(request.prompts[index], edit.amount)
        tokens = model.tokenizer.encode(text)
        yield Sample("", text, tokens, True, 0, editor.proposer.calls, info=editor.info(text))


def changed_words(before: Words, after: Words) -> int:
    """The words and marks that were removed, or those that were added, if they are more."""
    old, new = ([word.strip() for word in each] for each in (before, after))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return max(len(before), len(after)) - sum(block.size for block in blocks)


def _sentences(text: str) -> list[Words]:
    sentences: list[list[str]] = [[]]
    for word in _WORD.findall(text):
        last = sentences[-1]
        stop = last[-1][-1] if last else " "
        has_ended = stop in "。！？।" or (stop in ".!?" and word[0].isspace())
        if has_ended or len(last) == _LONGEST_SENTENCE:
            sentences.append([])
        sentences[-1].append(word)
    return [tuple(each) for each in sentences if each]


def _spliced(words: Words, start: int, stop: int, new: Words) -> Words:
    """Replaces words[start:stop], keeping the white space before them and any opening capital."""
    result = [*words[:start], *new, *words[stop:]]
    if 0 < start < stop and new and is_word(words[start]):
        result[start] = words[start].removesuffix(words[start].lstrip()) + new[0].lstrip()
    if start == 0 and result:
        if new and stop == 0 and not words[0][0].isspace():
            result[len(new)] = " " + words[0]
        old, first = words[0].lstrip(), result[0].lstrip()
        first = first[0].upper() + first[1:] if old[0].isupper() else first
        result[0] = words[0].removesuffix(old) + first
    return tuple(result)


def _joined(words: Sequence[str]) -> str:
    return "".join(words).strip()


def _spans(words: Words, worst: Sequence[int]) -> list[tuple[int, int]]:
    """The spans to noise. A neutral sentence may need an addition, so one is empty."""
    end = len(words) - (not is_word(words[-1]))
    spans = {
        (start, stop)
        for n in worst
        for start in range(max(n - _REACH, 0), n + 1)
        for stop in range(n + 1, min(start + _REACH + 1, end) + 1)
        if not _PAIRED_MARK.search("".join(words[start:stop]))
    }
    return sorted(spans | {(end, end)})


class _Editor:
    def __init__(self, shared: Shared, index: int, sample: int) -> None:
        self._plan = plan = shared.plan
        self._tokenizer = plan.model.tokenizer
        self._score = WholeTextScore(plan.request.guides, self._tokenizer, index)
        rng = np.random.default_rng([plan.request.seed, index, sample])
        self.proposer = proposer_for(shared, self._score, rng)

    def info(self, text: str) -> dict[str, Any]:
        scores = {name: float(x([text])[0]) for name, x in self._plan.scorer.encoders.items()}
        passed = self._is_met(text) if self._score.has_goal else None
        decoder = self._plan.writer.decoder.name
        return {"decoder": decoder, "attempts": 1, "passed": passed, "scores": scores}

    def edit(self, text: str, amount: float) -> str:
        """Edits the sentences, from the worst, until the whole text meets the guides."""
        sentences = _sentences(text)
        words = sum(is_word(word) for each in sentences for word in each)
        allowed = max(math.floor(amount * words), amount > 0)
        for index in np.argsort(self._score(list(map(_joined, sentences))), kind="stable"):
            if not allowed or self._is_met(_joined([word for each in sentences for word in each])):
                break
            before = sentences[index]
            while better := self._improved(sentences[index], before, allowed):
                sentences[index] = better
            allowed -= changed_words(before, sentences[index])
        return "".join(word for each in sentences for word in each) + text[len(text.rstrip()) :]

    def _is_met(self, text: str) -> bool:
        return self._score.has_goal and bool(self._score([text])[0] >= 0)

    def _improved(self, words: Words, original: Words, allowed: int) -> Words | None:
        """The sentence after one more change, or None if it needs none or none is worth making."""
        spent = changed_words(original, words)
        if spent >= allowed or not any(map(is_word, words)) or self._is_met(_joined(words)):
            return None
        losses = self._candidates(words)
        changes = {x: changed_words(original, x) for x in losses}
        candidates = [x for x, changed in changes.items() if x and spent < changed <= allowed]
        if not candidates:
            return None
        old, *rows = self._rows([words, *candidates])
        prices = _COST_OF_A_WORD * np.array([changes[x] - spent for x in candidates])
        prices -= np.subtract(self._leanings(candidates), self.proposer.leaning(old))
        costs = prices + self.proposer.rough_harms(old, rows, [losses[x] for x in candidates])
        read = np.argsort(costs, kind="stable")[: self.proposer.most_read]
        now, *scores = self._score([_joined(words), *(_joined(candidates[n]) for n in read)])
        gains = np.zeros(len(candidates))
        gains[read] = np.subtract(scores, now)
        if not self._score.has_goal:  # its score has no scale, so its best gain is worth making
            gains *= 2 * costs.max() / max(gains.max(), 1e-30)
        finalists = [n for n in np.argsort(costs - gains, kind="stable") if gains[n] > 0]
        if not (finalists := finalists[:_FINALISTS]):
            return None
        harms = self.proposer.harms(old, [rows[n] for n in finalists])
        merits = gains[finalists] - prices[finalists] - harms
        is_worth_it = merits.max() > 0 or not self._score.has_goal
        return candidates[finalists[merits.argmax()]] if is_worth_it else None

    def _candidates(self, words: Words) -> dict[Words, float]:
        """Fills the spans round the words without which the sentence would score best.

        Each candidate comes with the loss of its new tokens, if the proposer knows that.
        """
        tokenizer, places = self._tokenizer, [n for n, x in enumerate(words) if is_word(x)]
        shorter = [words[:n] + words[n + 1 :] for n in places]
        without = self._score(list(map(_joined, shorter))) + self._leanings(shorter)
        worst = [places[n] for n in np.argsort(-without, kind="stable")[:_PLACES]]
        spans, gaps = _spans(words, worst), []
        for start, stop in spans:
            before = tokenizer.opened(tokenizer.encode(_joined(words[:start])) if start else [])
            rest = "".join(words[stop:])
            after = tokens_after(tokenizer, rest) or tokenizer.encode(rest) if rest else []
            opening = NEW_WORD if start else first_opening(tokenizer)
            gaps.append(Gap(before, opening, stop - start, [*after, tokenizer.end_id]))
        found: dict[Words, float] = {}
        for fill in sorted(self.proposer.fills(_joined(words), gaps), key=lambda each: each.loss):
            new = text_after(tokenizer, fill.tokens)
            if "\n" not in new and "\ufffd" not in new and tokenizer.unknown_id not in fill.tokens:
                candidate = _spliced(words, *spans[fill.gap], tuple(_WORD.findall(new)))
                found.setdefault(candidate, fill.loss)
        return found

    def _leanings(self, sentences: Sequence[Words]) -> list[float]:
        return list(map(self.proposer.leaning, self._rows(sentences)))

    def _rows(self, sentences: Sequence[Words]) -> list[list[int]]:
        tokenizer = self._tokenizer
        texts = tokenizer.encode([_joined(each) for each in sentences])
        return [[tokenizer.start_id, *each, tokenizer.end_id] for each in texts]
