"""Runs every metric that a set of samples allows, and says why the others have no value."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ssd_jax.config.rules import check_value
from ssd_jax.config.sections import DEFAULT_JUDGE, DEFAULT_PARSER
from ssd_jax.data.parser import Parser
from ssd_jax.data.trees import Parse
from ssd_jax.data.words import join_words, lacks_spaces, lower_words
from ssd_jax.evaluation import control, diversity, references
from ssd_jax.evaluation.bootstrap import FEWEST_PROMPTS, Estimate, Metric, estimate, percent, ratio
from ssd_jax.evaluation.entries import MAX_ENTRIES, Attempt, Entry, as_gold, attempt_of, groups_of
from ssd_jax.evaluation.judge import Judge, Verdict
from ssd_jax.evaluation.markers import Markers
from ssd_jax.evaluation.references import NotComputed
from ssd_jax.guidance.encoders.classifier import Classifier, has_labels
from ssd_jax.protocols import Sample
from ssd_jax.sampling.pipeline import as_row
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.progress import progress_bar


class _Sheet:
    """Collects the scores of one set of texts, and the reason for each that is missing."""

    def __init__(self, given: Sequence[Entry], markers: Markers) -> None:
        entries = [_unmarked(entry, markers) for entry in given]
        self.entries, self.groups = entries, groups_of(entries)
        self.by_prompt = len(self.groups) >= FEWEST_PROMPTS
        self.counts = {"samples": len(entries), "empty": sum(not x.text.strip() for x in entries)}
        if marked := sum(x.text != y.text for x, y in zip(given, entries, strict=True)):
            self.counts["with_markers"] = marked
        if unspaced := sum(lacks_spaces(x.text) for x in entries):
            self.counts["cut_into_characters"] = unspaced
        self.scores: dict[str, Estimate] = {}
        self.not_computed: dict[str, str] = {}
        self.about: dict[str, str] = {}
        self.features: Float[np.ndarray, "texts width"] = np.zeros((0, 0))

    def add(self, name: str, result: Metric | Estimate | float) -> None:
        if isinstance(result, Metric):
            singly = [[index] for index in range(len(self.entries))]
            result = estimate(result, self.groups if self.by_prompt else singly)
        result = result if isinstance(result, Estimate) else Estimate(result)
        if np.isfinite(result.value):
            self.scores[name] = result
        else:
            self.not_computed[name] = "there is too little text"

    def attempt(self, name: str, compute: Callable[..., Any], *arguments: Any) -> None:
        """Adds the score `compute(*arguments)`, or records why it can't be computed."""
        try:
            self.add(name, compute(*arguments))
        except NotComputed as reason:
            self.not_computed[name] = str(reason)

    def as_dict(self) -> dict[str, Any]:
        scores = {name: each.as_dict() for name, each in self.scores.items()}
        found = {"counts": self.counts, "scores": scores, "not_computed": self.not_computed}
        return self.about | found


class Scored(NamedTuple):
    """The report's columns for a set of samples, and for the human text if there is any."""

    samples: dict[str, Any]
    human: dict[str, Any] | None


