"""How close samples come to human text: BLEU, chrF, ROUGE-L and MAUVE, by the field's libraries."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sacrebleu
from jaxtyping import Float

from ssd_jax.data.words import composed, is_word, lower_words, spaced
from ssd_jax.evaluation.bootstrap import Metric, estimate, percent
from ssd_jax.utils.errors import InputError

FEWEST_FOR_MAUVE = 100


class NotComputed(Exception):
    """Says why a metric has no value. The others are still reported."""


def _from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise NotComputed("the `eval` extra is not installed") from None


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """Corpus BLEU-4, at sacrebleu's defaults. If no text has a 4-gram, lower orders decide."""
    scorer = sacrebleu.BLEU(effective_order=True)  # silences a warning, and changes no count
    pairs = zip(texts, references, strict=True)
    scores = [scorer.sentence_score(spaced(x), list(map(spaced, theirs))) for x, theirs in pairs]
    parts = np.array([[*x.counts, *x.totals, x.sys_len, x.ref_len] for x in scores])

    def from_sums(sums: Float[np.ndarray, "10"]) -> float:
        n = sums.tolist()
        return sacrebleu.BLEU.compute_bleu(
            n[:4], n[4:8], n[8], n[9], smooth_method="exp", effective_order=True
        ).score

    return Metric(parts, from_sums)


def chrf(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Corpus chrF, at sacrebleu's defaults."""
    columns = itertools.zip_longest(*([composed(x) for x in each] for each in references))
    return sacrebleu.CHRF().corpus_score(list(map(composed, texts)), list(columns)).score


class _RougeWords:
    """rouge_score's own tokenizer drops all but a to z and the digits, and so whole scripts."""

    def tokenize(self, text: str) -> Sequence[str]:
        words = lower_words(text.replace("_", " "))
        return list(filter(is_word, words)) or lower_words(text)


def rouge_l(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """The mean ROUGE-L F-measure, with each text scored against its best reference."""
    scorer = _from_extra("rouge_score.rouge_scorer").RougeScorer(
        ["rougeL"], tokenizer=_RougeWords()
    )
    pairs = zip(references, texts, strict=True)
    return percent([scorer.score_multi(*pair)["rougeL"].fmeasure for pair in pairs])


def corpus_score(name: str, texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The value of bleu, chrf or rouge_l, with no interval."""
    if name == "chrf":
        return chrf(texts, references)
    try:
        return estimate({"bleu": bleu, "rouge_l": rouge_l}[name](texts, references), None).value
    except NotComputed as reason:
        raise InputError(f"There is no {name}: {reason}.") from None


def mauve(
    samples: Float[np.ndarray, "samples width"], human: Float[np.ndarray, "human width"]
) -> float:
    if min(len(samples), len(human)) < FEWEST_FOR_MAUVE:
        raise NotComputed(
            f"it needs {FEWEST_FOR_MAUVE} samples and as many human texts that aren't empty, "
            f"and there are {len(samples)} and {len(human)}"
        )
    if len(np.unique(np.vstack([samples, human]), axis=0)) < 2:
        raise NotComputed("all the texts are the same, so there is nothing to cluster")
    return 100 * _from_extra("mauve").compute_mauve(p_features=human, q_features=samples).mauve
