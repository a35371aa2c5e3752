"""Kills a run with SIGKILL ten times, and compares its end with that of one never killed.

    python -m benchmarks.kills

Every other kill comes while a checkpoint is being written. The rest come at a random time.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ssd_jax.storage.run import RunDirectory

KILLS, STEPS = 10, 900


def start(workdir: Path) -> subprocess.Popen:
    train = {"steps": STEPS, "log_every": 1, "checkpoint_every": 20, "keep_checkpoints": 2}
    flags = [f"--config.train.{name}={value}" for name, value in train.items()]
    flags += ["--config.train.eval_samples=0", "--config.model.dropout=0.1"]
    command = [sys.executable, "-m", "ssd_jax.train", "--config=quickstart", f"--workdir={workdir}"]
    return subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL)


def drafts(workdir: Path) -> set[Path]:
    return set(workdir.glob("checkpoints/*-tmp"))


def kill_once(workdir: Path, during_save: bool, rng: random.Random) -> None:
    run, process = RunDirectory(workdir), start(workdir)

    def wait_for_change(look: Callable[[], object]) -> None:
        before = look()
        while look() == before and process.poll() is None:
            time.sleep(0.001)

    wait_for_change(lambda: max(run.checkpoints.steps(), default=0))
    if during_save:
        time.sleep(0.1)  # for old drafts to go
        wait_for_change(lambda: drafts(workdir))
    time.sleep(rng.uniform(0, 0.03 if during_save else 2))
    if process.poll() is not None:
        sys.exit(f"The run ended by itself, with status {process.returncode}.")
    process.kill()
    process.wait()
    print(f"Killed: {run.checkpoints.steps()} saved, {len(drafts(workdir))} half-written.")


def column(workdir: Path, name: str) -> list[float]:
    return [json.loads(row)[name] for row in (workdir / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    rng, folder = random.Random(0), Path(tempfile.mkdtemp())
    killed, whole = folder / "killed", folder / "whole"
    for number in range(KILLS):
        kill_once(killed, number % 2 == 0, rng)
    if any(start(workdir).wait() for workdir in (killed, whole)):
        sys.exit(f"A run failed. See {folder}.")

    found, wanted = (RunDirectory(each).checkpoints.open(STEPS) for each in (killed, whole))
    for group in wanted.checksums:
        np.testing.assert_equal(found.read(group), wanted.read(group))
    np.testing.assert_equal(column(killed, "step"), list(range(1, STEPS + 1)))
    np.testing.assert_equal(column(killed, "loss"), column(whole, "loss"))
    print(f"{', '.join(wanted.checksums)} and losses are the same, and each step is logged once.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