class Evaluator:
    """Scores samples as `python -m ssd_jax.evaluate` does.

    Args:
        judge: The model that scores perplexity and MAUVE: an autoregressive model or an
            SSD-LM with a next-token head, by Hub id or folder. None skips those scores.
        human: Texts to compare with, in place of the samples' gold continuations.
        training_set: Documents that the samples may have copied from.
        classifier: Decides which samples have the wanted label. A `Classifier`, or a function
            from a list of texts to their labels.
        parser: The spaCy pipeline that checks pos, tree and span targets.
        lowercase: Ignore letter case in BLEU and chrF.
    """

    def __init__(
        self,
        *,
        judge: str | os.PathLike[str] | None = DEFAULT_JUDGE,
        human: Iterable[str] = (),
        training_set: Iterable[str] = (),
        classifier: Classifier | Callable[[list[str]], Sequence[Any]] | None = None,
        parser: str | os.PathLike[str] = DEFAULT_PARSER,
        lowercase: bool = False,
    ) -> None:
        self._parser = functools.cache(lambda: Parser(os.fspath(parser)))
        self._human = [
            Entry(each) if isinstance(each, str) else Entry(each.text, each.context)
            for each in _listed("human", human, (str, Entry))
        ]
        documents = _listed("training_set", training_set, (str,))
        self._classifier, self._lowercase = classifier, lowercase
        self._judge = None if judge is None else Judge(judge)
        self._markers = Markers(self._judge.tokenizer.markers.values() if self._judge else ())
        self._training_set = list(map(self._markers.removed, documents))
        self._human_sheet = functools.lru_cache(maxsize=8)(self._alone)

    def score(
        self,
        samples: Sequence[Sample | str],
        *,
        gold: Sequence[str | Sequence[str]] | None = None,
        label: str | int | None = None,
    ) -> dict[str, Any]:
        """Computes every metric that the samples allow.

        Args:
            samples: Results of `generate`, or plain texts.
            gold: For each sample, a human continuation or a list of them.
            label: The label that every sample should have, according to the classifier.

        Returns:
            A dict like one column of the command's JSON. "counts" counts the samples, "scores" has
            each metric's "value" and any 95% interval as "low" and "high", and "not_computed"
            says why a metric has no value. "judge" names what scored the perplexity.
        """
        if isinstance(samples, str) or not 0 < len(samples) <= MAX_ENTRIES:
            raise InputError(f"score takes a list of 1 to {MAX_ENTRIES:,} samples or texts.")
        if gold is not None and (isinstance(gold, str) or len(gold) != len(samples)):
            raise InputError(f"gold needs an entry for each of the {len(samples)} samples.")
        entries = []
        for index, sample in enumerate(samples):
            own = () if gold is None else as_gold(gold[index], f"Sample {index}")
            if isinstance(sample, Sample):
                calls, attempt = sample.network_calls, attempt_of(as_row(sample), f"Sample {index}")
                entries.append(
                    Entry(
                        sample.text, sample.prompt, own, label, calls, attempt, sample.is_response
                    )
                )
            else:
                entries.append(Entry(check_value("A sample", sample, str), "", own, label))
        return self._score(entries).samples

    def _score(self, entries: Sequence[Entry]) -> Scored:
        sheet = self._alone(entries)
        entries = sheet.entries
        texts, golds = [each.text for each in entries], [each.gold for each in entries]
        if golds[0]:
            if self._lowercase:
                texts, golds = [x.lower() for x in texts], [tuple(map(str.lower, x)) for x in golds]
            sheet.add("bleu", references.bleu(texts, golds))
            sheet.add("chrf", references.chrf(texts, golds))
            sheet.attempt("rouge_l", references.rouge_l, texts, golds)
        else:
            sheet.not_computed |= dict.fromkeys(
                ["bleu", "chrf", "rouge_l"], "the samples have no gold"
            )

        firsts = [entries[group[0]] for group in sheet.groups if golds[0]]
        human = self._human or [
            Entry(x.gold[0], x.prompt, x.gold, is_response=x.is_response) for x in firsts
        ]
        human = human or _sources_of_targets([entries[group[0]] for group in sheet.groups])
        theirs = self._human_sheet(tuple(human)) if human else None
        if self._judge and theirs:
            sheet.add("log_perplexity_distance", _log_distance(sheet, theirs))
            sheet.attempt("mauve", references.mauve, sheet.features, theirs.features)
        elif self._judge:
            reason = "there is no human text: give gold continuations, or --human"
            sheet.not_computed |= dict.fromkeys(["log_perplexity_distance", "mauve"], reason)
        return Scored(sheet.as_dict(), theirs.as_dict() if theirs else None)

    def _alone(self, given: Sequence[Entry]) -> _Sheet:
        """Computes the scores that need no human text."""
        sheet = _Sheet(given, self._markers)
        entries, texts = sheet.entries, [x.text for x in sheet.entries]
        wholes = [self._markers.removed(x.context + x.text) for x in entries]
        if entries[0].label is not None:
            sheet.add("accuracy", self._accuracy(entries, wholes))
        if attempts := [entry.attempt for entry in entries if entry.attempt]:
            if len(attempts) < len(entries):
                raise InputError(
                    "Some samples have a target and some don't. Score each kind alone."
                )
            parses = functools.cache(functools.partial(self._parses, attempts))
            for name, compute in control.success_rates(attempts, parses):
                sheet.attempt(name, compute)
        words = [lower_words(text) for text in texts]
        tokens: Sequence[Sequence[Any]] = words
        if self._judge:
            tokens = [verdict.tokens for verdict in _judged(self._judge, sheet)]

        for n in (1, 2, 3):
            # A resampled text would be a repeat of itself, so only whole prompts are resampled.
            units = sheet.groups if sheet.by_prompt else None
            sheet.add(f"dist_{n}", estimate(diversity.dist(texts, sheet.groups, n), units))
        sheet.add("distinct_trigrams", diversity.distinct_trigrams(words))
        sheet.add("self_bleu", diversity.self_bleu(words))
        sheet.add("entropy", diversity.entropy(tokens))
        sheet.add("zipf", diversity.zipf(tokens))
        sheet.add("repetition", percent([diversity.ends_in_a_loop(each) for each in tokens]))
        if self._training_set:
            with_prompts = [lower_words(whole) for whole in wholes]
            for name, metric in diversity.overlap(words, with_prompts, self._training_set).items():
                sheet.add(name, metric)
        sheet.add("length", ratio([len(each) for each in words]))
        if None not in (calls := [entry.network_calls for entry in entries]):
            sheet.add("network_calls", ratio(np.array(calls)))
        return sheet

    def _parses(self, attempts: Sequence[Attempt]) -> list[Parse]:
        try:
            return list(self._parser()(each.words for each in attempts))
        except InputError as error:
            raise NotComputed(str(error).rstrip(".")) from None

    def _accuracy(self, entries: Sequence[Entry], texts: list[str]) -> Metric:
        if self._classifier is None:
            raise InputError("A label needs a classifier to judge by.")
        wanted: list[Any] = [entry.label for entry in entries]
        if isinstance(self._classifier, Classifier):
            has_label = has_labels(self._classifier, texts, wanted).tolist()
        else:
            has_label = [a == b for a, b in zip(self._classifier(texts), wanted, strict=True)]
        # An empty sample would be judged by its prompt alone.
        pairs = zip(has_label, entries, strict=True)
        return percent([bool(hit and entry.text.strip()) for hit, entry in pairs])


