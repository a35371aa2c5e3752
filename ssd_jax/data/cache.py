"""The token cache: flat files that are appended to in chunks, and read by memory map."""

import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, Integer

from ssd_jax.data.split import Copies
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import replace_text

FORMAT_VERSION = 3
_RECORD, _TOKENIZER, LOCK = "cache.json", "tokenizer.json", ".lock"
_ARRAYS = ("train.tokens", "train.ends", "held_out.tokens", "held_out.ends", "held_out.hashes")
_REMEDY = "Prepare it again with `python -m ssd_jax.prepare --overwrite`."
_READ_AT_ONCE = 2**22
# For each data.reader_version: where its cache goes, in a folder that holds the other's.
SUBFOLDERS = {1: "reader_1", 2: "reader_2"}


class DamagedCache(InputError):
    """A cache's files are not as they were written."""


class Documents(NamedTuple):
    """Tokenized documents in one flat array, and the offset at which each ends."""

    tokens: Integer[np.ndarray, " tokens"]  # each document's, between a start and an end token
    ends: Int[np.ndarray, " documents"]

    @classmethod
    def of(cls, encoded: Iterable[Sequence[int]], tokenizer: Tokenizer) -> Self:
        """Joins one or more documents, whose ids have no start or end token yet."""
        rows = [[tokenizer.start_id, *ids, tokenizer.end_id] for ids in encoded]
        return cls(np.concatenate(rows), np.cumsum([len(row) for row in rows]))


@dataclasses.dataclass
class Contents:
    """The contents of cache.json. Bytes in a file past `counts` are from an interrupted write."""

    stamp: str  # `Corpus.stamp()` when the text was last read
    validation_fraction: float
    held_out_bound: str
    trained_with: dict[str, Any] | None  # the tokenizer's config, if this corpus trained it
    start_id: int
    end_id: int
    tokenizer_digest: str
    counts: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(_ARRAYS, 0))
    fingerprint: str = ""  # of the documents so far
    finished: bool = False
    has_prompts: bool = False  # each document is a pair; version 1 has none
    # Versions 1 and 2 lack the rest.
    copies: Copies = "exact"
    template_checksum: int | None = None  # of the chat template that laid out any conversations
    checksums: dict[str, int] | None = None  # a CRC-32 of each file, as far as `counts`


