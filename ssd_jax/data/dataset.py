"""Splits documents, cuts their tokens into rows, and draws batches of rows."""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ssd_jax._errors import InputError
from ssd_jax.data.tokenizer import Tokenizer

_DOCUMENTS_PER_CALL = 4096  # the tokenizer's own objects take far more memory than the ids


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "rows row"]  # filled out with the end token
    lengths: Int[np.ndarray, " rows"]
    numbers: Int[np.ndarray, " rows"]  # a row's place in the whole batch, which seeds its noise


def _digest(document: str) -> bytes:
    return hashlib.sha256(document.encode(errors="surrogatepass")).digest()


def fingerprint(documents: Sequence[str]) -> str:
    return hashlib.sha256(b"".join(map(_digest, documents))).hexdigest()


def split_documents(documents: Sequence[str], fraction: float) -> tuple[list[str], list[str]]:
    """Training and held-out documents. Copies of a document all fall on one side."""
    distinct = sorted(set(documents), key=_digest)
    if fraction and len(distinct) < 2:
        raise InputError(
            "The corpus is a single document, so none can be held out. "
            "Split it (see data.text_unit), or set data.validation_fraction=0."
        )
    held_out = distinct[: min(math.ceil(fraction * len(distinct)), len(distinct) - 1)]
    excluded = set(held_out)
    return [document for document in documents if document not in excluded], held_out


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> Int[np.ndarray, " size"]:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Dataset:
    """Rows of at most `row_length` tokens. A longer document goes on in the next row."""

    def __init__(
        self, documents: Sequence[str], tokenizer: Tokenizer, row_length: int, pack: bool
    ) -> None:
        self.row_length, self._end_id = row_length, tokenizer.end_id
        chunks = []
        sizes: list[int] = []
        for first in range(0, len(documents), _DOCUMENTS_PER_CALL):
            encoded = tokenizer.encode(documents[first : first + _DOCUMENTS_PER_CALL])
            wrapped = [[tokenizer.start_id, *ids, tokenizer.end_id] for ids in encoded]
            chunks.append(np.fromiter(itertools.chain.from_iterable(wrapped), np.int32))
            sizes += map(len, wrapped)
        self.tokens = np.concatenate(chunks)

        bounds = [0, len(self.tokens)] if pack else [0, *itertools.accumulate(sizes)]
        # A row's first token is only ever context, so a row of one token is left out.
        spans = [
            (start, min(row_length, end - start))
            for first, end in itertools.pairwise(bounds)
            for start in range(first, end - 1, row_length)
        ]
        self._starts, self._lengths = np.array(spans).T

    def __len__(self) -> int:
        return len(self._starts)

    def rows(self, indices: Int[np.ndarray, " rows"]) -> Batch:
        columns, lengths = np.arange(self.row_length), self._lengths[indices].astype(np.int32)
        tokens = self.tokens.take(self._starts[indices, None] + columns, mode="clip")
        tokens[columns >= lengths[:, None]] = self._end_id
        return Batch(tokens, lengths, np.arange(len(indices), dtype=np.int32))

    def batch(self, seed: int, step: int, size: int) -> Batch:
        """Depends on nothing but its arguments, so a run resumes with no state from here."""
        places = (divmod(place, len(self)) for place in range(step * size, (step + 1) * size))
        return self.rows(np.array([_shuffled(len(self), seed, epoch)[i] for epoch, i in places]))
