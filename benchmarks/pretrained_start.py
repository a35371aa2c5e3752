"""Trains the same short run on E2E from a masked LM's weights, and from random ones.

    python -m benchmarks.pretrained_start trainset.csv

It prints each run's held-out loss, and keeps nothing.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

from ml_collections import ConfigDict

import ssd_jax
from ssd_jax.cli import common
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source


def held_out_loss(config: ConfigDict) -> float:
    with tempfile.TemporaryDirectory() as workdir:
        ssd_jax.fit(config, workdir)
        last = Path(workdir, "metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last)["held_out/loss"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    config = ssd_jax.default_config()
    config.data.update(path=args.trainset, column="ref")
    config.tokenizer.update(kind="hub", name=args.model)
    shape = read_pretrained(Source(args.model), "masked LM").config
    config.model.update(dataclasses.asdict(shape), max_length=24)
    config.diffusion.update(self_conditioning=False, next_token_weight=0.0)
    config.optimizer.update(name="adamw", learning_rate=2e-4, warmup_steps=5, ema=0.0)
    config.train.update(steps=args.steps, batch_size=8, log_every=10, eval_rows=128, eval_samples=0)
    for start in (args.model, ""):
        config.model.init_from = start
        print(f"From {start or 'random weights'}: {held_out_loss(config):.3f}", flush=True)


if __name__ == "__main__":
    common.run(main)
