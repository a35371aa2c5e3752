"""Trains five models for the same time on E2E, and scores them beside human text.

    python -m benchmarks.e2e_comparison trainset.csv devset.csv

They share the backbone, the batch and the optimizer, and all but Diffusion-LM share the tokenizer.
Run it on an idle machine. The same command goes on where it stopped.
"""

from typing import Any

from benchmarks import e2e
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.evaluation.sweeps import Point

SETTINGS: dict[str, list[dict[str, Any]]] = {
    "autoregressive": [{}],
    "head": [{"verify": True}, {"next_token": True}, {"steps": 32}],
    "ours": [{"steps": 8}, {"steps": 32}],
    "published": [{"steps": 32}, {"steps": 1000}],
    "diffusion-lm": [{"steps": 16}, {"steps": 64}],
}


def main() -> None:
    args = e2e.arguments(__doc__, "comparison", minutes=20, num_prompts=128, models=list(SETTINGS))
    points = []
    for name in args.models:
        model = e2e.train(e2e.recipe(name, args.trainset), args.minutes, args.workdir / name)
        for settings in SETTINGS[name]:
            exact = {"early_exit": 0.0} if "steps" in settings and name != "diffusion-lm" else {}
            points.append(Point({"model": name} | settings, model_of(model), settings | exact))
    print(e2e.score(args, points, tokenized_as=args.models[0]))


if __name__ == "__main__":
    common.run(main)
