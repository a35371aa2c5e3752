"""How varied samples are, and how much of them comes from a training set."""

import bisect
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import sacrebleu
from scipy import stats

from ssd_jax.data.words import lower_words, spaced
from ssd_jax.evaluation.bootstrap import Metric, percent, ratio

Words = tuple[str, ...]
_BLEU_ORDERS = range(1, 5)


def ngrams(items: Sequence[Hashable], n: int) -> list[tuple[Any, ...]]:
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def dist(texts: Sequence[str], groups: Sequence[Sequence[int]], n: int) -> Metric:
    """The SSD-LM authors' Dist-n: a prompt's distinct n-grams over its *words*, then the mean."""
    shares, counted = np.zeros((2, len(texts)))
    for group in groups:
        split = [spaced(texts[index]).split(" ") for index in group if texts[index].strip()]
        if total := sum(map(len, split)):
            distinct = {gram for each in split for gram in ngrams(each, n)}
            shares[group[0]], counted[group[0]] = len(distinct) / total, 1
    return percent(shares.tolist(), counted.tolist())


def distinct_trigrams(samples: Sequence[Words]) -> float:
    """The percentage of trigrams that are distinct, over all the samples together."""
    trigrams = [gram for sample in samples for gram in ngrams(sample, 3)]
    return 100 * len(set(trigrams)) / len(trigrams) if trigrams else np.nan


def zipf(samples: Sequence[Sequence[Hashable]]) -> float:
    """Minus the log-log slope of frequency against rank, over the 5,000 commonest tokens."""
    counts = [count for _, count in Counter(x for each in samples for x in each).most_common(5000)]
    if len(counts) < 2:
        return np.nan
    return -np.polyfit(np.log(np.arange(1, len(counts) + 1)), np.log(counts), 1)[0]


def ends_in_a_loop(tokens: Sequence[Hashable]) -> bool:
    """The SSD-LM authors' test of whether a text ends by repeating a phrase of up to 90 tokens."""

    def copies(size: int) -> int:
        count, end = 1, len(tokens) - size
        while end >= size and tokens[end - size : end] == tokens[-size:]:
            count, end = count + 1, end - size
        return count

    size = max(range(1, 91), key=copies)  # the shortest, on a tie
    return copies(size) > (1 if size >= 3 else 50)


def entropy(samples: Sequence[Sequence[Hashable]]) -> Metric:
    """The mean entropy, in nats, of a sample's own token frequencies."""
    each = [stats.entropy(list(Counter(sample).values())) if sample else 0 for sample in samples]
    return ratio(each, [bool(sample) for sample in samples])


def self_bleu(samples: Sequence[Words]) -> Metric:
    """The mean of each sample's sentence BLEU, with all the others as its references.

    sacrebleu would count the references' n-grams again for each sample. But an n-gram's greatest
    count among the others is one of its two greatest counts among all, so this takes linear time.
    """
    counts = [Counter(gram for n in _BLEU_ORDERS for gram in ngrams(x, n)) for x in samples]
    top_two: dict[Words, list[int]] = {}
    for counted in counts:
        for gram, count in counted.items():
            top_two[gram] = sorted([*top_two.get(gram, [0]), count])[-2:]
    lengths = sorted(len(sample) for sample in samples if sample)

    def score(sample: Words, counted: Counter[Words]) -> float:
        matched = [0] * len(_BLEU_ORDERS)
        for gram, count in counted.items():
            second, first = top_two[gram]
            matched[len(gram) - 1] += second if count == first else count
        own = bisect.bisect_left(lengths, len(sample))
        neighbours = lengths[max(own - 1, 0) : own] + lengths[own + 1 : own + 2]
        closest = min(neighbours, key=lambda length: abs(length - len(sample)))
        totals = [max(len(sample) - n + 1, 0) for n in _BLEU_ORDERS]
        return sacrebleu.BLEU.compute_bleu(
            matched, totals, len(sample), closest, smooth_method="exp", effective_order=True
        ).score

    scored = [bool(sample) and len(lengths) > 1 for sample in samples]
    rows = zip(samples, counts, scored, strict=True)
    return ratio([score(sample, counted) if ok else 0 for sample, counted, ok in rows], scored)


def overlap(
    samples: Sequence[Words], with_prompts: Sequence[Words], documents: Sequence[str]
) -> dict[str, Metric]:
    """Measures the samples that copy a training document, and their 4-grams seen in training."""
    fourgrams = [ngrams(sample, 4) for sample in samples]
    sought = {gram for each in fourgrams for gram in each}
    wholes = {*samples, *with_prompts} - {()}
    found: set[Words] = set()
    copied: set[Words] = set()
    for document in map(lower_words, documents):
        found |= sought.intersection(ngrams(document, 4))
        copied |= wholes & {document}
    pairs = zip(samples, with_prompts, strict=True)
    return {
        "copied": percent([bool(alone and {alone, whole} & copied) for alone, whole in pairs]),
        "known_4grams": percent(
            [sum(gram in found for gram in each) for each in fourgrams], list(map(len, fourgrams))
        ),
    }
