"""Runs the self-test and the speed benchmark, offline and within ten minutes, into one report.

    python -m benchmarks.first_hour

A part that runs out of time is stopped, and the report keeps what it had printed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ssd_jax.cli import common

SPEED = "benchmarks.speed", "--rounds=3", f"--jobs={max((os.cpu_count() or 1) // 2, 1)}"


def run(module: list[str], seconds: float) -> tuple[str, str]:
    """A command's outcome and output. Its workers share its process group, and stop with it."""
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *module],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        start_new_session=True,
    )
    began = time.monotonic()
    try:
        process.communicate(timeout=seconds)
        outcome = "FAILED" if process.returncode else "Finished"
    except subprocess.TimeoutExpired:
        outcome = "Ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f"{outcome} after {time.monotonic() - began:.0f} seconds", process.communicate()[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("report.md"))
    parser.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the parts")
    parser.add_argument("--size", default="base", help="of the benchmark's model: base or large")
    args = parser.parse_args()
    common.prepare_output(args.output, args.overwrite)
    speed = [*SPEED, f"--size={args.size}", "--brief"]
    parts = [["ssd_jax.selftest"], [*speed, "--only=sampling"], [*speed, "--only=training"]]
    end, outcomes = time.monotonic() + 60 * args.minutes, []
    with args.output.open("w", encoding="utf-8") as report:
        for module in parts:
            print(f"Running {' '.join(module)}", file=sys.stderr)
            outcome, output = run(module, max(end - time.monotonic(), 0))
            print(f"## `{' '.join(module)}`\n\n{outcome}.\n\n{output}", file=report, flush=True)
            outcomes.append(outcome)
    print(f"Wrote {args.output}: {'; '.join(outcomes)}.")
    sys.exit(not all(each.startswith("Finished") for each in outcomes))


if __name__ == "__main__":
    common.run(main)
