"""Measures what each approximation of --fast costs in quality, on a model of the published recipe.

    python -m benchmarks.fast trainset.csv devset.csv

It first trains that model on E2E. The same command goes on where it stopped.
"""

import numpy as np

import ssd_jax
from benchmarks import e2e
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.evaluation.sweeps import Point

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PLACED = {"steps": 250, "placement": "informative", "early_exit": 0.1}
# Each makes its change on top of those before it, and the last has all that --fast has.
CHANGES = {
    "exact": {"steps": 1000},
    "placed steps, early exit": PLACED,
    "sparse noise": PLACED | {"noise": "sparse"},
    "cached context": PLACED | {"fast": True, "shortlist": 0},
    "shortlist": PLACED | {"fast": True},
}


def steered(model: ssd_jax.LanguageModel) -> None:
    """The classifier judges its own work, so these figures serve only to compare the two."""
    classifier = ssd_jax.Classifier(SST2)
    guided = {"guides": [classifier.guide("negative")], "attempts": 1}
    for name, settings in (
        ("unguided", {}),
        ("all tokens", guided | {"shortlist": 0}),
        ("shortlist", guided),
    ):
        samples = model.generate(num_samples=64, max_new_tokens=16, fast=True, steps=64, **settings)
        labels = classifier.logits([each.text for each in samples]).argmax(axis=1)
        print(f"{name}: {np.mean(labels == 0):.0%} of {len(samples)} are negative", flush=True)


def main() -> None:
    args = e2e.arguments(__doc__, "fast", minutes=0, num_prompts=128)
    config = e2e.recipe("published", args.trainset)
    config.train.update(steps=8000, minutes=args.minutes)
    model = ssd_jax.fit(config, args.workdir / "published")
    points = [
        Point({"model": k}, model_of(model), x | {"batch_size": 64}) for k, x in CHANGES.items()
    ]
    print(e2e.score(args, points, "published"), flush=True)
    steered(model)


if __name__ == "__main__":
    common.run(main)
