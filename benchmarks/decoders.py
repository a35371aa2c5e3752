"""Trains three recipes for the same time on a corpus, and plots their quality against calls.

    python -m benchmarks.decoders trainset.csv --column ref --workdir runs/decoders/e2e
    python -m benchmarks.decoders tinystories.jsonl --workdir runs/decoders/stories

All start from the config `plain_text`. The same command goes on where it stopped.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.evaluation import plots
from ssd_jax.evaluation.entries import Entry
from ssd_jax.evaluation.sweeps import Point, run_sweep

JUDGE, TOKENS = "distilbert/distilgpt2", 48
# Each recipe's lines of the plot: a name, the settings, and the steps of its points.
LINES: dict[str, list[tuple[str, dict[str, Any], list[int]]]] = {
    "published": [("published recipe", {}, [4, 16, 64, 256])],
    "separate": [("separate draws", {}, [2, 4, 8, 16, 32])],
    "joint": [
        ("joint projection", {"tolerance": 1.0}, [1, 2, 4, 8, 16, 64]),
        ("joint projection, no confidence", {"tolerance": 0}, [2, 3, 4, 8]),
        ("next-token head", {"next_token": True}, []),
    ],
}


def recipe(name: str, args: argparse.Namespace) -> ConfigDict:
    config = ssd_jax.load_config("plain_text")
    config.data.update(path=str(args.corpus), column=args.column)
    config.train.update(minutes=args.minutes, eval_samples=0, eval_every=10**6)
    if name == "separate":
        config.diffusion.joint_projection = False
    if name == "published":
        paper = ssd_jax.load_config("ssdlm_paper").diffusion.to_dict()
        config.diffusion.update(paper, block_size=8)
        config.sample.update(placement="uniform", early_exit=0.0)
    return config


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--column", default="text")
    parser.add_argument("--workdir", type=Path, default=Path("runs/decoders"))
    parser.add_argument("--minutes", type=float, default=10, help="of training, for a model")
    parser.add_argument("--num_samples", type=int, default=96)
    parser.add_argument("--only_train", choices=LINES, help="so that several can train at once")
    args = parser.parse_args()
    if args.only_train:
        ssd_jax.fit(recipe(args.only_train, args), args.workdir / args.only_train)
        return

    # Every sample has the same length, so that their calls can be compared.
    shared = {"max_new_tokens": TOKENS, "stop_at_end": False, "batch_size": 32}
    shared |= {"num_samples": args.num_samples}
    points = []
    for name, lines in LINES.items():
        model = model_of(ssd_jax.fit(recipe(name, args), args.workdir / name))
        for title, settings, counts in lines:
            for steps in [{"steps": count} for count in counts] or [{}]:
                points.append(Point({"model": title} | steps, model, shared | settings | steps))
    folder, evaluator = args.workdir / "scores", ssd_jax.Evaluator(judge=JUDGE)
    print(run_sweep(folder, shared, points, [Entry("", "")], evaluator))
    columns = json.loads((folder / "scores.json").read_text())["results"]
    up = ["perplexity", "entropy", "distinct_trigrams"]
    plots.figure(folder / "decoders.png", columns, ["network_calls"], ["steps"], up)


if __name__ == "__main__":
    common.run(main)
