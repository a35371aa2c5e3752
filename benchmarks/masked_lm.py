"""Edits reviews and fills templates with a masked LM, under judges that take no part.

    python -m benchmarks.masked_lm REVIEWS

REVIEWS also has rewrites.jsonl, with a `text`, the label to edit it `to`, and a person's
`reference`. The editor's constants were chosen on its even lines, so this reports the odd ones.
"""

import json
import time

import numpy as np
import sacrebleu
from tabulate import tabulate

import ssd_jax
from benchmarks import reviews
from ssd_jax.cli import common

TEMPLATES = (
    "The committee postponed the vote because ___.",
    "After the storm, the ___ was closed for a week.",
    "Photosynthesis is the process by which plants ___ sunlight.",
    "She opened the letter and ___ before she could finish it.",
    "The new phone has a ___ screen, but its battery ___.",
    "To install the package, you first need to ___.",
    "In 1969, astronauts ___ for the first time.",
    "The goalkeeper ___ in the last minute of the match.",
    "If the fever lasts more than three days, ___ a doctor.",
    "Shares of the company fell after it ___ on Tuesday.",
    "My grandmother always kept ___ in the kitchen drawer.",
    "The novel tells the story of a ___ who returns to her village.",
    "Add the flour and stir until the mixture ___.",
    "___ is the largest city in the region.",
    "The judge ruled that the evidence ___, and the case was dismissed.",
    "We missed the last train, so we had to ___.",
    "The study found that children who ___ sleep better.",
    "He plays the ___ in a band with ___.",
    "Please send me the report ___ so that I can review it.",
    "The old bridge was built of ___ and still carries ___ today.",
)


def edit(lm: ssd_jax.LanguageModel, rows: list[dict], data: reviews.Reviews, seed: int) -> None:
    texts, people = ([row[name] for row in rows] for name in ("text", "reference"))
    classifier, edits, began = ssd_jax.Classifier(reviews.GUIDE), {}, time.perf_counter()
    for label in reviews.LABELS:
        own = [row["text"] for row in rows if row["to"] == label]
        edited = lm.edit(own, guides=[classifier.guide(label)], seed=seed)
        edits |= {(text, label): each.text for text, each in zip(own, edited, strict=True)}
    print(f"{len(rows)} edits, at {(time.perf_counter() - began) / len(rows):.1f} seconds each")

    ours, wanted = [edits[x["text"], x["to"]] for x in rows], [row["to"] for row in rows]
    nli, judge = ssd_jax.Classifier("FacebookAI/roberta-large-mnli"), ssd_jax.Evaluator()
    ridge, table = reviews.outside_classifier(data), []
    for name, found in {"Copying": texts, "Edited": ours, "People": people}.items():
        written = list(map(reviews.as_written, found))
        pairs = [(x, f"This review is {label}.") for x in written for label in reviews.LABELS]
        logits = nli.logits(pairs)[:, [x.lower() for x in nli.labels].index("entailment")]
        by_nli = np.take(reviews.LABELS, logits.reshape(-1, 2).argmax(axis=1))
        flipped = [100 * np.mean(np.equal(x, wanted)) for x in (by_nli, ridge(written))]
        bleu = sacrebleu.corpus_bleu(written, [list(map(reviews.as_written, people))]).score
        table.append([name, *flipped, judge.score(written)["scores"]["perplexity"]["value"], bleu])
    headers = ["", "Flipped by NLI, %", "Flipped by ridge, %", "Perplexity", "BLEU"]
    print(tabulate(table, headers, "github", floatfmt=".1f"))
    print(*(f"{old} → {new}" for old, new in zip(texts[:10], ours, strict=False)), sep="\n")


def main() -> None:
    parser = reviews.parser(__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    args = parser.parse_args()
    lm, began = ssd_jax.load(args.model), time.perf_counter()
    for sample in lm.generate(template=TEMPLATES, seed=args.seed):
        print(sample.text, sample.gaps, flush=True)
    print(f"Templates took {(time.perf_counter() - began) / len(TEMPLATES):.1f} seconds each.")
    lines = (args.reviews / "rewrites.jsonl").read_text(encoding="utf-8").splitlines()
    edit(lm, list(map(json.loads, lines[1::2])), reviews.read(args.reviews), args.seed)


if __name__ == "__main__":
    common.run(main)
