"""Orbax checkpoints. Each holds groups of named arrays, and all that is needed to use them."""

import contextlib
import dataclasses
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from ssd_jax import parallel
from ssd_jax.config.extensions import Record
from ssd_jax.config.sections import Config
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.storage import stored
from ssd_jax.storage.checksums import joint_checksum
from ssd_jax.storage.migrations import with_conventions
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import is_remote

FORMAT_VERSION = 4
_LAST_WITH_A_CRC = 2  # which only a process that holds all of an array can compute
Groups = Mapping[str, Mapping[str, Any]]
# Orbax writes this last. On a disk it then renames the folder, but in a bucket it can't.
_COMMITTED, _DRAFT_SUFFIX = "commit_success.txt", ".orbax-checkpoint-tmp"
# Errors from Python and tensorstore that don't mean that the checkpoint itself is damaged.
_TRANSIENT_ERROR = re.compile(
    r"\b((Memory|Permission|Timeout|Connection\w*|Http)Error\b|Input/output error|UNAVAILABLE"
    r"|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED).{0,200}"
)


class Damaged(InputError):
    """A checkpoint is corrupt: neither another try nor a later release will read it."""


def _orbax() -> Any:
    from orbax.checkpoint import v1  # takes seconds, and sampling an export doesn't need it

    return v1


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    """Turns read errors into messages. Each process reads alone, so a failure blocks no other."""
    context = _orbax().Context()
    if not parallel.is_alone():
        context.multiprocessing.primary_host = parallel.process_index()
        context.multiprocessing.active_processes = {parallel.process_index()}
        context.multiprocessing.barrier_sync_key_prefix = f"read_{parallel.process_index()}"
    remedy = "Move it away to fall back on the one before."
    with explained(f"The checkpoint {path} is damaged", remedy, Damaged), context:
        try:
            yield
        except Exception as error:
            told = "".join(traceback.format_exception(error))  # Orbax wraps the causes
            if transient := _TRANSIENT_ERROR.search(told):
                raise InputError(f"{path} can't be read just now: {transient[0]}") from error
            raise


class Checkpoint(NamedTuple):
    """One saved step's metadata. Its arrays are read on demand."""

    path: epath.Path
    config: Config
    tokenizer: Tokenizer
    checksums: dict[str, int]  # for each group
    held_out_loss: float | None
    extensions: list[Record]
    held_out_score: float | None = None  # the one that train.best_by names, unless that is the loss
    version: int = FORMAT_VERSION

    def read(self, group: str) -> dict[str, Any]:
        """Reads a group's arrays onto the host, and verifies their checksum."""
        self.check(group, arrays := self.load(group))
        return arrays

    def load(self, group: str, shardings: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """Reads a group unchecked. With `shardings`, a process reads only its devices' shards."""
        with _reading(self.path):
            found = _orbax().checkpointables_metadata(self.path).metadata[group]
            wanted: Any = dict.fromkeys(found, np.ndarray)
            if shardings and self.version > _LAST_WITH_A_CRC:
                shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in found.items()}
                wanted = {name: x.update(sharding=shardings(x)) for name, x in shapes.items()}
            return _orbax().load_checkpointables(self.path, {group: wanted})[group]

    def check(self, group: str, arrays: Mapping[str, Any]) -> None:
        """Verifies what `load` gave. If that spans processes, all of them must call this."""
        checksum = joint_checksum if self.version > _LAST_WITH_A_CRC else stored.checksum
        if checksum(arrays) != self.checksums[group]:
            with _reading(self.path):
                raise ValueError("its tensors don't match their checksum")

    def model(self) -> StoredModel:
        """Reads the model, with its averaged (EMA) weights if it has them."""
        weights = self.read("averaged") if "averaged" in self.checksums else {}
        if not weights or self.config.model.adapter_rank:  # frozen weights have no average
            weights = self.read("weights") | weights
        home = str(self.path.parent.parent)
        return StoredModel(self.config, self.tokenizer, weights, b"", home, self.extensions)


