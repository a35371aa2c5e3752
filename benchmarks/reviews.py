"""What the benchmarks on reviews share: the split of the data, a small model and a judge."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import ssd_jax
from ssd_jax.data.files import read_records
from ssd_jax.nn.padding import padded_batches
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source

GUIDE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LABELS = ("negative", "positive")

Labelled = list[tuple[str, str]]


class Reviews(NamedTuple):
    """Three parts of the labelled sentences, which have none in common."""

    for_model: Labelled
    for_judge: Labelled
    held_out: Labelled


def parser(about: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("reviews", type=Path, help="has negative.txt and positive.txt")
    made.add_argument("--workdir", type=Path, default=Path("runs/reviews"))
    made.add_argument("--seed", type=int, default=0)
    return made


def as_written(line: str) -> str:
    """The corpus is lower-cased and tokenized, and the prompts and GPT-2's text are not."""
    return re.sub(r" (?=n't|[.,!?'])", "", line.strip().capitalize())


def read(folder: Path) -> Reviews:
    labelled = [
        (as_written(record.text), label)
        for label in LABELS
        for record in read_records(folder / f"{label}.txt", [])
    ]
    unseen = dict(labelled[::5])
    held_out = dict(list(unseen.items())[::5])
    return Reviews(
        [pair for pair in labelled if pair[0] not in unseen],
        [pair for pair in unseen.items() if pair[0] not in held_out],
        list(held_out.items()),
    )


def train(reviews: Reviews, workdir: Path) -> ssd_jax.LanguageModel:
    """The corpus is so small that more steps would only overfit it."""
    workdir.mkdir(parents=True, exist_ok=True)
    path = workdir / "reviews.txt"
    path.write_text("\n".join(text for text, _ in reviews.for_model), encoding="utf-8")
    config = ssd_jax.default_config()
    config.data.path = str(path)
    config.tokenizer.update(vocab_size=4096, tidy_spaces=True)
    config.model.update(layers=3, width=160, heads=4, mlp_width=480, max_length=24, dropout=0.1)
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.1, warmup_steps=50)
    config.train.update(steps=600, batch_size=32, log_every=100, eval_every=600, eval_samples=0)
    config.sample.update(steps=16, max_new_tokens=24, top_p=0.9)
    return ssd_jax.fit(config, workdir / "model")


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


def outside_classifier(reviews: Reviews) -> OutsideClassifier:
    outside = OutsideClassifier(*zip(*reviews.for_judge, strict=True))
    texts, labels = zip(*reviews.held_out, strict=True)
    accuracy = np.mean(np.array(outside(texts)) == labels)
    print(f"The outside classifier is right on {accuracy:.1%} of {len(texts)} held-out sentences.")
    return outside
