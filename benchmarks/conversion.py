"""Converts a causal model to an SSD-LM on E2E, and compares it with a start from random weights.

    python -m benchmarks.conversion trainset.csv devset.csv

Each run goes on where it stopped. Time the last table on an idle machine.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tabulate import tabulate

import ssd_jax
from benchmarks import verification
from ssd_jax.cli import common
from ssd_jax.config.sections import DataConfig
from ssd_jax.data.sources import read_documents

RUNS = "adapters", "whole", "random"


def config_of(run: str, args: argparse.Namespace) -> ConfigDict:
    config = ssd_jax.load_config("from_causal")
    config.data.update(path=args.trainset, validation_path=args.devset, column="ref")
    config.model.update(init_from=args.base, max_length=32)
    config.train.update(steps=args.steps, batch_size=4, eval_every=100, eval_samples=0)
    config.train.update(checkpoint_every=200, eval_rows=48)
    config.sample.max_new_tokens = 20
    if run != "adapters":
        config.model.adapter_rank = 0
        config.optimizer.update(
            name="adamw", learning_rate=1e-4 if run == "whole" else 4e-4, ema=0.0
        )
    if run == "random":
        shape = ssd_jax.load(args.base).config.model.to_dict()
        config.model.update(shape | {"family": "ssd-lm", "max_length": 32, "output_head": "linear"})
        config.tokenizer.update(kind="hub", name=args.base)
    return config


def perplexity(model: ssd_jax.LanguageModel, texts: list[str]) -> float:
    return np.exp(-model.log_prob(texts).sum() / sum(map(len, model.tokenizer.encode(texts))))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset")
    parser.add_argument("devset")
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--workdir", type=Path, default=Path("runs/conversion"))
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 skips it")
    args = parser.parse_args()

    base = ssd_jax.load(args.base)
    texts = read_documents(DataConfig(path=args.devset, column="ref"))[::20]
    texts = [text for text in texts if len(base.encode(text)) <= 32]
    rows = [["The base model", None, perplexity(base, texts)]]
    prompts = [x[: x.index(" ", 12)] for x in texts[::12]]
    greedy = [x.tokens for x in base.generate(prompts, temperature=0, max_new_tokens=20)]
    del base
    for run in args.runs:
        model = ssd_jax.fit(config_of(run, args), args.workdir / run)
        logged = list(
            map(json.loads, (args.workdir / run / "metrics.jsonl").read_text().splitlines())
        )
        seconds = 1 / np.median([row["steps_per_second"] for row in logged])
        verified = model.generate(prompts, temperature=0, max_new_tokens=20)
        same = sum(x.tokens == theirs for x, theirs in zip(verified, greedy, strict=True))
        loss = logged[-1]["held_out/loss_denoising"]
        rows.append([run, loss, perplexity(model, texts), seconds, f"{same} of {len(greedy)}"])
        print(rows[-1], *(x.prompt + x.text for x in verified[:3]), sep="\n  ", flush=True)
        if args.rounds and run != "random":
            settings = {"prompts": prompts, "max_new_tokens": 20}
            print(
                verification.table(verification.compare(model, 1, args.rounds, (1, 3, 7), settings))
            )
    headers = "", "Denoising loss", "Perplexity", "Seconds a step", "The base's greedy text"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    common.run(main)
