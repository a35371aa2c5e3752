"""A run's work directory, and the rules for going on with the run that is in it."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from ssd_jax._config import Config, check_config
from ssd_jax._errors import InputError, explained
from ssd_jax.storage import stored
from ssd_jax.storage.checkpoints import Checkpoints
from ssd_jax.storage.stored import StoredModel

log = logging.getLogger(__name__)

# Fields that may differ when a run resumes. The data is compared by its content instead.
_MAY_CHANGE = (
    "data.path",
    "data.url",
    "model.remat",
    "train.steps",
    "train.accumulation",
    "train.log_every",
    "train.eval_",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "sample.",
)


def _flat(config: Config) -> dict[str, object]:
    sections = dataclasses.asdict(config).items()
    return {f"{name}.{key}": value for name, fields in sections for key, value in fields.items()}


class RunDirectory:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = folder / "run.json"
        self.metrics = folder / "metrics.jsonl"
        self.tensorboard = folder / "tensorboard"
        self.checkpoints = Checkpoints(folder / "checkpoints")

    def exists(self) -> bool:
        return self.record.exists() or bool(self.checkpoints.steps())

    def read_record(self, mend: str) -> tuple[Config, str]:
        """The run's config, and the fingerprint of its data."""
        with explained(f"{self.record} is damaged", mend):
            record = json.loads(self.record.read_text(encoding="utf-8-sig"))
            stored.check_header(record, self.folder)
            return check_config(record["config"]), record["data_fingerprint"]

    def check_free_for(self, config: Config, data_fingerprint: str) -> None:
        """Refuses a folder that holds another run, or files that a run would write over."""
        elsewhere = "Give another --workdir."
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. {elsewhere}")
        if not self.record.exists():
            for path in (self.metrics, self.tensorboard, self.checkpoints.folder):
                if path.exists():
                    raise InputError(f"{self.folder} has {path.name} but no run.json. {elsewhere}")
            return

        before, trained_on = self.read_record(elsewhere)
        old, new = _flat(before), _flat(config)
        changes = [
            f"{name} was {old[name]!r}, and is now {new[name]!r}"
            for name in new
            if old[name] != new[name] and not name.startswith(_MAY_CHANGE)
        ]
        if trained_on != data_fingerprint:
            changes.append("the text of the data has changed")
        if changes:
            more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
            raise InputError(
                f"{self.folder} holds a run with a different config: "
                f"{'; '.join(changes[:4])}{more}. {elsewhere}"
            )
        reached = max(self.checkpoints.steps(), default=0)
        if config.train.steps < reached:
            raise InputError(f"{self.folder} is at step {reached}, past train.steps. {elsewhere}")
        if before.train.steps != config.train.steps:
            log.warning(
                "train.steps was %d, and is now %d. The learning rate follows the new schedule.",
                before.train.steps,
                config.train.steps,
            )

    @contextlib.contextmanager
    def claimed(self, config: Config, data_fingerprint: str) -> Iterator[None]:
        """Records the run, and keeps other processes from training here meanwhile."""
        record = {
            **stored.header(config),
            "config": dataclasses.asdict(config),
            "data_fingerprint": data_fingerprint,
        }
        with explained(f"Can't write in {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.folder}.") from None
        with lock:
            replace_text(self.record, json.dumps(record, indent=2) + "\n")
            yield

    def latest_model(self) -> StoredModel:
        steps = self.checkpoints.steps()
        if not steps:
            raise InputError(f"The run in {self.folder} has no checkpoint yet.")
        return self.checkpoints.open(steps[-1]).model()


def replace_text(path: Path, text: str) -> None:
    """Leaves the old text or the new, wherever the process dies."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
