"""Finds a corpus (files, TFDS, a download or the toy one) and reads its documents."""

import dataclasses
import functools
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
from ssd_jax.data import columns, earlier_reading, split
from ssd_jax.data.conventions import trim
from ssd_jax.data.conversations import Conversation
from ssd_jax.data.files import JSON, JSON_LINES, PARQUET, Reading, parallel_lines, read_cells
from ssd_jax.data.folders import find_files, listed, without_copies
from ssd_jax.data.pairs import Document, Pair, texts_of
from ssd_jax.data.swapping import Swapper
from ssd_jax.data.text_files import check_size
from ssd_jax.data.tfds import TfdsDataset
from ssd_jax.data.toy import toy_corpus
from ssd_jax.utils.caches import cache_folder
from ssd_jax.utils.errors import InputError, explained, located
from ssd_jax.utils.files import user_path

log = logging.getLogger(__name__)

_LATER_SETTINGS = (
    *("format", "quoting", "prompt_column", "prompt_path"),
    *("swap_fields", "made_up_values"),
)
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
        self._is_earlier, self._copies = config.reader_version == 1, split.copies_for(config)

    @functools.cached_property
    def files(self) -> list[Path]:
        """The files of text or of responses. None is also in the user's held-out set."""
        config, files = self._config, []
        if config.path:
            files = _find(config, config.path)
        elif config.url and not self._tfds:
            files = [_download(config.url)]
        if config.prompt_path:  # a folder may hold both sides
            files = [x for x in files if not any(map(x.samefile, self._prompt_files))] or files
        files = self._not_held_out(files, config.validation_path, config.validation_prompt_path)
        self.reading.check_applies(files)
        if config.path and files != [user_path(config.path)]:
            log.info(f"The files of {config.path} are: {listed(files)}.")
        return self._tfds.files() if self._tfds else files

    @functools.cached_property
    def _prompt_files(self) -> list[Path]:
        if not self._config.prompt_path:
            return []
        with located("data.prompt_path"):
            files = find_files(self._config.prompt_path)
        return self._not_held_out(files, self._config.validation_prompt_path)

    def _not_held_out(self, files: list[Path], *patterns: str) -> list[Path]:
        with located("data.validation_path"):
            held_out = [x for each in patterns if each for x in _find(self._config, each)]
        kept = without_copies(files, held_out)
        if not (both := sorted(set(files) - set(kept))):
            return files
        if self._is_earlier:
            log.warning(
                f"This run has trained on {listed(both)} from its start, so its held-out scores "
                "are too good. A new run would leave that out of training."
            )
            return files
        if not kept:
            raise InputError(
                f"Nothing is left to train on, since data.validation_path holds out {listed(both)}"
                ". Give it other text, or unset it to hold out data.validation_fraction."
            )
        log.info(f"Held out, and so not trained on: {listed(both)}.")
        return kept

    @property
    def address(self) -> list[Any]:
        """Identifies the corpus: its location, and the settings that it is read with."""
        config = self._config
        path = str(user_path(config.path).resolve()) if config.path else ""
        tfds = self._tfds and [self._tfds.address, config.split]
        source = path or tfds or config.url or config.toy_documents
        # Later settings count only off their defaults, so that older caches are still found.
        later = {k: x for k, x in changed_fields(config).items() if k in _LATER_SETTINGS}
        if config.prompt_path:
            later["prompt_path"] = str(user_path(config.prompt_path).resolve())
        return [source, config.column, config.text_unit, *later.items()]

    def stamp(self) -> str:
        """A hash of the files' paths, sizes and times, to detect changes without reading."""
        config, files = self._config, [*self.files, *self._prompt_files]
        if not self._is_earlier:  # its documents are left out of training
            own = filter(None, [config.validation_path, config.validation_prompt_path])
            files += [x for each in own for x in find_files(each)]
        stats = [(str(x.resolve()), x.stat().st_size, x.stat().st_ctime_ns) for x in files]
        version = [] if self._is_earlier else [self._config.reader_version]
        return hashlib.sha256(ascii([self.address, stats, *version]).encode()).hexdigest()

    def __iter__(self) -> Iterator[Document]:
        if not self._config.swap_fields:
            yield from self._documents()
            return
        (swapper, bound), rng = self._before_swapping, random.Random(0)
        for pair in self._documents():
            changed = swapper(pair, rng)  # type: ignore[arg-type]
            sides = (split.side_digest(each, self._copies) for each in (pair, changed))
            yield pair if min(sides) <= bound else changed

    def held_out_bound(self, opening: Sequence[Document]) -> bytes:
        """Swapping changes no held-out pair, and moves none from one side to the other."""
        if self._config.swap_fields:
            return self._before_swapping[1]
        return split.held_out_bound(opening, self._config.held_out_fraction, self._copies)

    @functools.cached_property
    def _before_swapping(self) -> tuple[Swapper, bytes]:
        opening: Any = split.opening(self._documents())
        bound = split.held_out_bound(opening, self._config.held_out_fraction, self._copies)
        return Swapper(self._config, opening), bound

    def _documents(self) -> Iterator[Document]:
        """Another file may hold the held-out text too, compressed or among other text."""
        if self._is_earlier or not self._config.validation_path:
            yield from self._all_documents()
            return
        held_out, count, copies = set(map(_tidied, read_held_out(self._config))), 0, 0
        for document in self._all_documents():
            count += 1
            if _tidied(document) in held_out:
                copies += 1
            else:
                yield document
        if copies == count:
            raise InputError("Nothing is left to train on, since data.validation_path has it all.")
        if copies:
            log.info(f"Not trained on: {copies:,} copies of documents in data.validation_path.")

    def _all_documents(self) -> Iterator[Document]:
        config = self._config
        if self._tfds:
            yield from self._with_text(config.tfds, self._tfds)
        elif not self.files:
            yield from toy_corpus(config.toy_documents)
        elif config.prompt_path:
            yield from self._parallel()
        else:
            for path in self.files:
                yield from self._with_text(path, self._rows(path))

    def _parallel(self) -> Iterator[Document]:
        if len(self._prompt_files) != len(self.files):
            raise InputError(
                f"Each file of data.prompt_path ({listed(self._prompt_files)}) needs one of "
                f"data.path ({listed(self.files)})."
            )
        for prompts, responses in zip(self._prompt_files, self.files, strict=True):
            if prompts.samefile(responses):
                raise InputError(f"data.prompt_path and data.path are both {prompts}.")
            if len(self.files) > 1:
                log.info(f"The prompts of {responses} are in {prompts}.")
            yield from self._with_text(responses, parallel_lines(prompts, responses))

    def _rows(self, path: Path) -> Iterator[Sequence[str]]:
        """Each row's prompt, if pairs are read, and then its text."""
        column, prompt_column = self._config.column, self._config.prompt_column
        reading = self.reading.with_column(prompt_column)
        if self._is_earlier:
            reading = earlier_reading.reading_of(path, reading)
        has_objects = reading.format_of(path) in (JSON, *JSON_LINES, PARQUET)
        wanted = columns.text_columns(column, prompt_column) if has_objects else [column]
        cells = read_cells(path, wanted, reading)
        if prompt_column:
            return columns.pairs_in(cells, prompt_column)
        return ([columns.document_in(cell)] for cell in cells)

    def _with_text(self, place: object, rows: Iterable[Sequence[str]]) -> Iterator[Document]:
        count = blank = unprompted = 0
        trimmed = str.strip if self._is_earlier else trim
        for row in rows:
            *prompt, text = (x if isinstance(x, Conversation) else trimmed(x) for x in row)
            count, blank = count + 1, blank + (not text)
            unprompted += prompt == [""]
            if text:
                yield Pair(prompt[0], text) if prompt else text
        if blank == count:
            raise InputError(f"{place} has no text in the column {self._config.column!r}.")
        if unprompted == count and not self._is_earlier:
            raise InputError(f"Every prompt of {place} is empty. Check data.prompt_column.")
        if blank:
            log.warning("%s: skipped %d rows that have no text.", place, blank)


