"""Orbax checkpoints. Each holds groups of named arrays, and all that is needed to use them."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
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
from ssd_jax.storage.merits import Merit, Scores, best_steps, merit_of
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
    scores: Scores
    extensions: list[Record]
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


def _tokenizer_digest(about: Mapping[str, Any]) -> str:
    fields = [about[name] for name in ("tokenizer", "start_id", "end_id", "conventions")]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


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

    def numbered(self) -> list[int]:
        """The steps that have a folder, complete or not."""
        return sorted(int(path.name) for path in self.entries() if path.name.isdecimal())

    def steps(self) -> list[int]:
        return [x for x in self.numbered() if (self.folder / str(x) / _COMMITTED).exists()]

    def check_none_is_hidden(self) -> None:
        """Refuses a run that went further than its complete checkpoints show."""
        numbered, latest = self.numbered(), max(self.steps(), default=0)
        later = [step for step in numbered if step > latest]
        # In a bucket, one may be a save that is under way or was cut off.
        if len(later) > (1 if is_remote(self.folder) else 0):
            raise InputError(
                f"In {self.folder}, {_COMMITTED} is missing from {', '.join(map(str, later))}, as "
                "after a partial copy. Copy the run again, or move those folders away to do "
                "without them."
            )

    def open(self, step: int) -> Checkpoint:
        path = self.folder / str(step)
        with _reading(path):
            about = _orbax().checkpointables_metadata(path).custom_metadata
            config, needed = stored.read_header(about, path, FORMAT_VERSION)
            definition = about["tokenizer"]
            tokenizer = Tokenizer.from_record(definition, with_conventions(about, definition))
            checksums, version = about["checksums"], about["format_version"]
            if version >= 4 and about["tokenizer_digest"] != _tokenizer_digest(about):
                raise ValueError("its tokenizer is not the one that the weights were trained with")
            scores = Scores(*(about.get(f"held_out_{name}") for name in Scores._fields))
            return Checkpoint(path, config, tokenizer, checksums, scores, needed, version)

    def merits(self) -> dict[int, Merit]:
        merits = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                saved = self.open(step)
                merits[step] = merit_of(saved.config, saved.scores)
        return {step: merit for step, merit in merits.items() if merit}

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
        self._about["tokenizer_digest"] = _tokenizer_digest(self._about)
        self._config = config
        self._merits = checkpoints.merits() if parallel.is_first() else {}
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, groups: Groups, scores: Scores) -> None:
        """Starts a save. Every process calls it, and writes the shards that it holds."""
        self.wait()
        checksums = {name: joint_checksum(arrays) for name, arrays in groups.items()}
        about = self._about | {"checksums": checksums}
        about |= {f"held_out_{name}": x for name, x in scores._asdict().items()}
        with self._writing(step):
            response = _orbax().save_checkpointables_async(
                self._checkpoints.folder / str(step), groups, overwrite=True, custom_metadata=about
            )
        self._saving = self._thread.submit(
            self._finish, step, response, merit_of(self._config, scores)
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

    def _finish(self, step: int, response: Any, merit: Merit | None) -> None:
        with self._writing(step):
            response.result()
        if merit is not None:
            self._merits[step] = merit
        if parallel.is_first():
            self._prune()

    def _prune(self) -> None:
        """Deletes drafts, and all complete checkpoints but the latest and the best."""
        folder, steps = self._checkpoints.folder, self._checkpoints.steps()
        for path in self._checkpoints.entries():
            if re.fullmatch(rf"\d+{re.escape(_DRAFT_SUFFIX)}", path.name):
                path.rmtree()
        for step in set(steps[: -self._keep]) - set(best_steps(self._merits)):
            path = folder / str(step)
            # First it stops being a checkpoint, in case of a kill.
            if is_remote(path):
                (path / _COMMITTED).unlink()
            else:
                path = path.rename(folder / f"{step}{_DRAFT_SUFFIX}")
            path.rmtree()