def record_checksum(record: Any) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class TokenCache:
    """A folder with a corpus's tokenizer and its tokens, split into training and held-out."""

    def __init__(self, folder: Path, contents: Contents, tokenizer: Tokenizer) -> None:
        self.folder, self.contents, self.tokenizer = folder, contents, tokenizer

    @staticmethod
    def contents_of(folder: Path) -> Contents | None:
        """Reads only the record of the cache in `folder`, or returns None if there is none."""
        if not (folder / _RECORD).exists():
            return None
        with explained(f"The token cache {folder} is damaged", _REMEDY, DamagedCache):
            record = json.loads((folder / _RECORD).read_bytes())
            if (version := record.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"{folder} is a token cache of version {version}, and this ssd_jax reads "
                    f"up to version {FORMAT_VERSION}. Upgrade ssd_jax."
                )
            if version >= 3 and record.pop("checksum") != record_checksum(record):
                raise ValueError(f"its {_RECORD} has changed")
            return Contents(**record)

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """Opens and checks the cache in `folder`, or returns None if there is none."""
        if not (contents := cls.contents_of(folder)):
            return None
        with explained(f"The token cache {folder} is damaged", _REMEDY, DamagedCache):
            definition = (folder / _TOKENIZER).read_text(encoding="utf-8-sig")
            cache = cls(folder, contents, Tokenizer(definition, contents.start_id, contents.end_id))
            if cache.tokenizer.digest != contents.tokenizer_digest:
                raise ValueError(f"its {_TOKENIZER} has changed")
            for name in _ARRAYS:
                if (folder / name).stat().st_size < cache._size(name):
                    raise ValueError(f"{name} is cut short")
                if contents.counts[name] and not cache._is_intact(name):
                    raise ValueError(f"{name} has changed")
        return cache

    def _is_intact(self, name: str) -> bool:
        values, (side, kind) = self._map(name), name.split(".")
        if self.contents.checksums:
            crc = 0
            for first in range(0, len(values), _READ_AT_ONCE):  # so that Ctrl-C is heard
                crc = zlib.crc32(values[first : first + _READ_AT_ONCE].data, crc)
            return crc == self.contents.checksums[name]
        # With no checksum, only a number that can't be right shows.
        if kind == "ends":
            tokens = self._map(f"{side}.tokens")
            is_ordered = np.diff(values, prepend=0).min() > 0 and values[-1] == len(tokens)
            return is_ordered and bool(np.all(tokens[values - 1] == self.contents.end_id))
        return kind == "hashes" or values.max() < self.tokenizer.vocab_size

    @classmethod
    def create(cls, folder: Path, contents: Contents, tokenizer: Tokenizer) -> Self:
        """Creates an empty cache, replacing any that is in `folder`."""
        # New files, since a run that is under way may have the old ones mapped.
        for name in (_RECORD, *_ARRAYS):
            (folder / name).unlink(missing_ok=True)
        for name in _ARRAYS:
            (folder / name).touch()
        replace_text(folder / _TOKENIZER, tokenizer.definition)
        cache = cls(folder, contents, tokenizer)
        cache.commit(checksums=dict.fromkeys(_ARRAYS, 0))
        return cache

    @staticmethod
    def check_free(folder: Path) -> None:
        """Refuses a folder with files that aren't a cache's."""
        if folder.is_file():
            raise InputError(f"data.cache must be a folder, and {folder} is a file.")
        names = {path.name for path in folder.glob("[!.]*")} - set(SUBFOLDERS.values())
        if names and not names & set(_ARRAYS):
            raise InputError(f"{folder} has other files. Give data.cache a new or empty folder.")

    @property
    def document_count(self) -> int:
        return self.contents.counts["train.ends"] + self.contents.counts["held_out.ends"]

    def append(
        self, encoded: Sequence[list[int]], digests: Sequence[bytes], sides: Sequence[bytes]
    ) -> None:
        """Adds documents, which count only once they are committed. See `split` for the hashes."""
        bound = bytes.fromhex(self.contents.held_out_bound)
        is_held_out = [each <= bound for each in sides]
        hashes = b"".join(each[:8] for each in itertools.compress(digests, is_held_out))
        self._extend("held_out.hashes", np.frombuffer(hashes, ">u8"))
        start, end = [self.tokenizer.start_id], [self.tokenizer.end_id]
        for side, chosen in (("train", [not x for x in is_held_out]), ("held_out", is_held_out)):
            wrapped = [start + ids + end for ids in itertools.compress(encoded, chosen)]
            ends = np.fromiter(map(len, wrapped), np.int64).cumsum()
            self._extend(f"{side}.ends", ends + self.contents.counts[f"{side}.tokens"])
            ids = itertools.chain.from_iterable(wrapped)
            self._extend(f"{side}.tokens", np.fromiter(ids, np.uint32))

    def commit(self, **changes: Any) -> None:
        """Applies `changes` and rewrites cache.json, which makes appended documents count."""
        self.contents = dataclasses.replace(self.contents, **changes)
        record = dataclasses.asdict(self.contents)
        record = {"format_version": FORMAT_VERSION, **record, "checksum": record_checksum(record)}
        replace_text(self.folder / _RECORD, json.dumps(record, indent=2) + "\n")

    def training(self) -> Documents:
        return Documents(self._map("train.tokens"), self._map("train.ends"))

    def held_out(self, enough_tokens: int) -> Documents | None:
        """Loads distinct held-out documents, in hash order, until it has `enough_tokens`."""
        if not self.contents.counts["held_out.ends"]:
            return None
        tokens, ends = self._map("held_out.tokens"), self._map("held_out.ends")
        order = np.unique(self._map("held_out.hashes"), return_index=True)[1]
        sizes = np.diff(ends, prepend=0)[order]
        count = np.searchsorted(sizes.cumsum(), enough_tokens) + 1
        pairs = zip(ends[order[:count]], sizes[:count], strict=True)
        chosen = [tokens[end - size : end] for end, size in pairs]
        return Documents(np.concatenate(chosen), sizes[:count].cumsum())

    def _dtype(self, name: str) -> np.dtype:
        token = "<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4"
        return np.dtype({"tokens": token, "ends": "<i8", "hashes": "<u8"}[name.split(".")[1]])

    def _size(self, name: str) -> int:
        return self.contents.counts[name] * self._dtype(name).itemsize

    def _map(self, name: str) -> np.ndarray:
        count = self.contents.counts[name]
        return np.memmap(self.folder / name, self._dtype(name), "r", shape=count)

    def _extend(self, name: str, values: np.ndarray) -> None:
        with (self.folder / name).open("ab") as file:
            file.truncate(self._size(name))
            file.write(content := values.astype(self._dtype(name)).tobytes())
            file.flush()
            os.fsync(file.fileno())
        self.contents.counts[name] += len(values)
        if checksums := self.contents.checksums:
            checksums[name] = zlib.crc32(content, checksums[name])
