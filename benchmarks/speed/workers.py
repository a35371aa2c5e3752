"""Each contender lives in a process of its own, so that its memory and compiling are its own."""

import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks.speed.setting import Job, Setting, Work

_WARM_UPS = 3  # torch.compile records its CUDA graphs on the third call
_job: Job  # in a worker


class Contender(NamedTuple):
    name: str
    side: str  # the module: "ours" or "baseline"
    function: str
    options: dict[str, Any]
    setting: Setting
    against: str = ""  # the name of the PyTorch row to compare it with


class Result(NamedTuple):
    contender: Contender
    seconds: list[float]  # for a step, in each round
    first_run: float  # how much longer than a usual one: compiling
    peak_bytes: int
    work: Work
    trained_tokens: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _call(side: str, function: str, *arguments: Any, **options: Any) -> Any:
    module = importlib.import_module(f"benchmarks.speed.{side}")
    return getattr(module, function)(*arguments, **options)


def _build(contender: Contender, scratch: str) -> tuple[float, Job]:
    global _job
    # No cache but its own, so that compiling is measured whole.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    _job = _call(contender.side, contender.function, contender.setting, **contender.options)
    first = _time()
    for _ in range(_WARM_UPS if contender.options.get("compiled") else 0):
        _time()
    return first, _job._replace(run=None)


def _time() -> float:
    clock = time.perf_counter()
    _job.run()
    return time.perf_counter() - clock


def _worker() -> ProcessPoolExecutor:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the device
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def describe(side: str) -> dict[str, str]:
    with _worker() as worker:
        return worker.submit(_call, side, "describe").result()


def race(contenders: Sequence[Contender], rounds: int, jobs: int = 1) -> list[Result]:
    """Sets them up, `jobs` at once, and then times one at a time, in turn, `rounds` times."""
    workers, scratch = [_worker() for _ in contenders], tempfile.TemporaryDirectory()

    def build(worker: ProcessPoolExecutor, contender: Contender) -> tuple[float, Job]:
        return worker.submit(_build, contender, scratch.name).result()

    try:
        with ThreadPoolExecutor(jobs) as threads:
            built = list(threads.map(build, workers, contenders))
        times = [[worker.submit(_time).result() for worker in workers] for _ in range(rounds)]
        return [
            Result(
                contender,
                [seconds / job.steps for seconds in own],
                max(first - statistics.median(own), 0),
                worker.submit(_call, contender.side, "peak_bytes").result(),
                job.work,
                job.trained_tokens,
            )
            for contender, worker, (first, job), *own in zip(
                contenders, workers, built, *times, strict=True
            )
        ]
    finally:
        for worker in workers:
            worker.shutdown(cancel_futures=True)
        scratch.cleanup()
