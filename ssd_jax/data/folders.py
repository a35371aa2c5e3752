"""Finds the files of a corpus that is given as a file, a folder or a glob."""

import collections
import filecmp
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ssd_jax.data.files import JSON, SUFFIXES, local_path
from ssd_jax.data.text_files import format_of, is_compressed
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

# README.zh.md and LICENSE-MIT.txt describe a dataset, but license_plates.txt may be one.
_NAMES = (
    r"readme|licen[cs]es?|copying|copyright|notice|citation|changelog|contributing|code_of_conduct"
    r"|datasheet|(data(set)?|model)[-_ ]?card"
)
_DESCRIPTION = re.compile(
    rf"(?i:({_NAMES}|dataset_(infos?|dict))((\.\w\w)?\.(md|te?xt|rst|cff|json))?)"
    r"|((?i:readme)|LICEN[CS]E|COPYING)[-_. ].*(?i:\.md|\.te?xt)"
)
# The record of a run, a token cache, an export and a sweep, each with what is stored beside it.
_STORED = {
    "run.json": ("metrics.jsonl", "checkpoints", "tensorboard"),
    "cache.json": ("tokenizer.json", "train.tokens", "train.ends")
    + ("held_out.tokens", "held_out.ends", "held_out.hashes"),
    "config.json": ("tokenizer.json", "model.safetensors"),
    "sweep.json": ("points", "table.md", "scores.json"),
}
_MOST_LISTED = 20
_LARGEST_DESCRIPTION = 1000  # in bytes, of a .json that is skipped though the rest is smaller


def find_files(pattern: str, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Returns the files of a path or glob, each once. In a folder, only those with `suffixes`."""
    path = local_path(pattern, "data.path")
    if path.exists() and not path.is_dir():
        return [path]
    files: list[Path] = []
    for match in [path] if path.exists() else _matches(str(path)):
        if match != path and not all(map(_may_be_corpus, _steps(match, path))):
            continue
        files += _files_in(match, suffixes) if match.is_dir() else [match]
    if not files and path.is_dir():
        raise InputError(
            f"The folder {path} has no file that ends in {', '.join(suffixes)}, "
            "other than a card, a licence or a run's own files."
        )
    if not files:
        raise InputError(f"No file, folder or glob matches {pattern}")
    distinct: dict[object, Path] = {}
    for file in sorted(files):
        if not file.exists():
            raise InputError(f"{file} is a link to nothing. Mend it, or remove it.")
        distinct.setdefault(_identity(file), file)
    return list(distinct.values())


def without_copies(files: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """The `files` that are not one of the `others`, a link to one, or a copy of one."""
    by_size = collections.defaultdict(list)
    for other in others:
        by_size[other.stat().st_size].append(other)
    return [
        file
        for file in files
        if not any(filecmp.cmp(file, x, shallow=False) for x in by_size[file.stat().st_size])
    ]


def listed(files: Sequence[Path]) -> str:
    more = len(files) - _MOST_LISTED
    return ", ".join(map(str, files[:_MOST_LISTED])) + (f", and {more:,} more" if more > 0 else "")


def is_stored(path: Path) -> bool:
    """Whether ssd_jax wrote this file or folder, for a run, a cache, an export or a sweep."""
    records = (path.with_name(k) for k, beside in _STORED.items() if path.name in (k, *beside))
    for record in filter(Path.is_file, records):
        with record.open("rb") as file:
            if record.name == "sweep.json" or b'"format_version"' in file.read(100):
                return True
    return False


def _may_be_corpus(path: Path) -> bool:
    name = path.stem if is_compressed(path) else path.name
    is_about = _DESCRIPTION.fullmatch(name) and (path.is_file() or path.name == "LICENSES")
    return not (is_about or is_stored(path))


def _steps(match: Path, pattern: Path) -> Iterable[Path]:
    """A glob's match, and the folders above it that the glob doesn't name outright."""
    return (each for each in (match, *match.parents) if each not in pattern.parents)


def _identity(path: Path) -> object:
    status = path.stat()  # some network disks give every file the inode 0
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _matches(pattern: str) -> Iterator[Path]:
    """As glob.glob, whose ** goes round and round a link to a folder above it."""
    if "**" not in (parts := Path(pattern).parts):
        yield from map(Path, glob.glob(pattern))
        return
    at = parts.index("**")
    for top in filter(Path.is_dir, _matches(str(Path(*parts[:at])))):
        for folder, _ in _walk(top) if parts[at + 1 :] else [(top, [])]:
            yield from _matches(os.path.join(glob.escape(str(folder)), *parts[at + 1 :]))


def _walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each folder once, with its files. It follows links, but never to above `top`."""

    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise InputError(f"Can't look in {error.filename}: {error.strerror}.")

    seen = {top.resolve(), *top.resolve().parents}
    for name, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        inside = (Path(name, each) for each in sorted([*folders, *files]) if each[0] != ".")
        kept = list(filter(_may_be_corpus, inside))
        folders.clear()
        for folder in filter(Path.is_dir, kept):
            if (real := folder.resolve()) not in seen:
                seen.add(real)
                folders.append(folder.name)
        yield Path(name), [x for x in kept if x.is_file() or not x.exists()]


def _files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    files = [file for _, found in _walk(folder) for file in found]
    kept = [path for path in files if format_of(path) in suffixes]
    # Beside files of another format, a .json is seldom text, and mostly describes them.
    kept = [path for path in kept if format_of(path) != JSON or is_compressed(path)] or kept
    size = sum(path.stat().st_size for path in kept if path.exists())
    for path in sorted(set(files) - set(kept)):
        if (
            format_of(path) in suffixes
            and path.exists()
            and path.stat().st_size > max(size, _LARGEST_DESCRIPTION)
        ):
            raise InputError(
                f"{path} may be the corpus, or may describe {listed(kept)}. Name the files to "
                f"read, or give a glob such as {folder}/*.json."
            )
    if others := sorted(set(files) - set(kept)):
        log.warning("Skipped %d files of other kinds: %s.", len(others), listed(others))
    return kept
