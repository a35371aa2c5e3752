"""Times ssd_jax against the published algorithm in PyTorch, with random weights.

    python -m benchmarks.speed

It runs RoBERTa-base size in float32 on a CPU, and RoBERTa-large size in bfloat16 on a GPU.
Run it on an idle machine with one accelerator visible, or none. It needs torch.
"""

import argparse
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from benchmarks.speed.setting import SHAPES, Setting
from benchmarks.speed.workers import Contender, Result, describe, race

_PLAIN, _GUIDED, _TRAINING = "PyTorch", "PyTorch, guided", "PyTorch, training"


def _baselines(
    name: str, function: str, setting: Setting, on_gpu: bool, **options: bool
) -> list[Contender]:
    plain = Contender(name, "baseline", function, options, setting)
    compiled = plain._replace(name=f"{name}, compiled", options=options | {"compiled": True})
    return [plain, compiled] if on_gpu else [plain]


def sampling(setting: Setting, on_gpu: bool) -> list[Contender]:
    return [
        *_baselines(_PLAIN, "sampling", setting, on_gpu),
        Contender("ours, published", "ours", "sampling", {"published": True}, setting, _PLAIN),
        Contender("ours, default", "ours", "sampling", {}, setting, _PLAIN),
        Contender("ours, prefill", "ours", "prefill", {}, setting),
        *_baselines(_GUIDED, "sampling", setting, on_gpu, guided=True),
        Contender("ours, guided", "ours", "sampling", {"guided": True}, setting, _GUIDED),
    ]


def training(setting: Setting, on_gpu: bool) -> list[Contender]:
    whole, default = {"muon": True, "whole": True}, {"muon": True, "head": True}
    return [
        *_baselines(_TRAINING, "training", setting, on_gpu),
        Contender("ours, AdamW", "ours", "training", {}, setting, _TRAINING),
        Contender("ours, default", "ours", "training", default, setting, _TRAINING),
        Contender("ours, no head", "ours", "training", {"muon": True}, setting, _TRAINING),
        Contender("ours, Muon whole", "ours", "training", whole, setting, _TRAINING),
    ]


def ceilings(setting: Setting, rounds: int, jobs: int) -> tuple[float, float]:
    """The best FLOP/s that either library reaches on a large product, and bytes/s on a sum."""
    probes = [
        ("ours", "matrix_product"),
        ("baseline", "matrix_product"),
        ("baseline", "memory_read"),
    ]
    results = race([Contender("", *probe, {}, setting) for probe in probes], rounds, jobs)
    in_jax, in_torch = (each.work.flops / each.median for each in results[:2])
    bandwidth = results[2].work.bytes / results[2].median
    print(
        f"Matrix rate: {in_jax / 1e9:,.0f} GFLOP/s in JAX, {in_torch / 1e9:,.0f} in PyTorch. "
        f"Reading memory: {bandwidth / 1e9:,.0f} GB/s.\n",
        flush=True,
    )
    return max(in_jax, in_torch), bandwidth


def table(results: Sequence[Result], matrix_rate: float, bandwidth: float) -> str:
    def cost(result: Result) -> float:
        return result.median / (result.trained_tokens or 1)

    rows = []
    for each in results:
        name, setting, against = each.contender.name, each.contender.setting, each.contender.against
        rivals = [
            cost(other)
            for other in results
            if other.contender.name.removesuffix(", compiled") == against
            and other.contender.setting == setting
        ]
        row = {
            "": name,
            "Batch": setting.batch,
            "ms a step": f"{1e3 * each.median:,.2f}",
            "Range": f"{1e3 * min(each.seconds):,.2f} to {1e3 * max(each.seconds):,.2f}",
            **({"Tokens/s": f"{1 / cost(each):,.0f}"} if each.trained_tokens else {}),
            "Speed-up": f"{min(rivals) / cost(each):.2f}×" if rivals else "",
            "Compile s": f"{each.first_run:.0f}",
            "Peak GB": f"{each.peak_bytes / 1e9:.1f}",
            "Of matrix rate": f"{each.work.flops / each.median / matrix_rate:.0%}",
            "Of bandwidth": f"{each.work.bytes / each.median / bandwidth:.0%}",
        }
        rows.append(row)
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--size", choices=SHAPES)
    parser.add_argument("--batch", type=int, nargs="+", help="default: 4, or 1 and 64 on a GPU")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--only", choices=["sampling", "training"])
    parser.add_argument("--jobs", type=int, default=1, help="contenders that compile at once")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if importlib.util.find_spec("torch") is None:
        sys.exit("The baseline needs PyTorch: install the `torch` extra.")

    with ThreadPoolExecutor() as threads:
        ours, theirs = threads.map(describe, ["ours", "baseline"])
    if (ours["device"], theirs["device"]) not in [("cpu", "cpu"), ("gpu", "cuda")]:
        print(
            f"JAX has a {ours['device']} and PyTorch a {theirs['device']}: the ratios are unfair."
        )
    accelerated, on_gpu = ours["device"] != "cpu", theirs["device"] == "cuda"
    size, dtype, batches, steps = (
        ("large", "bfloat16", [1, 64], 64) if accelerated else ("base", "float32", [4], 8)
    )
    settings = [
        Setting(args.size or size, batch, args.dtype or dtype, steps)
        for batch in args.batch or batches
    ]
    about = theirs | ours | {"cores": os.cpu_count(), "size": settings[0].size}
    print(", ".join(f"{k} {x}" for k, x in (about | {"dtype": settings[0].dtype}).items()))

    limits = ceilings(settings[0], args.rounds, args.jobs)
    for group, setting in itertools.product([sampling, training], settings):
        if args.only in (None, group.__name__):
            results = race(group(setting, on_gpu), args.rounds, args.jobs)
            print(table(results, *limits), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
