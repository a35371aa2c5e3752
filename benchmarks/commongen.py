"""Writes a sentence for each of CommonGen's concept sets, with its words required and without.

    pip install lemminflect
    python -m benchmarks.commongen commongen.txt --output commongen

The file has a set of words on each line. Any inflection of a word counts, as in CommonGen.
`labels.tsv` in `--output` gets the sentences, shuffled and with no sign of their setting. Fill in
its column `acceptable` with 1 or 0, and run the command again for the rates.
"""

import argparse
import csv
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import ssd_jax
from ssd_jax.cli import common

EXAMPLES = {
    "dog frisbee catch": "A dog jumps to catch a frisbee.",
    "stove cook pot": "A woman is cooking soup in a pot on the stove.",
    "tourist read train": "A tourist reads a map while waiting for the train.",
    "row lake fog": "Two friends row their boat across a lake in the fog.",
}
STOP = [".", "\n"]  # so that a text is one sentence
MAX_NEW_TOKENS = 32
SETTINGS = "required", "unconstrained"


def prompt_for(words: str) -> str:
    pairs = [*((x, f" {sentence}\n\n") for x, sentence in EXAMPLES.items()), (words, "")]
    return "".join(f"Words: {', '.join(x.split())}\nSentence:{after}" for x, after in pairs)


def forms_of(word: str) -> str:
    import lemminflect

    forms = (lemminflect.getAllInflections(word, kind).values() for kind in ("NOUN", "VERB"))
    return "|".join(sorted({word, *(x for kind in forms for each in kind for x in each)}))


def has_all(words: str, text: str) -> bool:
    return all(re.search(rf"\b({forms_of(x)})\b", text, re.IGNORECASE) for x in words.split())


def written(
    lm: ssd_jax.LanguageModel, sets: list[str], setting: str, seed: int
) -> Iterator[dict[str, Any]]:
    own: dict[str, Any] = {"stop": STOP, "max_new_tokens": MAX_NEW_TOKENS, "seed": seed}
    if setting == "required":
        own["require"] = [[forms_of(word) for word in each.split()] for each in sets]
    samples = lm.stream(list(map(prompt_for, sets)), batch_size=10, **own)
    for words, sample in zip(sets, samples, strict=True):
        text = sample.text.strip()
        row = {"setting": setting, "words": words, "text": text, "has_all": has_all(words, text)}
        yield row | sample.info | {"calls": sample.network_calls}


def labels_of(rows: list[dict[str, Any]], path: Path) -> dict[tuple[str, str], bool]:
    """Writes the sentences for labelling, or reads their labels once every one has its own."""
    if not path.exists():
        blind = sorted({(row["words"], row["text"], "") for row in rows})
        random.Random(0).shuffle(blind)
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([("words", "text", "acceptable"), *blind])
    with path.open(encoding="utf-8", newline="") as file:
        found = list(csv.DictReader(file, delimiter="\t"))
    if any(row["acceptable"] not in ("0", "1") for row in found):
        print(f"Label each line of {path} with 1 or 0, and run this again.")
        return {}
    return {(row["words"], row["text"]): row["acceptable"] == "1" for row in found}


def report(rows: list[dict[str, Any]], labels: dict[tuple[str, str], bool]) -> str:
    table = []
    for name in dict.fromkeys(row["setting"] for row in rows):
        own = [row for row in rows if row["setting"] == name]
        has_words = np.array([row["has_all"] for row in own])
        line = {"": name, "Decoder": own[0]["decoder"], "Sets": len(own)}
        line |= {"Attempts": max(row["attempts"] for row in own), "Every word": has_words.sum()}
        if labels:
            is_good = np.array([labels[row["words"], row["text"]] for row in own])
            line |= {"Acceptable": is_good.sum(), "Both": (is_good & has_words).sum()}
        table.append(line | {"Calls": np.mean([row["calls"] for row in own])})
    return tabulate(table, "keys", "github", floatfmt=".1f")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--lines", type=int, nargs=2, default=(1, 50), metavar=("FIRST", "LAST"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    args = parser.parse_args()

    first, last = args.lines
    sets = args.sets.read_text(encoding="utf-8").splitlines()[first - 1 : last]
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for setting in args.settings:
        if not (path := args.output / f"{setting}.jsonl").exists():
            with path.open("w", encoding="utf-8") as file:
                for row in written(ssd_jax.load(args.model), sets, setting, args.seed):
                    print(json.dumps(row), file=file, flush=True)
        own = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
        if [row["words"] for row in own] != sets:
            raise ssd_jax.InputError(f"{path} is unfinished, or is of other sets. Delete it.")
        rows += own
    has_both = len(args.settings) == len(SETTINGS)
    print(report(rows, labels_of(rows, args.output / "labels.tsv") if has_both else {}))


if __name__ == "__main__":
    common.run(main)
