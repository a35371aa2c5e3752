"""Changes as few words of a text as it takes to satisfy guides.

Each round finds the words that count most against the guides, has the model write others in their
place under the guides' gradient, and keeps the replacement that best joins score with fluency.
"""

import dataclasses
import difflib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from jaxtyping import Array, Float

from ssd_jax.config.rules import between, check_value, refuse_conflicts
from ssd_jax.data.words import SPELLED_WORD, is_word
from ssd_jax.families.family import Model
from ssd_jax.families.token_losses import losses_after
from ssd_jax.guidance.guide import Draft, Guide
from ssd_jax.guidance.whole_text import WholeTextScore
from ssd_jax.protocols import Sample
from ssd_jax.sampling.edit_score import EditScore, Words, joined
from ssd_jax.sampling.pipeline import samples_of
from ssd_jax.sampling.plan import Plan, plan_of
from ssd_jax.sampling.request import SearchRequest, check_request
from ssd_jax.utils.errors import InputError

DEFAULT_AMOUNT = 0.5
_MAX_CHARACTERS = 20_000
_WORD = regex.compile(rf"\s*+(?:{SPELLED_WORD})")  # or a mark, with the white space before it
_LONGEST_SENTENCE = 40  # in words and marks; a longer one is edited in parts
_LONGEST_SPAN = 3  # words that one round may remove, or put in
_SLIGHT = 0.1  # in a label's log odds: no word is changed to gain less than this
_PLACES = 2  # words that a round tries to replace
_DRAWS = 16  # continuations that the model writes from each start
_FINALISTS = 40  # the most fluent candidates, which the guides then read; with no head, all
# What a candidate's merit is made of, in nats of fluency.
_COST_OF_A_CHANGE = 2.0
_WORTH_OF_BEST_GAIN = 24.0
_WORTH_OF_GOAL = 4.0
# The most harm to fluency, in nats, that a change may do: so much, and more for each of log odds.
_HARM_ALLOWED, _HARM_FOR_A_GAIN = 5.0, 2.0
_NEW_TOKENS_SHARE = 0.5  # of their loss; in full it would always be better to delete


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
            f"A text to edit can have at most {_MAX_CHARACTERS:,} characters.": any(
                len(text) > _MAX_CHARACTERS for text in request.prompts
            ),
        }
    )
    amount = DEFAULT_AMOUNT if amount is None else amount
    amount = check_value("amount", amount, float, between(0, 1))
    return EditPlan(
        plan_of(model, dataclasses.replace(request, warns_of_prompts=False), search), amount
    )


def edits_of(edit: EditPlan, skip: int = 0) -> Iterator[Sample]:
    """Yields `num_samples` edits of each of the plan's prompts, past `skip`."""
    model, request = edit.plan.model, edit.plan.request
    for number in range(skip, len(request.prompts) * request.num_samples):
        index, sample = divmod(number, request.num_samples)
        editor = _Editor(edit.plan, index, sample)
        text = editor.edit(request.prompts[index], edit.amount)
        tokens = model.tokenizer.encode(text)
        yield Sample("", text, tokens, True, 0, editor.calls, info=editor.info(text))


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
    """Replaces words[start:stop], keeping the sentence's opening white space and capital."""
    result = [*words[:start], *new, *words[stop:]]
    if start == 0 and result:
        if new and stop == 0 and not words[0][0].isspace():
            result[len(new)] = " " + words[0]
        old, first = words[0].lstrip(), result[0].lstrip()
        first = first[0].upper() + first[1:] if old[0].isupper() else first
        result[0] = words[0].removesuffix(old) + first
    return tuple(result)


def _harm(
    old: list[int],
    old_losses: Float[np.ndarray, " old"],
    new: list[int],
    new_losses: Float[np.ndarray, " new"],
) -> float:
    """The loss of the tokens put in, and the rise in the loss of those after them.

    A comparison of whole likelihoods would reward the removal of any rare word.
    """
    start = len(os.path.commonprefix([old, new]))  # type: ignore[type-var]
    kept = len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]]))  # type: ignore[type-var]
    rises = new_losses[len(new) - kept :] - old_losses[len(old) - kept :]
    return _NEW_TOKENS_SHARE * new_losses[start : len(new) - kept].sum() + rises.clip(0).sum()


def _linear_score(draft: Draft) -> Float[Array, ""]:
    return (draft.probs @ draft.target).sum()


