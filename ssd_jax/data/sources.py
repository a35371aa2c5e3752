"""Finds a corpus (files, TFDS, a download or the toy one) and reads its documents."""

import dataclasses
import functools
import glob
import hashlib
import itertools
import logging
import random
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ssd_jax.config.rules import changed_fields
from ssd_jax.config.sections import DataConfig
from ssd_jax.data import split
from ssd_jax.data.files import JSON, SUFFIXES, Reading, local_path, read_records
from ssd_jax.data.objects import as_text, with_nested
from ssd_jax.data.pairs import Document, Pair, swapped, values_of
from ssd_jax.data.text_files import (
    Record,
    check_size,
    find_column,
    format_of,
    is_gzipped,
    no_column,
)
from ssd_jax.data.tfds import TfdsDataset
from ssd_jax.data.toy import toy_corpus
from ssd_jax.utils.caches import cache_folder
from ssd_jax.utils.errors import InputError, explained, located
from ssd_jax.utils.files import user_path

log = logging.getLogger(__name__)

_LATER_SETTINGS = "format", "quoting", "prompt_column", "swap_fields"
_MOST_HELD_OUT = 10**6


def has_source(config: DataConfig) -> bool:
    return bool(config.path or config.tfds or config.url or config.toy_documents)


class Corpus:
    """The documents that a `DataConfig` names. Iterating reads them lazily."""

    def __init__(self, config: DataConfig) -> None:
        if not has_source(config):
            raise InputError("There is no data to train on. Set --config.data.path to your text.")
        self._config = config
        self.reading = Reading(config.format, config.quoting, config.text_unit)
        self._tfds = TfdsDataset(config) if config.tfds and not config.path else None

    @functools.cached_property
    def files(self) -> list[Path]:
        config, files = self._config, []
        if config.path:
            files = find_files(config.path)
        elif config.url and not self._tfds:
            files = [_download(config.url)]
        self.reading.check_applies(files)
        return self._tfds.files() if self._tfds else files

    @property
    def address(self) -> list[Any]:
        """Identifies the corpus: its location, and the settings that it is read with."""
        config = self._config
        path = str(user_path(config.path).resolve()) if config.path else ""
        tfds = self._tfds and [self._tfds.address, config.split]
        source = path or tfds or config.url or config.toy_documents
        # Later settings count only off their defaults, so that older caches are still found.
        later = {k: x for k, x in changed_fields(config).items() if k in _LATER_SETTINGS}
        return [source, config.column, config.text_unit, *later.items()]

    def stamp(self) -> str:
        """A hash of the files' paths, sizes and times, to detect changes without reading."""
        stats = [(str(x.resolve()), x.stat().st_size, x.stat().st_ctime_ns) for x in self.files]
        return hashlib.sha256(ascii([self.address, stats]).encode()).hexdigest()

    def __iter__(self) -> Iterator[Document]:
        if not self._config.swap_fields:
            yield from self._documents()
            return
        (values, bound), rng = self._before_swapping, random.Random(0)
        for pair in self._documents():
            changed = swapped(pair, values, rng)  # type: ignore[arg-type]
            yield pair if min(map(split.side_digest, (pair, changed))) <= bound else changed

    def held_out_bound(self, opening: Sequence[Document]) -> bytes:
        """Swapping changes no held-out pair, and moves none from one side to the other."""
        if self._config.swap_fields:
            return self._before_swapping[1]
        return split.held_out_bound(opening, self._config.held_out_fraction)

    @functools.cached_property
    def _before_swapping(self) -> tuple[dict[str, list[str]], bytes]:
        opening: Any = split.opening(self._documents())
        bound = split.held_out_bound(opening, self._config.held_out_fraction)
        return values_of(self._config.swap_fields, opening), bound

    def _documents(self) -> Iterator[Document]:
        config = self._config
        if self._tfds:
            yield from self._with_text(config.tfds, self._tfds)
        elif not self.files:
            yield from toy_corpus(config.toy_documents)
        else:
            for path in self.files:
                records = read_records(path, [config.column], self.reading)
                yield from self._with_text(path, map(self._texts_in, records))

    def _texts_in(self, record: Record) -> Sequence[str]:
        """The record's prompt, if pairs are read, and then its text."""
        if not (column := self._config.prompt_column):
            return [record.text]
        name = find_column(fields := with_nested(record.other_fields, [column]), [column])
        if name is None:
            raise no_column(record.place, [self._config.column, *fields], [column])
        return as_text(fields[name], name, record.place), record.text

    def _with_text(self, place: object, rows: Iterable[Sequence[str]]) -> Iterator[Document]:
        count = blank = 0
        for row in rows:
            *prompt, text = map(str.strip, row)
            count, blank = count + 1, blank + (not text)
            if text:
                yield Pair(prompt[0], text) if prompt else text
        if blank == count:
            raise InputError(f"{place} has no text in the column {self._config.column!r}.")
        if blank:
            log.warning("%s: skipped %d rows that have no text.", place, blank)


