"""Where a run reports: `metrics.jsonl`, TensorBoard, and a progress bar."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from etils import epath
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ssd_jax import parallel
from ssd_jax.config.sections import TrainConfig
from ssd_jax.storage.run import RunDirectory
from ssd_jax.utils.errors import explained
from ssd_jax.utils.files import append_text, is_remote, replace_text
from ssd_jax.utils.progress import progress_bar

log = logging.getLogger(__name__)

_TERMS = {
    "train/loss_denoising": "denoising",
    "train/loss_joint": "joint",
    "train/loss_next_token": "next token",
}
_SCORES = {"held_out/bleu": "BLEU", "held_out/chrf": "chrF", "held_out/rouge_l": "ROUGE-L"}


def _lines_until(path: epath.Path, step: int) -> list[str]:
    """Leaves out the rows of later steps, and any half-written last one."""
    with explained(f"{path} is damaged", "Move it away to resume."):
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [line + "\n" for line in lines if line and json.loads(line)["step"] <= step]


def _forget_after(path: epath.Path, step: int) -> None:
    """Drops the rows of steps that are about to be run again."""
    if path.exists():
        kept = _lines_until(path, step)
        with explained(f"Can't write {path}", "The checkpoints are kept."):
            replace_text(path, "".join(kept))


def minutes_spent(run: RunDirectory, step: int) -> float:
    """How much of a time budget the run had used, at its last logged row up to `step`."""
    lines = _lines_until(run.metrics, step) if step and parallel.is_alone() else []
    return json.loads(lines[-1]).get("minutes", 0.0) if lines else 0.0


def last_samples(workdir: str | os.PathLike[str]) -> list[str]:
    path = RunDirectory(workdir).metrics
    rows = path.read_bytes().splitlines() if path.exists() else []
    return json.loads(rows[-1]).get("samples", []) if rows else []


class _Board:
    """Writes the metrics for TensorBoard. A failure is logged, and never stops the run.

    `SummaryWriter` isn't used: if a write fails in its thread, the next call waits for ever.
    """

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._writer: Any = None
        with self._tolerated():
            # Absolute, or tensorboardX would take a colon in it for a cloud's prefix.
            place = folder if is_remote(folder) else folder.resolve()
            if not is_remote(folder):
                place.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(place / "events"))
            # TensorBoard then forgets the steps that a resumed run takes again.
            self._add(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: dict[str, Any]) -> None:
        if self._writer is None:
            return
        with self._tolerated():
            for name, value in row.items():
                if name == "samples":
                    # Indented, because TensorBoard would read the text as Markdown.
                    lines = (f"    {line}" for line in "\n".join(value).splitlines())
                    self._add(row["step"], summary=summary.text(name, "\n".join(lines)))
                elif name != "step":
                    self._add(row["step"], summary=summary.scalar(name, value))
            self._writer.flush()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))

    def close(self) -> None:
        if self._writer is not None:
            with self._tolerated():
                self._writer.close()

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # in a bucket, these are the cloud library's own
            log.warning("TensorBoard gets no more until the run is resumed: %.200s", error)
            self._writer = None


class Reporter:
    """Writes a run's metrics and shows its progress. It does nothing but in the first process."""

    def __init__(
        self, run: RunDirectory, first_step: int, train: TrainConfig, clock: Callable[[], float]
    ) -> None:
        self._path, self._train, self._is_on = run.metrics, train, parallel.is_first()
        if self._is_on:
            _forget_after(run.metrics, first_step)
            self._board = _Board(run.tensorboard, first_step)
        self._bar = progress_bar(self._is_on, clock)
        total = round(60 * train.minutes) or train.steps  # with a budget, it counts seconds
        self._task = self._bar.add_task("", total=total, completed=first_step * (not train.minutes))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        if self._is_on:
            self._board.close()

    def show(self, step: int, minutes: float) -> None:
        self._bar.update(self._task, completed=60 * minutes if self._train.minutes else step)

    def write(self, row: dict[str, Any]) -> None:
        """Adds a row to `metrics.jsonl` and TensorBoard, and logs a line about it."""
        if not self._is_on:
            return
        with explained(f"Can't write {self._path}", "The checkpoints are kept."):
            append_text(self._path, json.dumps(row) + "\n")
        self._board.write(row)

        step, train = row["step"], self._train
        terms = [f"{title} {row[name]:.3f}" for name, title in _TERMS.items() if name in row]
        loss = f"{row['loss']:.3f}" + (f" ({', '.join(terms)})" if len(terms) > 1 else "")
        held_out = f"  held-out {row['held_out/loss']:.3f}" if "held_out/loss" in row else ""
        for name, title in _SCORES.items():
            held_out += f"  {title} {row[name]:.1f}" if name in row else ""
        left, of_steps = (train.steps - step) / row["steps_per_second"], f"/{train.steps}"
        if train.minutes and (of_budget := 60 * (train.minutes - row["minutes"])) < left:
            left, of_steps = max(of_budget, 0), ""
        minutes, seconds = divmod(round(left), 60)
        self._bar.update(self._task, description=f"loss {row['loss']:.3f}{held_out}")
        log.info(
            f"step {step}{of_steps}  loss {loss}{held_out}  "
            f"{row['tokens_per_second']:,.0f} tokens/s  {minutes}:{seconds:02} left"
        )
