"""Compares Muon on whole matrices, Muon in panels, and AdamW, on a wide model at a small batch.

    python -m benchmarks.optimizers trainset.csv

The same command goes on where it stopped. Its times count only on an idle machine.
"""

import argparse
import json
import statistics
from pathlib import Path

from tabulate import tabulate

import ssd_jax
from ssd_jax.cli import common

WIDTH = 384
SHARE_IN_EQUAL_TIME = 0.55  # of the steps in panels, by the speeds that this prints
OPTIMIZERS = {
    "panels": {},
    "whole": {"muon_panel": WIDTH},
    "whole, equal time": {"muon_panel": WIDTH},
    "adamw": {"name": "adamw", "learning_rate": 1e-3},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset")
    parser.add_argument("--workdir", type=Path, default=Path("runs/optimizers"))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=2)
    args, table = parser.parse_args(), []
    for seed in range(args.seeds):
        for name, optimizer in OPTIMIZERS.items():
            config = ssd_jax.load_config("e2e")
            config.data.update(path=args.trainset, pack=True)
            config.model.update(layers=2, width=WIDTH, mlp_width=4 * WIDTH)
            config.optimizer.update({"learning_rate": 3e-3, **optimizer})
            steps = round(args.steps * (SHARE_IN_EQUAL_TIME if "equal" in name else 1))
            config.train.update(steps=steps, batch_size=8, accumulation=1, seed=seed)
            config.train.update(eval_samples=0, eval_every=steps)
            ssd_jax.fit(config, workdir := args.workdir / f"{name}-{seed}")
            rows = list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))
            speed = statistics.median(row["steps_per_second"] for row in rows)
            losses = [rows[-1][f"held_out/loss_{x}"] for x in ("denoising", "next_token")]
            table.append([name, seed, steps, *losses, speed])
    headers = "Optimizer", "Seed", "Steps", "Denoising loss", "Next-token loss", "Steps a second"
    print(tabulate(table, headers, tablefmt="github", floatfmt=".3f"))


if __name__ == "__main__":
    common.run(main)
