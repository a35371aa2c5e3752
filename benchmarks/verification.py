"""Times verified sampling and diffusion against plain decoding, on a model of 28M weights.

    python -m benchmarks.verification trainset.csv

It first trains that model on E2E, and goes on where it stopped. Time it on an idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

import ssd_jax
from ssd_jax.cli import common

JUDGE = "distilbert/distilgpt2"
SAMPLES = {1: 12, 16: 32}  # in a round, at each batch size


def trained(trainset: Path, workdir: Path) -> ssd_jax.LanguageModel:
    config = ssd_jax.load_config("e2e")
    config.data.path = str(trainset)
    config.model.update(layers=8, width=512, heads=8, mlp_width=2048)
    # At so small a batch, Muon's update would cost more than the gradient.
    config.optimizer.update(name="adamw", learning_rate=7e-4, ema=0.0)
    config.train.update(steps=1000, batch_size=8, accumulation=1, eval_samples=0)
    config.train.update(eval_every=1000, checkpoint_every=200, keep_checkpoints=1)
    return ssd_jax.fit(config, workdir)


def compare(
    model: ssd_jax.LanguageModel,
    batch_size: int,
    rounds: int,
    lengths: Sequence[int],
    settings: dict[str, Any],
) -> list[list[Any]]:
    """The modes take turns, and all write the same text in a round. The first round compiles."""
    modes: dict[str, dict[str, Any]] = {"plain": {"next_token": True}}
    modes |= {f"verified, drafts of {n}": {"verify": True, "draft_length": n} for n in lengths}
    seconds: dict[str, list[float]] = {name: [] for name in modes}
    written: dict[str, list[ssd_jax.Sample]] = {name: [] for name in modes}
    for seed in range(rounds + 1):
        for name, mode in modes.items():
            began = time.perf_counter()
            samples = model.generate(batch_size=batch_size, seed=seed, **mode, **settings)
            if seed:
                seconds[name].append(time.perf_counter() - began)
                written[name] += samples

    def row(name: str) -> list[Any]:
        tokens = sum(len(each.tokens) + each.ended for each in written[name])
        ratios = [a / b for a, b in zip(seconds["plain"], seconds[name], strict=True)]
        same = (a.tokens == b.tokens for a, b in zip(written["plain"], written[name], strict=True))
        return [
            *(name, batch_size, tokens / sum(each.network_calls for each in written[name])),
            *(1000 * sum(seconds[name]) / tokens, statistics.median(ratios)),
            *(f"{min(ratios):.2f} to {max(ratios):.2f}", f"{sum(same)} of {len(written[name])}"),
        ]

    return [row(name) for name in modes]


def quality(model: ssd_jax.LanguageModel, count: int = 192) -> str:
    """What diffusion's fewer calls cost, by a judge that took no part in the text."""
    evaluator, rows = ssd_jax.Evaluator(judge=JUDGE), []
    modes: dict[str, Any] = {f"Diffusion, {n} steps": {"steps": n} for n in (64, 16, 8, 4)}
    for name, mode in ({"The head": {"next_token": True}} | modes).items():
        samples = model.generate(num_samples=count, batch_size=32, **mode)
        scores = evaluator.score(samples)["scores"]
        tokens = sum(len(each.tokens) + each.ended for each in samples)
        perplexity = "{value:.0f} [{low:.0f}, {high:.0f}]".format(**scores["perplexity"])
        calls, distinct = sum(x.network_calls for x in samples), scores["distinct_trigrams"]
        rows.append([name, tokens / calls, perplexity, distinct["value"]])
    titles = "", "Tokens a call", "Perplexity", "Distinct trigrams, %"
    return tabulate(rows, titles, "github", floatfmt=".2f")


def table(rows: list[list[Any]]) -> str:
    titles = "", "Batch", "Tokens a call", "ms a token", "Speed-up", "Range", "Same text"
    return tabulate(rows, titles, "github", floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainset", type=Path)
    parser.add_argument("--workdir", type=Path, default=Path("runs/verification"))
    parser.add_argument("--model", help="time this model, and train none")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = ssd_jax.load(args.model) if args.model else trained(args.trainset, args.workdir)
    print(f"{sum(x.nbytes for x in model.params.values()) / 1e6:.0f} MB of weights")
    print(quality(model), flush=True)
    for size, count in SAMPLES.items():
        print(table(compare(model, size, args.rounds, (3, 7, 15), {"num_samples": count})))


if __name__ == "__main__":
    common.run(main)