def _tidied(document: Document) -> bytes:
    return b"".join(split.side_digest(text, "tidied") for text in texts_of(document))


def _find(config: DataConfig, pattern: str) -> list[Path]:
    return (earlier_reading.find_files if config.reader_version == 1 else find_files)(pattern)


def read_documents(config: DataConfig) -> list[Any]:
    """Reads a whole corpus into memory, refusing one that is too large. It has texts, or pairs."""
    corpus = Corpus(config)
    check_size(corpus.files)
    return list(corpus)


def read_held_out(config: DataConfig) -> list[Document]:
    """The user's own held-out documents, if the config names any."""
    unset: Any = dict.fromkeys(["swap_fields", "validation_path", "validation_prompt_path"], "")
    own = dataclasses.replace(config, made_up_values=0.0, **unset)
    if path := config.validation_path:
        with located("data.validation_path"):
            acting = Reading(config.format, config.quoting).acting_on(_find(config, path))
            own = dataclasses.replace(own, format=acting.format, quoting=acting.quoting)
            return read_documents(
                dataclasses.replace(own, path=path, prompt_path=config.validation_prompt_path)
            )
    if config.validation_split:
        TfdsDataset(config).check_splits_are_apart()
        corpus = Corpus(dataclasses.replace(own, split=config.validation_split))
        if len(documents := list(itertools.islice(corpus, _MOST_HELD_OUT + 1))) > _MOST_HELD_OUT:
            raise InputError(
                f"data.validation_split can have {_MOST_HELD_OUT:,} documents. "
                f"Give a part of it, as in {config.validation_split}[:10000]."
            )
        return documents
    return []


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
