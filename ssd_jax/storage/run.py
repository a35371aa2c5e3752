"""A run's work directory, and the rules for going on with the run that is in it."""

import contextlib
import dataclasses
import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import filelock
from etils import epath

from ssd_jax.config.extensions import Record, require
from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config
from ssd_jax.storage import stored
from ssd_jax.storage.checkpoints import Checkpoint, Checkpoints
from ssd_jax.storage.merits import best_steps
from ssd_jax.storage.migrations import with_reader_version
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import is_remote, replace_text

log = logging.getLogger(__name__)

_SECONDS_OF_STALE_LOOKUPS = 75  # NFS caches a folder for 60 by default
_ELSEWHERE = "Give another --workdir."
# Fields that change no weight. Any checkpoint of a run is opened with their latest values.
_OF_THE_MODELS_USE = (
    *("sample.", "model.base_"),
    *("classifier.weight", "classifier.tree_weight"),
)
# Fields that may differ when a run resumes. The data is compared by its content instead.
_MAY_CHANGE = (
    *_OF_THE_MODELS_USE,
    *("data.path", "data.tfds", "data.url", "data.toy_documents", "data.cache"),
    *("data.format", "data.quoting", "data.prompt_path"),
    *("data.validation_path", "data.validation_prompt_path"),
    *("classifier.model", "classifier.labels"),
    *("model.remat", "train.accumulation", "train.rows_at_once", "train.shard_weights"),
    *("train.steps", "train.minutes", "train.log_every", "train.eval_"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
)


class RunRecord(NamedTuple):
    """What run.json says."""

    config: Config
    extensions: list[Record]
    data_fingerprint: str


def _flat(config: Config) -> dict[str, object]:
    sections = dataclasses.asdict(config).items()
    return {f"{name}.{key}": value for name, fields in sections for key, value in fields.items()}


class RunDirectory:
    """On a disk, or at gs://."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(folder) and not is_remote(folder):
            raise InputError(f"A run is on a disk or at gs://, and can't be at {folder}.")
        self.folder = epath.Path(os.path.expanduser(folder))
        self.record = self.folder / "run.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.tensorboard = self.folder / "tensorboard"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")
        self._claim_lost = threading.Event()

    def exists(self) -> bool:
        with explained(f"Can't look in {self.folder}"):
            return bool(self.checkpoints.steps()) or self.record.exists()

    def appears(self) -> bool:
        """Waits for a run that another host has just begun. NFS remembers that it was absent."""
        for _ in range(_SECONDS_OF_STALE_LOOKUPS):
            if self.exists():
                return True
            time.sleep(1)
        return False

    def read_record(self, mend: str = _ELSEWHERE) -> RunRecord:
        with explained(f"{self.record} is damaged", mend):
            record = with_reader_version(json.loads(self.record.read_bytes()))
            return RunRecord(*stored.read_header(record, self.folder), record["data_fingerprint"])

    def require_extensions(self, sections: Mapping[str, Any]) -> None:
        """Names any file that the run needs imported, before its config is refused for that."""
        if self.exists() and self.record.exists():
            require(self.read_record().extensions, sections, self.folder)

    def write_record(self, config: Config, data_fingerprint: str) -> None:
        record = stored.header(dataclasses.asdict(config)) | {"data_fingerprint": data_fingerprint}
        with explained(f"Can't write in {self.folder}"):
            replace_text(self.record, json.dumps(record, indent=2) + "\n")

    def check_is_free(self) -> None:
        """Refuses a folder with files that aren't a run's, and that a run would write over."""
        with explained(f"Can't look in {self.folder}"):
            if self.folder.exists() and not self.folder.is_dir():
                raise InputError(f"{self.folder} is a file. {_ELSEWHERE}")
            for path in (self.metrics, self.tensorboard, self.checkpoints.folder):
                if path.exists() and not self.record.exists():
                    raise InputError(f"{self.folder} has {path.name} but no run.json. {_ELSEWHERE}")

    def check_same_config(self, config: Config, reached: int) -> None:
        if not self.record.exists():
            return
        before = self.read_record().config
        old, new = _flat(before), _flat(config)
        changes = [
            f"{name} was {old.get(name)!r}, and is now {new[name]!r}"
            for name in new
            if old.get(name, new[name]) != new[name] and not name.startswith(_MAY_CHANGE)
        ]
        if changes:
            more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
            raise InputError(
                f"{self.folder} holds a run with a different config: "
                f"{'; '.join(changes[:4])}{more}. {_ELSEWHERE}"
            )
        if config.train.steps < reached:
            raise InputError(f"{self.folder} is at step {reached}, past train.steps. {_ELSEWHERE}")
        for name in (x for x in ("train.steps", "train.minutes") if old[x] != new[x]):
            log.warning(
                f"{name} was {old[name]}, and is now {new[name]}. "
                "The learning rate follows the new schedule."
            )

    def check_same_text(self, data_fingerprint: str) -> None:
        if self.record.exists() and self.read_record().data_fingerprint != data_fingerprint:
            raise InputError(
                f"{self.folder} holds a run, and the text of the data has changed. {_ELSEWHERE}"
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other jobs from training here meanwhile. The claim dies with the process."""
        from ssd_jax.storage import lease  # it imports tensorstore

        with contextlib.ExitStack() as held:
            with explained(f"Can't write in {self.folder}"):
                try:
                    if is_remote(self.folder):
                        self._claim_lost = held.enter_context(lease.leased(str(self.folder)))
                    else:
                        held.enter_context(self._locked())
                except (filelock.Timeout, lease.Taken):
                    raise InputError(f"Another process is training in {self.folder}.") from None
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        is_new, lock = not self.folder.exists(), self.folder / ".lock"
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock).acquire(blocking=False):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # a run that never began leaves no folder
                    if is_new and list(self.folder.iterdir()) == [lock]:
                        self.folder.rmtree()

    def check_still_claimed(self) -> None:
        if self._claim_lost.is_set():
            raise InputError(f"Another process has taken over {self.folder}, so this one stops.")

    def checkpoint(self, which: str = "latest") -> Checkpoint:
        """`which` is latest, best, or a step."""
        if which in ("latest", "best"):
            self.checkpoints.check_none_is_hidden()
        if not (steps := self.checkpoints.steps()):
            raise InputError(f"The run in {self.folder} has no checkpoint yet.")
        if which == "best":
            if not (best := best_steps(self.checkpoints.merits())):
                raise InputError(f"No checkpoint in {self.folder} has a held-out loss.")
            if len(best) > 1:
                log.warning(
                    f"Step {best[0]} is the best since the settings of evaluation last changed. "
                    f"The best with other settings are kept too: {', '.join(map(str, best[1:]))}."
                )
            which = str(best[0])
        if which not in ("latest", *map(str, steps)):
            known = ", ".join(map(str, steps))
            raise InputError(f"{self.folder} has no checkpoint {which}. It has: best, {known}.")
        return self._with_latest_settings(
            self.checkpoints.open(steps[-1] if which == "latest" else int(which))
        )

    def _with_latest_settings(self, checkpoint: Checkpoint) -> Checkpoint:
        try:
            record = self.read_record("The checkpoint's own sampling settings are used.")
        except InputError as error:  # a checkpoint is whole without it
            log.warning("%s", error)
            return checkpoint
        latest = {
            section: {
                k: x for k, x in fields.items() if f"{section}.{k}".startswith(_OF_THE_MODELS_USE)
            }
            for section, fields in dataclasses.asdict(record.config).items()
        }
        config = updated(checkpoint.config, latest)
        return checkpoint._replace(config=config, extensions=record.extensions)
