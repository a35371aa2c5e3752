"""Paths, and small files that must survive a kill, on a disk or in a bucket."""

import json
import os
from pathlib import Path
from typing import Any


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expands ~ as a shell does. `Path.expanduser` raises on a name such as ~draft.txt."""
    return Path(os.path.expanduser(name))


def job_record_of(output: Path) -> Path:
    """The hidden file that lies beside a file of samples until that is finished."""
    return output.with_name(f".{output.name}.unfinished")


def json_line(row: dict[str, Any]) -> str:
    """A row of JSON Lines. JSON has no NaN or infinity, so each becomes null."""
    finite = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def replace_text(path: Any, text: str) -> None:
    """Writes a file atomically, so that a crash leaves either the old text or the new."""
    if is_remote(path):  # a bucket's writes are already atomic
        path.write_text(text)
        return
    draft = Path(path).with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_text(path: Any, text: str) -> None:
    if is_remote(path):  # a bucket's objects can't be appended to
        path.write_text((path.read_text() if path.exists() else "") + text)
        return
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(text)
