"""A Diffusion-LM's success at the six control tasks, beside unguided and human text.

    python -m benchmarks.controls trainset.csv devset.csv TARGETS --judge runs/e2e_judge

TARGETS is a folder with the paper's attribute.jsonl, pos.jsonl, spans.jsonl and
pos_and_attribute.jsonl. Tune on their even lines, and report the odd ones. It needs spaCy.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.data.files import read_records
from ssd_jax.data.labels import read_attributes
from ssd_jax.data.parser import Parser
from ssd_jax.data.targets import Target, check_controls, field_key, parse_target, squeezed
from ssd_jax.data.text_files import read_lines
from ssd_jax.data.trees import format_tree
from ssd_jax.data.words import join_words, split_words
from ssd_jax.evaluation import report
from ssd_jax.evaluation.entries import Attempt, Entry
from ssd_jax.families.embedding.control.classifier import for_targets
from ssd_jax.sampling.pipeline import as_row

SUCCESS = ("attribute", "family_friendly", "pos", "tree", "span", "length_met", "given_kept")
BESIDE = ("perplexity", "known_4grams", "distinct_trigrams", "copied")
TASKS = ("attribute", "pos", "tree", "span", "length", "attribute,pos", "attribute,tree", "infill")
GAP_WORDS, CANDIDATES = (3, 8), 16


def arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("trainset", "devset", "targets"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="demo-diffusion-lm")
    parser.add_argument("--judge", required=True, help="of fluency: a run of the config e2e_judge")
    parser.add_argument("--lines", choices=["odd", "even"], default="odd", help="counted from 1")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--num_samples", type=int, default=4, help="for each target")
    parser.add_argument("--workdir", type=Path, default=Path("runs/controls"), help="for samples")
    return parser.parse_args(argv)


def all_targets(args: argparse.Namespace) -> dict[str, list[Any]]:
    def lines(name: str) -> list[Any]:
        return [json.loads(line) for line in read_lines(args.targets / f"{name}.jsonl")]

    rng = random.Random(0)
    texts = dict.fromkeys(record.text for record in read_records(args.devset, ["ref"]))
    sentences = [words for words in map(split_words, texts) if 12 <= len(words) <= 62]
    trees = [{"tree": format_tree(parse)} for parse in Parser()(rng.sample(sentences, 100))]
    both = lines("pos_and_attribute")
    targets = {
        "attribute": lines("attribute"),
        "pos": lines("pos"),
        "tree": trees,
        "span": lines("spans"),
        "length": list(range(10, 41)),
        "attribute,pos": both,
        "attribute,tree": [a | {"attr": b["attr"]} for a, b in zip(trees, both, strict=True)],
        "infill": [cut_gap(words, rng) for words in rng.sample(sentences, 200)],
    }
    halves = {task: rows[args.lines == "even" :: 2] for task, rows in targets.items()}
    # The field has only two values, and a half with one of them would say little.
    family = [each for each in targets["attribute"] if each[0] == "family"]
    halves["attribute"] = [each for each in halves["attribute"] if each not in family] + family * 5
    return halves


def cut_gap(words: list[str], rng: random.Random) -> dict[str, str]:
    size = rng.randint(*GAP_WORDS)
    start = rng.randint(2, len(words) - size - 2)
    parts = words[:start], words[start : start + size], words[start + size :]
    return dict(zip(("left", "gold", "right"), map(join_words, parts), strict=True))


def entry(target: Target, words: Sequence[str]) -> Entry:
    return Entry(join_words(words), attempt=Attempt(target, tuple(words)))


def human_attributes(args: argparse.Namespace, targets: Sequence[Target]) -> Iterator[Entry]:
    """Texts that people wrote for each value, from the training set, which alone has them all."""
    written: dict[tuple[str, str], list[list[str]]] = {}
    for text in read_attributes(args.trainset, "ref", "mr"):
        for field, value in text.attributes.items():
            written.setdefault((field_key(field), squeezed(value)), []).append(text.parse.words)
    for target in targets:
        ((field, value),) = target.attributes.items()
        chosen = random.Random(0).choices(written[field_key(field), squeezed(value)], k=20)
        yield from (entry(target, words) for words in chosen)


def row(task: str, source: str, column: dict[str, Any]) -> list[str]:
    names = [name for name in (*SUCCESS, "gap_bleu", "gap_rouge_l") if name in column["scores"]]
    success = "; ".join(f"{name} {report._cell(column, name)}" for name in names)
    return [task, source, success, *(report._cell(column, name) for name in BESIDE)]


def main() -> None:
    args = arguments()
    model, given = ssd_jax.load(args.model), all_targets(args)
    corpus = [record.text for record in read_records(args.trainset, ["ref"])]
    evaluator = ssd_jax.Evaluator(judge=args.judge, training_set=corpus)
    args.workdir.mkdir(parents=True, exist_ok=True)

    def scored(task: str, source: str, samples: list[ssd_jax.Sample]) -> list[str]:
        lines = (json.dumps(as_row(sample)) + "\n" for sample in samples)
        (args.workdir / f"{task} {source}.jsonl").write_text("".join(lines))
        return row(task, source, evaluator.score(samples))

    unguided = model.generate(num_samples=200)
    rows = [scored("none", "unguided", unguided)]
    for task in args.tasks:
        if task == "infill":
            gaps = {"shortest_gap": GAP_WORDS[0], "longest_gap": GAP_WORDS[1]}
            for count in (1, CANDIDATES):
                samples = model.generate(targets=given[task], best_of=count, **gaps)
                rows.append(scored(task, f"best of {count}", samples))
            continue
        samples = model.generate(targets=given[task], num_samples=args.num_samples)
        rows.append(scored(task, "guided", samples))
        targets = [parse_target(each, check_controls(task), task) for each in given[task]]
        others = {
            "unguided": [entry(targets[n % len(targets)], x.words) for n, x in enumerate(unguided)]
        }
        if "pos" in task or "tree" in task:  # their length is pinned, which helps by itself
            lengths = model.generate(targets=[target.word_count for target in targets])
            pairs = zip(targets, lengths, strict=True)
            others["length alone"] = [entry(target, x.words) for target, x in pairs]
        if task == "attribute":
            others["human"] = list(human_attributes(args, targets))
        elif task in ("pos", "tree", "span"):
            others["human"] = [entry(target, target.sentence) for target in targets]
        rows += [row(task, name, evaluator._alone(x).as_dict()) for name, x in others.items()]
    print(tabulate(rows, ["Task", "Text", "Success", *BESIDE], tablefmt="github"))

    targets = [parse_target(each, ("span",), "span") for each in given["span"]]
    (chart,) = for_targets(model_of(model), targets, given=())
    known, spans = set(chart.labels), [target.spans for target in targets]
    atoms = sum(all(span.label in known for span in each) for each in spans) / len(spans)
    chains = sum(len(each) > 1 for each in spans) / len(spans)
    print(f"Span targets whose labels the parser has: {atoms:.0%}. Unary chains: {chains:.0%}.")


if __name__ == "__main__":
    common.run(main)
