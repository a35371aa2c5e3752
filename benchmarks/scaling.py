"""Samples from `demo` with ten times the steps, and ten times the prompts.

    python -m benchmarks.scaling

Each row has a process of its own. Run it on an idle machine.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

import ssd_jax
from benchmarks.speed.ours import peak_bytes

PROMPTS = ["The Eagle is", "Near the river", "There is a", "For cheap food"]


def measure(prompts: int, steps: int) -> dict[str, str | int]:
    model = ssd_jax.load("demo")
    settings = {"steps": steps, "max_new_tokens": 16, "early_exit": 0.0}
    model.generate(PROMPTS * 4, **settings)  # compiles
    clock = time.perf_counter()
    model.generate(PROMPTS * (prompts // len(PROMPTS)), **settings)
    seconds, peak = time.perf_counter() - clock, peak_bytes() / 1e6
    return {
        "Prompts": prompts,
        "Steps": steps,
        "Seconds": f"{seconds:.1f}",
        "Peak MB": f"{peak:.0f}",
    }


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as worker:
        # Fills the cache of compiled programs, or the compiler's memory would be the peak.
        list(worker.map(measure, [16, 16], [32, 320]))
        rows = list(worker.map(measure, [128, 128, 1280], [32, 320, 32]))
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