def read_documents(config: DataConfig) -> list[Any]:
    """Reads a whole corpus into memory, refusing one that is too large. It has texts, or pairs."""
    corpus = Corpus(config)
    check_size(corpus.files)
    return list(corpus)


def read_held_out(config: DataConfig) -> list[Document]:
    """The user's own held-out documents, if the config names any."""
    own = dataclasses.replace(config, swap_fields="")
    if config.validation_path:
        with located("data.validation_path"):
            acting = Reading(config.format, config.quoting).acting_on(
                find_files(config.validation_path)
            )
            return read_documents(
                dataclasses.replace(
                    own, path=config.validation_path, format=acting.format, quoting=acting.quoting
                )
            )
    if config.validation_split:
        corpus = Corpus(dataclasses.replace(own, split=config.validation_split))
        if len(documents := list(itertools.islice(corpus, _MOST_HELD_OUT + 1))) > _MOST_HELD_OUT:
            raise InputError(
                f"data.validation_split can have {_MOST_HELD_OUT:,} documents. "
                f"Give a part of it, as in {config.validation_split}[:10000]."
            )
        return documents
    return []


def find_files(pattern: str, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Returns the files of a path or glob. In a folder, only those with one of `suffixes`."""
    path = local_path(pattern, "data.path")
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    files: set[Path] = set()
    for match in matches:
        files.update(_files_in(match, suffixes) if match.is_dir() else [match])
    if not files and path.is_dir():
        raise InputError(f"The folder {path} has no file that ends in {', '.join(suffixes)}.")
    if not files:
        raise InputError(f"No file, folder or glob matches {pattern}")
    return sorted(files)


def _files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden files and folders.
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    files = sorted(path for path in paths if path.is_file())
    kept = [path for path in files if format_of(path) in suffixes]
    # Beside files of another format, a .json is seldom text, and mostly describes them.
    plain = [path for path in kept if format_of(path) != JSON or is_gzipped(path)]
    has_text = any(path.stem.lower() != "readme" for path in plain)
    kept = plain if has_text else sorted(set(kept) - set(plain)) or plain
    if others := sorted(set(files) - set(kept)):
        log.warning("Skipped %d files of other kinds, such as %s.", len(others), others[0])
    return kept


def _download(url: str) -> Path:
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    target = folder / (Path(urllib.parse.urlparse(url).path).name or "data.txt")
    if not target.exists():
        log.info("Downloading %s to %s", url, target)
        with explained(f"Can't create the download folder {folder}", "Set XDG_CACHE_HOME."):
            folder.mkdir(parents=True, exist_ok=True)
        with (
            explained(f"Can't download {url}", "Get it another way, and set --config.data.path."),
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            urllib.request.urlopen(url, timeout=60) as response,
        ):
            # read() with no size raises when the body is cut short, and the rename is atomic.
            partial = Path(scratch, target.name)
            partial.write_bytes(response.read())
            partial.rename(target)
    return target
