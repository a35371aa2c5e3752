"""The commands' output files, which replace only the file that the user asked to replace."""

import contextlib
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import job_record_of, json_line, replace_text, user_path
from ssd_jax.utils.locks import locked

log = logging.getLogger(__name__)

_START_AGAIN = "Give another name, or add --overwrite to start again."
# A model's folder may hold samples and scores too, so only these count as inputs.
_FILES_OF_A_MODEL = (
    *("run.json", "metrics.jsonl", "checkpoints/**/*", "classifiers/**/*", "README.md"),
    *("*config.json", "modules.json", "tokenizer.*", "vocab.*", "merges.txt", "*tokens*.json"),
    *("chat_template.*", "*.safetensors*", "*.bin*", "*.pt"),
)

Name = str | Path | None


def check_not_an_input(output: Path, files: Iterable[Name], models: Iterable[Name] = ()) -> None:
    """Refuses an output that is one of the files or part of one of the models, by any name."""
    if not output.exists():
        return
    paths = [user_path(name) for name in files if name]
    for folder in (user_path(name) for name in models if name):
        paths += [path for pattern in _FILES_OF_A_MODEL for path in folder.glob(pattern)]
    for path in paths:
        if os.path.exists(path) and output.samefile(path):
            raise InputError(
                f"--output would replace {path}, which is an input of this command. "
                "Give another name."
            )


class _Destination:
    """Notes what is at the path when a command starts, since loading and scoring take long."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device. Give the name of a file.")
        self._at_start = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        stat = self._path.stat() if self._path.exists() else None
        return (stat.st_size, stat.st_mtime_ns) if stat else None

    def _check_unchanged(self) -> None:
        if self._stamp() != self._at_start:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(
            f"Another process has changed {self._path} since this command began, so it is left "
            "as it is. Give another name."
        )


class WholeOutput(_Destination):
    """A file that is written at once, when the command ends."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path)
        common.prepare_output(path, overwrite)

    def write(self, text: str) -> None:
        with locked(target := self._path.resolve()):
            self._check_unchanged()
            replace_text(target, text)


class Output(_Destination):
    """A JSON Lines file that is written one sample at a time, so that a stopped job can resume.

    Until it is finished, one hidden file records its job, and another each row's checksum.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path)
        self._job_file = job_record_of(path)
        self._checksums = path.with_name(f".{path.name}.checksums")
        self._resumes = not overwrite and path.is_file() and self._job_file.exists()
        self._size: int | None = None  # once the file is this job's
        common.prepare_output(path, overwrite or self._resumes, json_lines=True)

    @contextlib.contextmanager
    def claimed(self, job: dict[str, Any]) -> Iterator[int]:
        """Locks the file and yields its row count. `job` holds all that determines the rows."""
        self._job = json.loads(json.dumps(job))
        with locked(self._path):
            self._check_unchanged()
            yield self._resume() if self._resumes else 0
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
            self._job_file.unlink()
            self._checksums.unlink()

    def write(self, row: dict[str, Any]) -> None:
        if self._size is None:  # only now, so that a job which fails at once replaces nothing
            self._check_unchanged()
            self._path.unlink(missing_ok=True)
            self._checksums.write_bytes(b"")
            replace_text(self._job_file, json.dumps({"release": ssd_jax.__version__, **self._job}))
            self._size = 0
        line = json_line(row).encode()
        with self._path.open("ab") as file:
            if file.tell() != self._size:
                raise self._changed()
            with self._checksums.open("ab") as checksums:  # first, so that every row has one
                checksums.write(_checksum(line))
            self._size += file.write(line)

    def _resume(self) -> int:
        """Checks the job and its rows, drops any partial row, and returns the row count."""
        self._check_job()
        with explained(f"Can't check the rows of {self._path}", _START_AGAIN):
            expected = self._checksums.read_bytes()
        count, size = 0, 0
        with self._path.open("rb") as file:
            for line in file:
                # A kill can leave half a line, and a power cut zeros.
                start = line.partition(b"\0")[0]
                row, own = _parsed(start), _checksum(start.removesuffix(b"\n") + b"\n")
                is_whole = start.endswith(b"\n")
                if row is None:
                    is_ours = not is_whole and b'{"'.startswith(start[:2])
                else:
                    is_ours = own == expected[4 * count : 4 * count + 4]
                if not is_ours:
                    raise InputError(
                        f"{self._path}, line {count + 1} is not what its unfinished job wrote, so "
                        f"the file has been replaced or edited. {_START_AGAIN}"
                    )
                if not is_whole:
                    break
                count, size = count + 1, size + len(line)
        os.truncate(self._path, size)
        os.truncate(self._checksums, 4 * count)
        self._size = size
        log.info(f"Resuming after the {count:,} rows in {self._path}.")
        return count

    def _check_job(self) -> None:
        """Refuses the record of another job, or of another release, whose rows would differ."""
        with explained(f"Can't read {self._job_file}", _START_AGAIN):
            before = dict(json.loads(self._job_file.read_bytes()))
        if before.get("release") != ssd_jax.__version__:
            raise InputError(
                f"{self._path} was begun by another release of ssd_jax. Finish it with that "
                f"release. {_START_AGAIN}"
            )
        if changed := [name for name in self._job if before.get(name) != self._job[name]]:
            raise InputError(
                f"{self._path} is part of a job with another {' and '.join(changed)}. Run that "
                "job's command to finish it, or give another name, or add --overwrite."
            )


def _checksum(line: bytes) -> bytes:
    return zlib.crc32(line).to_bytes(4, "little")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
