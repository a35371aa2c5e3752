"""Fills templates with `demo`, and checks the joins between the gaps and the given words.

    python -m benchmarks.templates trainset.csv devset.csv --output filled.txt

The check uses no model. It reduces a text to an outline of function words, verbs and runs of other
words. A join passes if the two items on each side of it occur together in human outlines.
Then it cuts gaps from held-out sentences, and scores the fills against the words that were cut.
"""

import argparse
import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
from tabulate import tabulate

import ssd_jax
from benchmarks import e2e
from ssd_jax.cli import common
from ssd_jax.data.files import read_records

TEMPLATES = (
    "The ___ is near the river.",
    "___ serves Italian food and ___.",
    "The Eagle is a ___ with a low customer rating.",
    "If you want ___, try ___.",
    "There is a ___ called The Mill.",
    "Near Café Rouge, ___ offers ___ at a low price.",
    "___ is not family-friendly, but ___.",
    "Zizzi ___ in the city centre.",
    "For ___, visit The Phoenix.",
    "The Punter is ___ and has ___.",
    "A ___ named Aromi ___.",
    "___ has a high customer rating.",
    "Located by the river, ___ is ___ for families.",
    "Cotto is a coffee shop that ___. It is ___.",
)
SETTINGS: dict[str, dict[str, Any]] = {
    "Defaults": {},
    "The head, by the automaton": {"next_token": True},
    "The same, attempts=1": {"next_token": True, "attempts": 1},
}
_FUNCTION_WORDS_AND_VERBS = """
    a an the and but or if that which who where it its they you there is are has have be not no
    in on at by of for with near to from called named located serves offers provides serving
    offering providing try visit want . ,"""
KEPT = frozenset(_FUNCTION_WORDS_AND_VERBS.split())
_REACH = 2  # items on each side of a join
_FEWEST = 2  # occurrences, since people make mistakes too


def outline(text: str) -> list[tuple[str, int]]:
    """Each item, with its offset. A run of words that aren't kept is one item."""
    items = [(".", -1)] * _REACH
    for match in re.finditer(r"[\w£][\w£-]*|[.,]", text):
        word = match[0]
        item = word.lower() if word.lower() in KEPT else "WORDS"
        if item in KEPT or item != items[-1][0]:
            items.append((item, match.start()))
    return items + [(".", len(text) + 1)] * _REACH


def windows(text: str) -> Iterator[tuple[tuple[str, ...], int]]:
    """The items round each boundary, with the offset of the item after it."""
    items = outline(text)
    for place in range(_REACH, len(items) - _REACH + 1):
        yield tuple(item for item, _ in items[place - _REACH : place + _REACH]), items[place][1]


def joins(template: str, text: str) -> list[int]:
    """The offsets at which a gap meets the template's own text."""
    match = re.fullmatch("(.+)".join(map(re.escape, template.split("___"))), text)
    assert match, f"{text!r} doesn't fit {template!r}"
    return [x for span in match.regs[1:] for x in span if 0 < x < len(text)]


def passes(template: str, text: str, counts: collections.Counter) -> list[bool]:
    found = list(windows(text))
    return [
        counts[next(window for window, offset in found if offset >= join)] >= _FEWEST
        for join in joins(template, text)
    ]


def cut_gaps(devset: Path, count: int) -> list[tuple[str, str]]:
    """Templates of held-out sentences that each lack 2 to 6 words, with those words."""
    rng, cut = np.random.default_rng(0), []
    texts = sorted({" ".join(record.text.split()) for record in read_records(devset, ["ref"])})
    for text in rng.choice([x for x in texts if 10 <= len(x.split()) <= 25], count, replace=False):
        words, size = text.split(), rng.integers(2, 7)
        start = rng.integers(1, len(words) - size)
        template = " ".join([*words[:start], "___", *words[start + size :]])
        cut.append((template, " ".join(words[start : start + size])))
    return cut


def gap_bleu(lm: ssd_jax.LanguageModel, cut: list[tuple[str, str]], **settings: Any) -> float:
    templates, gold = zip(*cut, strict=True)
    fills = [each.gaps[0] for each in lm.generate(template=templates, **settings)]
    return sacrebleu.corpus_bleu(fills, [gold], lowercase=True).score


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset", type=Path)
    parser.add_argument("devset", type=Path)
    parser.add_argument("--gaps", type=int, default=200, help="held-out sentences to cut")
    parser.add_argument("--num_samples", type=int, default=8, help="for each template")
    parser.add_argument("--output", type=Path, help="gets the texts, for labelling")
    args = parser.parse_args()

    corpus = [record.text for record in read_records(args.trainset, ["ref"])]
    counts = collections.Counter(window for text in corpus for window, _ in windows(text))
    lm, rows, lines = ssd_jax.load("demo"), [], []
    for name, settings in SETTINGS.items():
        passed, samples = [], []
        for seed, template in enumerate(TEMPLATES):
            drawn = lm.generate(
                template=template, num_samples=args.num_samples, seed=seed, **settings
            )
            samples += drawn
            for text in (each.text.strip() for each in drawn):
                passed += (verdicts := passes(template, text, counts))
                lines.append(f"{name}\t{template}\t{text}\t{verdicts}\n")
        known = e2e.known_4grams(samples, args.trainset)
        distinct = 100 * len({each.text for each in samples}) / len(samples)
        rows.append([name, len(passed), 100 * np.mean(passed), known, distinct])
        rows[-1].append(gap_bleu(lm, cut_gaps(args.devset, args.gaps), **settings))
    headers = ["", "Joins", "Pass, %", "Known 4-grams, %", "Distinct texts, %", "Gap BLEU"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
    if args.output:
        args.output.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    common.run(main)
