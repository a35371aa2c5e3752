"""Times whole calls and whole commands, as ratios. The two sides take turns, after a warm-up.

    python -m benchmarks.samples --large runs/verification --frozen runs/conversion/adapters

benchmarks.verification and benchmarks.conversion train those two models. Run it on an idle machine.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import ssd_jax
from ssd_jax.cli import common

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL, PROMPT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", "The history of the city begins", 32
PARTS = "demo", "large", "frozen", "command", "transformers"

Side = Callable[[int], int]  # takes a seed, and gives the tokens that it wrote
Race = tuple[str, Side, Side]


def writing(model: ssd_jax.LanguageModel, **settings: Any) -> Side:
    return lambda seed: sum(len(x.tokens) + x.ended for x in model.generate(seed=seed, **settings))


def against_head(
    model: ssd_jax.LanguageModel, name: str, rows: int, count: int, **mode: Any
) -> Race:
    sizes = {"batch_size": rows, "num_samples": count}
    sides = writing(model, **sizes, **mode), writing(model, **sizes, next_token=True)
    return f"{name} against next_token, {count} samples at a batch of {rows}", *sides


def command(*flags: str) -> Side:
    def run(_: int) -> int:
        sample = [
            sys.executable,
            "-m",
            "ssd_jax.sample",
            "--prompt=The Eagle is",
            "--num_samples=4",
        ]
        subprocess.run([*sample, *flags], check=True, capture_output=True)
        return 1

    return run


def in_transformers(model: Any, tokens: list[int], rows: int, _: int) -> int:
    import torch

    ids, length = torch.tensor([tokens] * rows), {"min_new_tokens": NEW_TOKENS}
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **length)
    return rows * NEW_TOKENS


def races(args: argparse.Namespace) -> Iterator[Race]:
    if "demo" in args.only:
        demo = ssd_jax.load("demo")
        for sizes in (32, 32), (32, 256), (1, 16):
            yield against_head(demo, "demo by diffusion", *sizes)
    if "large" in args.only and args.large:
        large = ssd_jax.load(args.large)
        yield against_head(large, "Diffusion", 1, 8)
        yield against_head(large, "verify", 1, 8, verify=True)
        yield against_head(large, "Drafts of 7", 2, 8, verify=True, draft_length=7)
    if "frozen" in args.only and args.frozen:
        frozen = ssd_jax.load(args.frozen)
        yield against_head(frozen, "A frozen head at its defaults", 1, 4)
        yield against_head(frozen, "Its drafts of 7", 1, 4, draft_length=7)
    if "command" in args.only:
        steered = command(f"--classifier={SST2}", "--label=positive")
        yield "The steered command against the plain one", steered, command()
    if "transformers" in args.only:
        import transformers

        ours = ssd_jax.load(SMOL)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        greedy = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "stop_at_end": False}
        for rows in 1, 8:
            own = writing(ours, prompts=[PROMPT] * rows, batch_size=rows, **greedy)
            other = functools.partial(in_transformers, theirs, ours.encode(PROMPT), rows)
            yield f"SmolLM2-135M against transformers, at a batch of {rows}", own, other


def milliseconds(side: Side, seed: int) -> float:
    began = time.perf_counter()
    tokens = side(seed)
    return 1000 * (time.perf_counter() - began) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--large", help="an SSD-LM whose weights don't fit the processor's cache")
    parser.add_argument("--frozen", help="a converted causal model with a frozen head")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(
        "| | ms a token, or a command | Against | Ratio of times | Range |\n|---|---|---|---|---|"
    )
    for name, *sides in races(args):
        times = [[milliseconds(x, seed) for x in sides] for seed in range(args.rounds + 1)][1:]
        ratios = sorted(first / second for first, second in times)
        cells = [f"{statistics.median(x):,.2f}" for x in (*zip(*times, strict=True), ratios)]
        print("|", " | ".join([name, *cells, f"{ratios[0]:.2f} to {ratios[-1]:.2f} |"]), flush=True)


if __name__ == "__main__":
    common.run(main)
