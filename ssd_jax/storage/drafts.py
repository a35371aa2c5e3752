"""Writes a folder through a draft, so that a kill at any moment leaves nothing in a retry's way."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import replace_text
from ssd_jax.utils.locks import lock_file_of, locked

_DRAFT = ".ssd_jax-draft"
_MOVING = "moving.json"  # in a draft: the names that it has begun to move out, in order


def _left_over(folder: Path) -> list[Path]:
    """What a writer that was killed had already moved into `folder`."""
    if not (listing := folder / _DRAFT / _MOVING).exists():
        return []
    names = json.loads(listing.read_bytes())
    is_finished = (folder / names[-1]).exists()
    return [] if is_finished else [path for path in folder.iterdir() if path.name in names]


def check_is_empty(folder: Path) -> None:
    ours = {folder / _DRAFT, lock_file_of(folder / _DRAFT), *_left_over(folder)}
    if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - ours):
        raise InputError(f"{folder} exists already. Give a new or empty folder.")


@contextlib.contextmanager
def drafting(folder: Path, last: str) -> Iterator[Path]:
    """A new folder appears whole, or not at all. An empty one is filled, ending with `last`."""
    with explained(f"Can't write {folder}"):
        # A rename can't replace the current folder, a link or a mount point.
        is_new = not (folder := folder.resolve()).exists()
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = folder.with_name(f".{folder.name}{_DRAFT}") if is_new else folder / _DRAFT
        with locked(folder if is_new else scratch):
            check_is_empty(folder)
            _clear(folder, scratch)
            try:
                (draft := scratch / "files").mkdir(parents=True)
                yield draft
                if is_new:
                    draft.replace(folder)
                    return
                names = sorted((path.name for path in draft.iterdir()), key=last.__eq__)
                replace_text(scratch / _MOVING, json.dumps(names))
                for name in names:
                    (draft / name).replace(folder / name)
            finally:
                _clear(folder, scratch)


def _clear(folder: Path, scratch: Path) -> None:
    for path in [*_left_over(folder), scratch]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