class _Editor:
    def __init__(self, plan: Plan, index: int, sample: int) -> None:
        self._model, self._request, self.calls = plan.model, plan.request, 0
        self._score = EditScore(WholeTextScore(plan.request.guides, plan.model.tokenizer, index))
        self._has_head = plan.model.has_next_token_probabilities
        self._encoders = plan.scorer.encoders
        self._diffuses = plan.writer.decoder.name == "diffusion"
        self._rng = np.random.default_rng([plan.request.seed, index, sample])

    def info(self, text: str) -> dict[str, Any]:
        scores = {name: float(score([text])[0]) for name, score in self._encoders.items()}
        passed = bool(self._score.needs_no_edit([text])) if self._score.has_goal else None
        decoder = "diffusion" if self._diffuses else "next_token"
        return {"decoder": decoder, "attempts": 1, "passed": passed, "scores": scores}

    def edit(self, text: str, amount: float) -> str:
        """Edits the sentences, from the worst, until the whole text meets the guides."""
        sentences = _sentences(text)
        words = sum(is_word(word) for each in sentences for word in each)
        allowed, score = max(math.floor(amount * words), amount > 0), self._score
        for index in np.argsort(score.of_texts(list(map(joined, sentences))), kind="stable"):
            if not allowed or score.needs_no_edit([word for each in sentences for word in each]):
                break
            if score.needs_no_edit(before := sentences[index]):
                continue
            while better := self._improved(sentences[index], before, allowed):
                sentences[index] = better
            allowed -= changed_words(before, sentences[index])
        return "".join(word for each in sentences for word in each) + text[len(text.rstrip()) :]

    def _improved(self, words: Words, original: Words, allowed: int) -> Words | None:
        """The sentence after one more replacement, or None if it needs none or none helps."""
        score, spent = self._score([words]), changed_words(original, words)
        if spent >= allowed or self._score.meet_goal(score, original)[0]:
            return None
        changes = {x: changed_words(original, x) for x in self._candidates(words)}
        candidates = [x for x, changed in changes.items() if x and spent < changed <= allowed]
        if not candidates:
            return None
        sizes = np.array([changes[x] for x in candidates])
        harms = self._harms(words, candidates)
        merits = -harms - _COST_OF_A_CHANGE * sizes
        most = _FINALISTS if self._has_head else None
        finalists = np.argsort(-merits, kind="stable")[:most]
        scores = self._score([candidates[n] for n in finalists])
        gains, least = scores.total - score.total, _SLIGHT * self._score.has_goal
        if self._score.has_goal:
            gains[harms[finalists] > _HARM_ALLOWED + _HARM_FOR_A_GAIN * gains] = 0
        if not gains.max() > least:
            return None
        worth = _WORTH_OF_BEST_GAIN * gains / gains.max()
        worth += _WORTH_OF_GOAL * self._score.meet_goal(scores, original)
        merits = np.where(gains > least, merits[finalists] + worth, -np.inf)
        return candidates[finalists[merits.argmax()]]

    def _candidates(self, words: Words) -> Iterator[Words]:
        """Rewrites the text round each of the words without which it would score best."""
        without = self._score([words[:n] + words[n + 1 :] for n in range(len(words))]).total
        without[[not is_word(word) for word in words]] = -np.inf
        worst = np.argsort(-without, kind="stable")[:_PLACES].tolist()
        end = len(words) - (not is_word(words[-1]))  # a neutral sentence may need an addition
        spans = sorted({(max(n - back, 0), n) for n in worst for back in (0, 1)} | {(end, end)})
        for (start, last), written in zip(spans, self._continuations(words, spans), strict=True):
            fills = dict.fromkeys(x[:size] for x in written for size in range(_LONGEST_SPAN + 1))
            for stop in range(last, min(start + _LONGEST_SPAN, len(words)) + 1):
                yield from (_spliced(words, start, stop, new) for new in fills)

    def _continuations(self, words: Words, spans: list[tuple[int, int]]) -> list[list[Words]]:
        """What the model writes from the start of each span, guided as the span's last word is."""
        model, tokenizer = self._model, self._model.tokenizer
        prompts = [joined(words[:start]) for start, _ in spans]
        gradient = self._score.gradient(joined(words))
        places = [len(tokenizer.encode(joined(words[:last]))) for _, last in spans]
        guide = Guide(_linear_score, targets=gradient[np.minimum(places, len(gradient) - 1)])
        # These settings are checked already, so they stand in for the model's own.
        settings = dataclasses.replace(self._request.settings, max_new_tokens=8)
        config = dataclasses.replace(model.config, sample=settings)
        request, search = check_request(
            model := dataclasses.replace(model, config=config),
            prompts,
            guides=[guide],
            num_samples=_DRAWS,
            attempts=1,
            seed=int(self._rng.integers(2**32)),
            batch_size=self._request.batch_size,
            next_token=settings.verify or settings.next_token,  # so short a text needs no drafts
        )
        plan = plan_of(model, dataclasses.replace(request, warns_of_prompts=False), search)
        plan = plan._replace(scorer=plan.scorer._replace(checks_fluency=False))
        written: list[list[Words]] = [[] for _ in spans]
        for number, sample in enumerate(samples_of(plan)):
            self.calls += sample.network_calls
            new = _WORD.findall(sample.text.split("\n")[0])
            written[number // _DRAWS].append(tuple(new if sample.ended else new[:-1]))
        return written

    def _harms(self, words: Words, candidates: Sequence[Words]) -> Float[np.ndarray, " candidates"]:
        """How much less fluent than `words` each candidate is, by the next-token head."""
        model = self._model
        if not self._has_head:
            return np.zeros(len(candidates))
        texts = model.tokenizer.encode([joined(each) for each in (words, *candidates)])
        start, end = model.tokenizer.start_id, model.tokenizer.end_id
        rows = [[*text, end] for text in texts]
        losses = [each[0] for each in losses_after(model, [[start]] * len(rows), rows)]
        before, *after = zip(rows, losses, strict=True)
        return np.array([_harm(*before, *each) for each in after])
