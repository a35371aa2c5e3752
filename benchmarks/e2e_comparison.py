"""Trains three models for the same time on E2E, and scores them beside human text.

    python -m benchmarks.e2e_comparison trainset.csv devset.csv

They share the backbone, the tokenizer, the batch and the optimizer, so only the method differs.
Run it on an idle machine. The same command goes on where it stopped.
"""

from benchmarks import e2e
from ssd_jax import _cli
from ssd_jax.evaluation.sweeps import Point
from ssd_jax.sampling.generation import Order

STEPS = {"autoregressive": [None], "published": [32, 1000], "ours": [8, 32]}


def main() -> None:
    args = e2e.arguments(__doc__, "comparison", minutes=6, num_prompts=128)
    points = []
    for name, step_counts in STEPS.items():
        model = e2e.train(e2e.recipe(name, args.trainset), args.minutes, args.workdir / name)
        for steps in step_counts:
            varied = {"model": name} | ({"steps": steps} if steps else {})
            points.append(
                Point(varied, model, Order({"steps": steps, "early_exit": 0.0} if steps else {}))
            )
    print(e2e.score(args, points))


if __name__ == "__main__":
    _cli.run(main)
