"""Steers a small review model by sentiment, and has an outside classifier judge the result.

    python -m benchmarks.sentiment REVIEWS PROMPTS --workdir runs/sentiment

REVIEWS is a folder with negative.txt and positive.txt, a sentence to a line. Every fifth sentence
trains the outside classifier, and the others train the language model. The same command goes on
where it stopped.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.data.files import read_records
from ssd_jax.data.prompts import read_prompts
from ssd_jax.evaluation.entries import Entry
from ssd_jax.evaluation.sweeps import Point, run_sweep
from ssd_jax.guidance.guide import DEFAULT_STRENGTH
from ssd_jax.nn.padding import padded_batches
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source

GUIDE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LABELS = ("negative", "positive")


def train(sentences: Sequence[str], workdir: Path) -> ssd_jax.LanguageModel:
    workdir.mkdir(parents=True, exist_ok=True)
    (workdir / "reviews.txt").write_text("\n".join(sentences), encoding="utf-8")
    config = ssd_jax.default_config()
    config.data.path = str(workdir / "reviews.txt")
    config.tokenizer.update(vocab_size=4096, tidy_spaces=True)
    config.model.update(layers=3, width=160, heads=4, mlp_width=480, max_length=24)
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.1, warmup_steps=50)
    config.train.update(steps=4000, batch_size=32, log_every=100, eval_every=1000, eval_samples=0)
    config.diffusion.update(noise="dense", next_token_weight=0.0)
    config.sample.update(steps=16, max_new_tokens=24, top_p=0.9, early_exit=0.0)
    return ssd_jax.fit(config, workdir / "model")


def as_written(line: str) -> str:
    """The corpus is lower-cased and tokenized, and the prompts and GPT-2's text are not."""
    return re.sub(r" (?=n't|[.,!?'])", "", line.strip().capitalize())


class OutsideClassifier:
    """Ridge regression on the mean hidden state of a frozen RoBERTa, which never guides."""

    def __init__(self, sentences: Sequence[str], labels: Sequence[str]) -> None:
        roberta = read_pretrained(Source("FacebookAI/roberta-base"), "masked LM")
        self.tokenizer, self.network = roberta.tokenizer, roberta.network()
        features = self.features(sentences)
        self.mean, self.spread = features.mean(axis=0), features.std(axis=0)
        x = (features - self.mean) / self.spread
        ridge = x.T @ x + len(x) * np.eye(x.shape[1])
        self.direction = np.linalg.solve(ridge, x.T @ [2 * LABELS.index(y) - 1 for y in labels])

    @staticmethod
    @jax.jit
    def pooled(network: Any, tokens: jax.Array, present: jax.Array) -> jax.Array:
        hidden = jax.vmap(network.encode)(network.word_table[tokens], present)
        return hidden.mean(axis=1, where=present[..., None])

    def features(self, texts: Sequence[str]) -> np.ndarray:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        rows = [[start, *ids, end] for ids in self.tokenizer.encode([x.strip() for x in texts])]
        features = np.zeros((len(rows), self.network.config.width))
        for indices, *batch in padded_batches(rows, self.network.config.max_length):
            features[indices] = self.pooled(self.network, *batch)[: len(indices)]
        return features

    def __call__(self, texts: Sequence[str]) -> list[str]:
        scores = (self.features(texts) - self.mean) / self.spread @ self.direction
        return [LABELS[int(score > 0)] for score in scores]


def split_reviews(folder: Path) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Labelled sentences for the language model, and others for the outside classifier."""
    labelled = [
        (as_written(record.text), label)
        for label in LABELS
        for record in read_records(folder / f"{label}.txt", [])
    ]
    unseen = {text for text, _ in labelled[::5]}
    return [pair for pair in labelled if pair[0] not in unseen], labelled[::5]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reviews", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--workdir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--num_samples", type=int, default=4, help="for each prompt and label")
    parser.add_argument("--strengths", type=float, nargs="*", default=[0, 2, 4, 8, 16])
    parser.add_argument("--best_of", type=int, nargs="*", default=[4, 16, 48])
    parser.add_argument("--guided_best_of", type=int, default=3, help="at the default strength")
    args = parser.parse_args()

    for_model, for_outside = split_reviews(args.reviews)
    sentences = [text for text, _ in for_model]
    model, guiding = train(sentences, args.workdir), ssd_jax.Classifier(GUIDE)
    outside = OutsideClassifier(*zip(*for_outside, strict=True))
    texts, labels = zip(*for_model[::4], strict=True)
    accuracy = np.mean(np.array(outside(texts)) == labels)
    print(f"The outside classifier is right on {accuracy:.1%} of {len(texts)} other sentences.")
    evaluator = ssd_jax.Evaluator(training_set=sentences, classifier=outside)

    def point(label: str, **varied: Any) -> Point:
        strength = varied.get("guidance_strength", 0)
        arguments = {
            "guides": [guiding.guide(label, strength=strength, during=(0, 0.75))],
            # The reviews are short, and the model would often end right after the prompt.
            "length": (6, 15),
            "num_samples": args.num_samples,
            "best_of": varied.get("best_of", 1),
            "seed": LABELS.index(label),
            # A guide runs on every row until the last of its batch has ended.
            "batch_size": 2 if strength else 16,
        }
        return Point(varied, model_of(model), arguments)

    about = {name: value for name, value in vars(args).items() if not isinstance(value, Path)}
    for label in LABELS:
        points = [point(label, guidance_strength=strength) for strength in args.strengths]
        points += [point(label, best_of=best_of) for best_of in args.best_of]
        points += [point(label, guidance_strength=DEFAULT_STRENGTH, best_of=args.guided_best_of)]
        prompts = [Entry("", each.text, label=label) for each in read_prompts(args.prompts)]
        print(label, run_sweep(args.workdir / label, about, points, prompts, evaluator), sep="\n")


if __name__ == "__main__":
    common.run(main)
