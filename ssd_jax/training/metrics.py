"""Where a run reports: `metrics.jsonl`, TensorBoard, and a progress bar."""

import json
import logging
from collections import deque
from typing import Any, Self

import jax
from etils import epath
from tensorboardX import SummaryWriter

from ssd_jax import parallel
from ssd_jax._errors import explained
from ssd_jax._files import append_text, is_remote, replace_text
from ssd_jax._progress import progress_bar
from ssd_jax.storage.run import RunDirectory

log = logging.getLogger(__name__)


def _forget_after(path: epath.Path, step: int) -> None:
    """Drops the rows of steps that are about to be run again, and any half-written last one."""
    if path.exists():
        with explained(f"{path} is damaged", "Move it away to resume."):
            lines = path.read_text(encoding="utf-8").split("\n")[:-1]
            kept = [line + "\n" for line in lines if line and json.loads(line)["step"] <= step]
        replace_text(path, "".join(kept))


class Reporter:
    """Only the first process reports."""

    def __init__(self, run: RunDirectory, first_step: int, last_step: int) -> None:
        self._path, self._last_step, self._is_on = run.metrics, last_step, parallel.is_first()
        if self._is_on:
            _forget_after(run.metrics, first_step)
            # Absolute, or tensorboardX would take a colon in it for a cloud's prefix.
            folder = run.tensorboard if is_remote(run.folder) else run.tensorboard.resolve()
            self._board = SummaryWriter(str(folder), purge_step=first_step + 1)
        self._bar = progress_bar(self._is_on)
        self._task = self._bar.add_task("", total=last_step, completed=first_step)
        self._running: deque[Any] = deque()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        if self._is_on:
            self._board.close()

    def advance_when_ready(self, result: jax.Array) -> None:
        """Counts a step once the devices have its `result`, without waiting for them."""
        self._running.append(result)
        while self._running and self._running[0].is_ready():
            self._running.popleft()
            self._bar.advance(self._task)

    def write(self, row: dict[str, Any]) -> None:
        self._running.clear()
        if not self._is_on:
            return
        with explained(f"Can't write {self._path}", "The checkpoints are kept."):
            append_text(self._path, json.dumps(row) + "\n")
        step = row["step"]
        self._bar.update(self._task, completed=step)
        for name, value in row.items():
            if name == "samples":
                # Indented, because TensorBoard would read the text as Markdown.
                lines = "\n".join(value).splitlines()
                self._board.add_text(name, "\n".join(f"    {line}" for line in lines), step)
            elif name != "step":
                self._board.add_scalar(name, value, step)
        self._board.flush()

        held_out = f"  held-out {row['held_out/loss']:.3f}" if "held_out/loss" in row else ""
        minutes, seconds = divmod(round((self._last_step - step) / row["steps_per_second"]), 60)
        log.info(
            f"step {step}/{self._last_step}  loss {row['loss']:.3f}{held_out}  "
            f"{row['tokens_per_second']:,.0f} tokens/s  {minutes}:{seconds:02} left"
        )
