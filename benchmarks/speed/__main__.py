"""Times ssd_jax against the published algorithm in PyTorch, with random weights.

    python -m benchmarks.speed

It runs RoBERTa-base size in float32 on a CPU, and RoBERTa-large size in bfloat16 on a GPU.
Run it on an idle machine with one accelerator visible, or none. With no torch it
times ssd_jax alone.
"""

import argparse
import importlib.util
import itertools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from benchmarks.speed.setting import SHAPES, Setting
from benchmarks.speed.workers import Contender, Result, describe, race

_PLAIN, _GUIDED, _TRAINING = "PyTorch", "PyTorch, guided", "PyTorch, training"
_BRIEF = _PLAIN, _TRAINING, "ours, default", "ours, published, --fast"
_HAS_TORCH = importlib.util.find_spec("torch") is not None


def _baselines(
    name: str, function: str, setting: Setting, on_gpu: bool, **options: bool
) -> list[Contender]:
    plain = Contender(name, "baseline", function, options, setting)
    compiled = plain._replace(name=f"{name}, compiled", options=options | {"compiled": True})
    return [plain, compiled] if on_gpu else [plain]


def sampling(setting: Setting, on_gpu: bool) -> list[Contender]:
    def ours(name: str, kind: str, guide: str = "") -> Contender:
        options, against = {"kind": kind, "guide": guide}, _GUIDED if guide else _PLAIN
        return Contender(f"ours, {name}", "ours", "sampling", options, setting, against)

    return [
        *_baselines(_PLAIN, "sampling", setting, on_gpu),
        ours("published", "published"),
        ours("published, --fast", "fast"),
        ours("default", "joint"),
        ours("separate draws", "separate"),
        ours("separate draws, shortlist", "shortlist"),
        *_baselines(_GUIDED, "sampling", setting, on_gpu, guided=True),
        ours("guided", "separate", "default"),
        ours("guided, shortlist", "shortlist", "default"),
        ours("guided, exact", "separate", "exact"),
    ]


def training(setting: Setting, on_gpu: bool) -> list[Contender]:
    default = {"muon": True, "head": True}
    return [
        *_baselines(_TRAINING, "training", setting, on_gpu),
        Contender("ours, default", "ours", "training", default, setting, _TRAINING),
        Contender("ours, no head", "ours", "training", {"muon": True}, setting, _TRAINING),
    ]


def _runnable(contenders: Sequence[Contender]) -> list[Contender]:
    return [each for each in contenders if _HAS_TORCH or each.side == "ours"]


def ceilings(setting: Setting, rounds: int, jobs: int) -> tuple[float, float]:
    """The best FLOP/s that either library reaches on a large product, and bytes/s on a sum."""
    probes = [
        ("ours", "matrix_product"),
        ("baseline", "matrix_product"),
        ("baseline", "memory_read"),
    ]
    results = race(_runnable([Contender("", *x, {}, setting) for x in probes]), rounds, jobs)
    if not _HAS_TORCH:
        return results[0].work.flops / results[0].median, math.nan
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
            "Of bandwidth": f"{each.work.bytes / each.median / bandwidth:.0%}" * _HAS_TORCH,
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
    parser.add_argument(
        "--brief", action="store_true", help="only the baseline, the defaults and --fast"
    )
    parser.add_argument("--jobs", type=int, default=1, help="contenders that compile at once")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not _HAS_TORCH:
        print("There is no baseline, since that needs the `torch` extra.")

    with ThreadPoolExecutor() as threads:
        ours, theirs = threads.map(describe, ["ours", "baseline" if _HAS_TORCH else "ours"])
    if _HAS_TORCH and (ours["device"], theirs["device"]) not in [("cpu", "cpu"), ("gpu", "cuda")]:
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
            wanted = [x for x in group(setting, on_gpu) if x.name in _BRIEF or not args.brief]
            results = race(_runnable(wanted), args.rounds, args.jobs)
            print(table(results, *limits), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
