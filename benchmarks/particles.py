"""Compares particles with best-of-n on `demo`, for goals that it seldom meets by itself.

    python -m benchmarks.particles trainset.csv

A goal is a combination of four facts. The reward counts the facts that a text states.
"""

import argparse
import functools
import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

import ssd_jax
from benchmarks import e2e
from ssd_jax.cli import common

FACTS = (
    ("Chinese", "English", "Fast food", "French", "Indian", "Italian", "Japanese"),
    ("riverside", "city centre"),
    ("pub", "coffee shop", "restaurant"),
    ("cheap", "moderate", "high", "average", "low", "1 out of 5", "3 out of 5", "5 out of 5"),
)
RARE = 0.01
UNGUIDED_SAMPLES = 2000


def facts_stated(goal: Sequence[str], texts: Sequence[str]) -> np.ndarray:
    patterns = [re.compile(rf"\b{fact}", re.IGNORECASE) for fact in goal]
    return np.array([sum(bool(x.search(text)) for x in patterns) for text in texts])


def share_met(goal: Sequence[str], texts: Sequence[str]) -> float:
    return float(np.mean(facts_stated(goal, texts) == len(goal)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset", type=Path)
    parser.add_argument("--goals", type=int, help="(default: all the rare ones)")
    parser.add_argument("--num_samples", type=int, default=1, help="for each goal")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--next_token", action="store_true", help="and not by diffusion")
    parser.add_argument("--resample_every", type=int, nargs="+", default=[1])
    args = parser.parse_args()

    lm, rng = ssd_jax.load("demo"), np.random.default_rng(args.seed)
    unguided = [x.text for x in lm.generate(num_samples=UNGUIDED_SAMPLES, next_token=True)]
    every_goal = rng.permutation(list(itertools.product(*FACTS)))
    goals = [x for x in every_goal if share_met(x, unguided) < RARE][: args.goals]
    rates = [share_met(goal, unguided) for goal in goals]
    print(
        f"Unguided, {len(goals)} goals are met in {np.mean(rates):.2%}, at most {max(rates):.2%}."
    )
    print(f"{rates.count(0)} of them are met by none of {UNGUIDED_SAMPLES:,} samples.")

    rows, is_seen = [], np.array(rates) > 0
    ways = {f"16 particles, every {n}": {"resample_every": n} for n in args.resample_every}
    for name, own in (ways | {"Best of 16": {"best_of": 16}}).items():
        settings = own | ({"next_token": True} if args.next_token else {})
        lm.generate(rewards=[functools.partial(facts_stated, goals[0])], **settings)  # to compile
        met, samples, began = [], [], time.perf_counter()
        for number, goal in enumerate(goals):
            reward, seed = functools.partial(facts_stated, goal), 1000 * args.seed + number + 1
            drawn = lm.generate(
                rewards=[reward], num_samples=args.num_samples, seed=seed, **settings
            )
            met.append(share_met(goal, [x.text for x in drawn]))
            samples += drawn
        seconds = (time.perf_counter() - began) / len(samples)
        known = e2e.known_4grams(samples, args.trainset)
        error = np.std(met, ddof=1) / np.sqrt(len(met))
        shares = np.mean(met), error, *(np.mean(met, where=x) for x in (is_seen, ~is_seen))
        calls = np.mean([each.network_calls for each in samples])
        rows.append([name, *(100 * x for x in shares), known, calls, seconds])
        print(f"{name}, for {', '.join(goals[0])}:", *(x.text for x in samples[:4]), sep="\n  ")
    headers = ["", "Goal met, %", "Standard error", "Of goals seen unguided", "Of the others"]
    headers += ["Known 4-grams, %", "Network calls", "Seconds a sample"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    common.run(main)
