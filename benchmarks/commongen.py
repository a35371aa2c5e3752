"""Writes a sentence for each of CommonGen's concept sets, with its words required and without.

    pip install lemminflect
    python -m benchmarks.commongen commongen.txt --output labels.tsv

The file has a set of words on each line. Any inflection of a word counts, as in CommonGen.
`--output` gets the sentences, shuffled and with no sign of their setting. Fill in its column
`acceptable` with 1 or 0, and run the command again with `--labelled` for the rates.
"""

import argparse
import csv
import json
import random
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import ssd_jax
from ssd_jax.cli import common

EXAMPLES = {
    "dog frisbee catch": "A dog jumps to catch a frisbee.",
    "kitchen soup stir": "A woman is stirring a pot of soup in the kitchen.",
    "bench newspaper read": "An old man reads a newspaper on a bench.",
    "boat lake row": "Two friends row a boat across the lake.",
}
STOP = [".", "\n"]  # so that a text is one sentence
MAX_NEW_TOKENS = 32


def prompt_for(words: str) -> str:
    pairs = [*((x, f" {sentence}\n\n") for x, sentence in EXAMPLES.items()), (words, "")]
    return "".join(f"Words: {', '.join(x.split())}\nSentence:{after}" for x, after in pairs)


def forms_of(word: str) -> str:
    import lemminflect

    forms = (lemminflect.getAllInflections(word, kind).values() for kind in ("NOUN", "VERB"))
    return "|".join(sorted({word, *(x for kind in forms for each in kind for x in each)}))


def has_all(words: str, text: str) -> bool:
    return all(re.search(rf"\b({forms_of(x)})\b", text, re.IGNORECASE) for x in words.split())


def written(lm: ssd_jax.LanguageModel, sets: list[str], seed: int) -> list[dict[str, Any]]:
    required = [[forms_of(word) for word in each.split()] for each in sets]
    settings: dict[str, dict[str, Any]] = {
        "Required words": {"require": required},
        "No constraint": {},
        "No constraint, greedy": {"temperature": 0.0},
    }
    prompts, rows = list(map(prompt_for, sets)), []
    for name, own in settings.items():
        began = time.process_time()
        samples = lm.generate(prompts, stop=STOP, max_new_tokens=MAX_NEW_TOKENS, seed=seed, **own)
        seconds = (time.process_time() - began) / len(sets)
        for words, sample in zip(sets, samples, strict=True):
            text = sample.text.strip()
            row = {"setting": name, "words": words, "text": text, "has_all": has_all(words, text)}
            rows.append(row | sample.info | {"calls": sample.network_calls, "seconds": seconds})
    return rows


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
        costs = {"Calls": "calls", "CPU seconds": "seconds"}
        table.append(line | {k: np.mean([row[x] for row in own]) for k, x in costs.items()})
    return tabulate(table, "keys", "github", floatfmt=".1f")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--lines", type=int, nargs=2, default=(1, 50), metavar=("FIRST", "LAST"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True, help="a .tsv file, for labelling")
    parser.add_argument("--labelled", action="store_true", help="only read --output, and report")
    args = parser.parse_args()

    key, labels = args.output.with_suffix(".key.json"), {}
    if args.labelled:
        rows = json.loads(key.read_text(encoding="utf-8"))
        with args.output.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t"):
                if row["acceptable"] not in ("0", "1"):
                    raise ssd_jax.InputError(f"{row['text']!r} needs a label of 1 or 0.")
                labels[row["words"], row["text"]] = row["acceptable"] == "1"
    else:
        common.prepare_output(args.output, overwrite=False)
        first, last = args.lines
        sets = args.sets.read_text(encoding="utf-8").splitlines()[first - 1 : last]
        rows = written(ssd_jax.load(args.model), sets, args.seed)
        key.write_text(json.dumps(rows, indent=1), encoding="utf-8")
        blind = sorted({(row["words"], row["text"], "") for row in rows})
        random.Random(args.seed).shuffle(blind)
        with args.output.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([("words", "text", "acceptable"), *blind])
    print(report(rows, labels))


if __name__ == "__main__":
    common.run(main)
