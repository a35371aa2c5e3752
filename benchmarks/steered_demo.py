"""Steers `demo` by sentiment at the defaults, and gives the cost in passes of the classifier.

    python -m benchmarks.steered_demo trainset.csv --output steered.txt

Run it on an idle machine.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from tabulate import tabulate

import ssd_jax
from benchmarks import e2e
from benchmarks.reviews import GUIDE, LABELS
from ssd_jax.cli import common
from ssd_jax.extend import DefaultRule
from ssd_jax.utils.timing import clock_without_compiling

PROMPTS = ("The Eagle is", "", "Near the river,", "The food at Zizzi", "There is a", "Aromi has")
SETTINGS: dict[str, dict[str, Any]] = {
    "Defaults": {},
    "Gradient alone": {"rule": DefaultRule(draws=0)},
}


def seconds_per_pass(classifier: ssd_jax.Classifier, texts: list[str]) -> float:
    """The time for one text in a batch, once the classifier is compiled."""
    classifier.logits(texts)
    began = time.perf_counter()
    classifier.logits(texts)
    return (time.perf_counter() - began) / len(texts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset", type=Path)
    parser.add_argument("--num_samples", type=int, default=8, help="for each prompt and label")
    parser.add_argument("--output", type=Path, help="gets the texts, for labelling")
    args = parser.parse_args()

    lm, classifier, rows = ssd_jax.load("demo"), ssd_jax.Classifier(GUIDE), []
    unguided = lm.generate(PROMPTS, num_samples=args.num_samples)
    lines = [f"Unguided\t\t{x.prompt}{x.text}\n" for x in unguided]
    for name, settings in SETTINGS.items():
        for label in LABELS:
            guides = [classifier.guide(label, **settings)]
            with clock_without_compiling() as clock:
                began = clock()
                samples = lm.generate(
                    PROMPTS, guides=guides, num_samples=args.num_samples, attempts=1
                )
                seconds = (clock() - began) / len(samples)
            texts = [each.prompt + each.text for each in samples]
            passes = seconds / seconds_per_pass(classifier, texts)
            passed = 100 * sum(each.info["passed"] for each in samples) / len(samples)
            known = e2e.known_4grams(samples, args.trainset)
            rows.append([name, label, passed, known, seconds, passes])
            lines += [f"{name}\t{label}\t{text}\n" for text in texts]
    headers = [
        "",
        "Label",
        "Passed, %",
        "Known 4-grams, %",
        "Seconds a sample",
        "In classifier passes",
    ]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    if args.output:
        args.output.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    common.run(main)
