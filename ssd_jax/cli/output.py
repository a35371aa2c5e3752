"""An output file that is written one sample at a time, so that a stopped job can resume."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ssd_jax.cli import common
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import job_record_of, json_line, replace_text

log = logging.getLogger(__name__)

_FORMAT_VERSION = 2
CLASSIFIERS = "set of classifier weights"  # version 1 didn't record this part of a job


class Output:
    """A JSON Lines file of samples. Until it is finished, a hidden file records its job."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._job_file = path, job_record_of(path)
        self._resumes = not overwrite and path.is_file() and self._job_file.exists()
        self._is_begun = self._resumes
        common.prepare_output(path, overwrite or self._resumes, json_lines=True)

    @contextlib.contextmanager
    def claimed(self, job: dict[str, Any]) -> Iterator[int]:
        """Locks the file and yields its row count. `job` holds all that determines the rows."""
        self._job = json.loads(json.dumps(job))
        lock_file = self._path.with_name(f".{self._path.name}.lock")
        try:
            lock = filelock.FileLock(lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is writing {self._path}.") from None
        with lock:
            try:
                yield self._resume() if self._resumes else 0
                with self._path.open("ab") as file:
                    os.fsync(file.fileno())
                self._job_file.unlink()
            finally:
                lock_file.unlink(missing_ok=True)

    def write(self, row: dict[str, Any]) -> None:
        if not self._is_begun:  # only now, so that a job which fails at once replaces nothing
            self._path.unlink(missing_ok=True)
            replace_text(
                self._job_file, json.dumps({"format_version": _FORMAT_VERSION, **self._job})
            )
            self._is_begun = True
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(row))

    def _resume(self) -> int:
        """Checks that the job is the same, drops any partial row, and returns the row count."""
        before = json.loads(self._job_file.read_bytes())
        if (version := before.get("format_version", 1)) > _FORMAT_VERSION:
            raise InputError(f"{self._path} was begun by a later ssd_jax. Upgrade to finish it.")
        if version == 1 and self._job.get(CLASSIFIERS):
            log.warning(f"{self._path} is too old to tell if its classifiers have changed.")
            before[CLASSIFIERS] = self._job[CLASSIFIERS]
        if version == 1 and any(map(self._job.get, (CLASSIFIERS, "--require", "--template"))):
            log.warning(
                f"Steering has changed since {self._path} was begun, so its rows may differ."
            )
        if changed := [name for name in self._job if before.get(name) != self._job[name]]:
            raise InputError(
                f"{self._path} is part of a job with another {' and '.join(changed)}. Run that "
                "job's command to finish it, or give another name, or add --overwrite."
            )
        count = size = 0
        with self._path.open("rb+") as file:
            # A kill can leave half a line, and a power cut zeros.
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line:
                    break
                count, size = count + 1, size + len(line)
            file.truncate(size)
        log.info(f"Resuming after the {count:,} rows in {self._path}.")
        return count