def score_entries(evaluator: Evaluator, entries: Sequence[Entry]) -> Scored:
    """Scores entries for the commands, which read prompts, labels and targets from files."""
    return evaluator._score(entries)


def _unmarked(entry: Entry, markers: Markers) -> Entry:
    """A prompt keeps its markers, since the judge reads it and doesn't score it."""
    text, *gold = (markers.removed(x, bool(entry.context)) for x in (entry.text, *entry.gold))
    if gold and not any(map(str.strip, gold)):
        raise InputError(f"The gold text {entry.gold[0]!r:.60} is only markers. Remove its row.")
    return entry._replace(text=text, gold=tuple(filter(str.strip, gold)))


def _sources_of_targets(entries: Sequence[Entry]) -> list[Entry]:
    """The human sentences that the targets came from, whose scores are a practical ceiling."""
    targets = [each.attempt.target for each in entries if each.attempt]
    if not all(target.sentence for target in targets):
        return []
    return [Entry(join_words(x.sentence), attempt=Attempt(x, tuple(x.sentence))) for x in targets]


def _listed(name: str, texts: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    if isinstance(texts, Iterable) and not isinstance(texts, str):
        texts = list(texts)
        if all(isinstance(each, kinds) for each in texts):
            return texts
    raise InputError(f"{name} is a list of texts.")


def _judged(judge: Judge, sheet: _Sheet) -> list[Verdict]:
    """Runs the judge, adds its perplexities and features to `sheet`, and returns its verdicts."""
    with progress_bar() as bar:
        task = bar.add_task("", total=len(sheet.entries))
        verdicts = judge.read(
            [entry.context for entry in sheet.entries],
            [entry.text for entry in sheet.entries],
            lambda share: bar.advance(task, share * len(sheet.entries)),
        )
    sheet.about["judge"] = judge.description
    losses, sizes = np.array([(x.losses.sum(), len(x.losses)) for x in verdicts]).T
    sheet.add("perplexity", ratio(losses, sizes, np.exp))
    each = np.exp(losses / np.maximum(sizes, 1))
    sheet.add("mean_perplexity", ratio(each * (sizes > 0), sizes > 0))
    sheet.features = np.stack([verdict.features for verdict in verdicts])[sizes > 0]
    sheet.counts["past_the_window"] = sum(verdict.overflowed for verdict in verdicts)
    sheet.counts["with_unknown_words"] = sum(
        judge.tokenizer.unknown_id in x.tokens for x in verdicts
    )
    return verdicts


def _log_distance(ours: _Sheet, theirs: _Sheet) -> Estimate:
    """The absolute difference between the log perplexities of two sets of texts."""
    if not ("perplexity" in ours.scores and "perplexity" in theirs.scores):
        return Estimate(np.nan)
    a, b = ours.scores["perplexity"], theirs.scores["perplexity"]
    draws = None if a.draws is None or b.draws is None else np.abs(np.log(a.draws / b.draws))
    return Estimate(abs(np.log(a.value / b.value)), draws)
