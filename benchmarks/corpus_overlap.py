"""Scores a file of samples against the corpus that the model was trained on.

    python -m ssd_jax.sample --num_samples 200 --output samples.jsonl
    python benchmarks/corpus_overlap.py samples.jsonl trainset.csv

Text is lower-cased and split into words and punctuation marks.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from ssd_jax.data.files import read_records

Words = tuple[str, ...]


def words(text: str) -> Words:
    return tuple(re.findall(r"\w+|[^\w\s]", text.lower()))


def ngrams(texts: Sequence[Words], n: int) -> list[Words]:
    return [text[i : i + n] for text in texts for i in range(len(text) - n + 1)]


def score(samples: Sequence[Words], corpus: Sequence[Words]) -> dict[str, float]:
    known, sentences = set(ngrams(corpus, 4)), set(corpus)
    fourgrams, trigrams = ngrams(samples, 4), ngrams(samples, 3)
    return {
        "4-grams in the corpus, %": 100 * sum(gram in known for gram in fourgrams) / len(fourgrams),
        "distinct trigrams, %": 100 * len(set(trigrams)) / len(trigrams),
        "not copies, %": 100 * sum(text not in sentences for text in samples) / len(samples),
        "mean length": sum(map(len, samples)) / len(samples),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("samples", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--column", default="ref", help="of the corpus (default: ref)")
    args = parser.parse_args()

    samples = list(read_records(args.samples, ["text"]))
    corpus = [words(record.text) for record in read_records(args.corpus, [args.column])]
    scores = score([words(sample.text) for sample in samples], corpus)
    if all("ended" in sample.other_fields for sample in samples):
        scores["ended, %"] = 100 * sum(s.other_fields["ended"] for s in samples) / len(samples)
    print(json.dumps({name: round(value, 1) for name, value in scores.items()}))


if __name__ == "__main__":
    main()