def _merit(config: Config, loss: float | None, score: float | None) -> float | None:
    """Ranks a run's checkpoints. The best has the highest."""
    return score if config.train.best_by != "loss" else None if loss is None else -loss


class Checkpoints:
    """A folder with a checkpoint for each saved step."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder if is_remote(folder) else folder.resolve()  # as Orbax needs

    def entries(self) -> list[epath.Path]:
        if is_remote(self.folder):
            import fsspec

            # Orbax's writes bypass gcsfs, whose cached listing would be stale.
            fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()
        return list(self.folder.iterdir()) if self.folder.is_dir() else []

    def steps(self) -> list[int]:
        numbered = (path for path in self.entries() if path.name.isdecimal())
        return sorted(int(path.name) for path in numbered if (path / _COMMITTED).exists())

    def open(self, step: int) -> Checkpoint:
        path = self.folder / str(step)
        with _reading(path):
            about = _orbax().checkpointables_metadata(path).custom_metadata
            config, needed = stored.read_header(about, path, FORMAT_VERSION)
            definition = about["tokenizer"]
            tokenizer = Tokenizer.from_record(definition, with_conventions(about, definition))
            loss, score = about.get("held_out_loss"), about.get("held_out_score")
            checksums, version = about["checksums"], about["format_version"]
            return Checkpoint(path, config, tokenizer, checksums, loss, needed, score, version)

    def merits(self) -> dict[int, float]:
        merits = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                saved = self.open(step)
                merits[step] = _merit(saved.config, saved.held_out_loss, saved.held_out_score)
        return {step: merit for step, merit in merits.items() if merit is not None}

    def set_aside(self, step: int) -> epath.Path:
        """Renames a damaged checkpoint so that it is no longer found, and returns its path."""
        names = (self.folder / f"{step}.damaged{count or ''}" for count in itertools.count())
        return (self.folder / str(step)).rename(next(x for x in names if not x.exists()))


class Saver:
    """Writes checkpoints in the background, and removes old ones only after a write succeeds."""

    def __init__(self, checkpoints: Checkpoints, config: Config, tokenizer: Tokenizer) -> None:
        self._checkpoints, self._keep = checkpoints, config.train.keep_checkpoints
        self._about = {
            **stored.header(dataclasses.asdict(config)),
            "format_version": FORMAT_VERSION,
            "tokenizer": tokenizer.definition,
            **tokenizer.as_record(),
        }
        self._config = config
        self._merits = checkpoints.merits() if parallel.is_first() else {}
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(
        self, step: int, groups: Groups, loss: float | None, score: float | None = None
    ) -> None:
        """Starts a save. Every process calls it, and writes the shards that it holds."""
        self.wait()
        checksums = {name: joint_checksum(arrays) for name, arrays in groups.items()}
        about = self._about | {
            "checksums": checksums,
            "held_out_loss": loss,
            "held_out_score": score,
        }
        with self._writing(step):
            response = _orbax().save_checkpointables_async(
                self._checkpoints.folder / str(step), groups, overwrite=True, custom_metadata=about
            )
        self._saving = self._thread.submit(
            self._finish, step, response, _merit(self._config, loss, score)
        )

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is under way."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _writing(self, step: int) -> Any:
        summary = f"Can't save step {step} in {self._checkpoints.folder}"
        return explained(summary, "Earlier checkpoints are kept.")

    def _finish(self, step: int, response: Any, merit: float | None) -> None:
        with self._writing(step):
            response.result()
        if merit is not None:
            self._merits[step] = merit
        if parallel.is_first():
            self._prune()

    def _prune(self) -> None:
        """Deletes all but the latest checkpoints and the best one."""
        best = sorted(sorted(self._merits), key=self._merits.__getitem__, reverse=True)[:1]
        kept = {*self._checkpoints.steps()[-self._keep :], *best}
        for path in self._checkpoints.entries():
            is_step = path.name.removesuffix(_DRAFT_SUFFIX).isdecimal()
            if is_step and path.name not in map(str, kept):
                (path / _COMMITTED).unlink(missing_ok=True)  # first, in case of a kill
                path.rmtree()
