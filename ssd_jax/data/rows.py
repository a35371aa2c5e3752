"""Cuts tokenized documents into rows, and draws batches of rows."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int, Integer

from ssd_jax.data.cache import Documents
from ssd_jax.protocols import Example


class Batch(NamedTuple):
    examples: Example  # each field has a leading axis of rows
    numbers: Int[ArrayLike, "*rows"]  # a row's place in the whole batch, which seeds its noise


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> Int[np.ndarray, " size"]:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Dataset:
    """Rows of at most `row_length` tokens. A longer document takes several, or is `cut`."""

    def __init__(
        self,
        documents: Documents,
        row_length: int,
        pack: bool,
        cut: bool = False,
        labels: Integer[np.ndarray, "rows labels"] | None = None,
    ) -> None:
        self._labels = labels
        self.tokens, self.row_length = documents.tokens, row_length
        self._bounds = np.concatenate([[0], documents.ends[-1:] if pack else documents.ends])
        # A row's first token is only ever context, so a row of one token is left out.
        row_counts = (np.diff(self._bounds) + (row_length - 2)) // row_length
        row_counts = np.minimum(row_counts, 1) if cut else row_counts
        self._first_rows = np.concatenate([[0], row_counts.cumsum()])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def draw(self, seed: int, step: int, size: int) -> Int[np.ndarray, " size"]:
        """Returns a step's row indices. It is stateless, so a resumed run draws the same."""
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(self))
        orders = ((_shuffled(len(self), seed, int(each)), each) for each in np.unique(epochs))
        return np.concatenate([order[places[epochs == epoch]] for order, epoch in orders])

    def spans(
        self, indices: Int[np.ndarray, " rows"]
    ) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Returns each row's offset in `tokens` and its length, without reading a token."""
        owners = np.searchsorted(self._first_rows, indices, side="right") - 1
        starts = self._bounds[owners] + (indices - self._first_rows[owners]) * self.row_length
        return starts, np.minimum(self._bounds[owners + 1] - starts, self.row_length)

    def token_count(self, indices: Int[np.ndarray, " rows"]) -> int:
        return int(self.spans(indices)[1].sum())

    def rows(
        self,
        indices: Int[np.ndarray, " rows"],
        part: slice = slice(None),
        seed: tuple[int, ...] | None = None,
    ) -> Batch:
        """Returns the batch of these rows, or the `part` of it that one host needs.

        Training gives a `seed`, for a dataset that varies its rows.
        """
        (starts, lengths), columns = self.spans(indices[part]), np.arange(self.row_length)
        # Index -1 pads with the corpus's last token, which is an end token.
        places = np.where(columns < lengths[:, None], starts[:, None] + columns, -1)
        tokens, numbers = self.tokens[places].astype(np.int32), np.arange(len(indices))[part]
        labels = None if self._labels is None else self._labels[indices[part]].astype(np.int32)
        fields: Any = tokens, lengths.astype(np.int32), np.ones(tokens.shape, bool), labels
        return Batch(Example(*fields), numbers.astype(np.int32))
