"""Lays out tokenized pairs in rows, with the loss on each response alone."""

from typing import Any

import numpy as np
from jaxtyping import Int, Integer

from ssd_jax.data.cache import Documents
from ssd_jax.data.rows import Batch, Dataset
from ssd_jax.protocols import Example


def fitted(tokens: Integer[np.ndarray, " n"], window: int) -> tuple[Integer[np.ndarray, " m"], int]:
    """Cuts a pair to the window, and returns it with the index of its response.

    The prompt loses its start until the pair fits or the prompt has half of the window. Then the
    response loses its end.
    """
    # A chat template may put start tokens in the prompt, and the end token may be one too.
    response = 1 + int(np.flatnonzero(tokens[:-1] == tokens[0])[-1])
    cut = max(min(len(tokens) - window, response - max(window // 2, 2)), 0)
    return np.append(tokens[0], tokens[1 + cut :])[:window], response - cut


class PairDataset(Dataset):
    """A row has one pair or, with `pack`, as many whole ones as fit.

    A share `dropout` of the pairs lose their prompts. With `keep_places` the prompt is blanked with
    start tokens, and otherwise the response moves up.
    """

    def __init__(
        self,
        documents: Documents,
        row_length: int,
        pack: bool,
        dropout: float = 0.0,
        keep_places: bool = False,
    ) -> None:
        self.tokens, self.row_length = documents.tokens, row_length
        self._dropout, self._keep_places = dropout, keep_places
        self._bounds = np.append(0, documents.ends)
        self._filled = np.append(0, np.minimum(np.diff(self._bounds), row_length).cumsum())
        self._first_pairs = np.arange(len(self._bounds))  # of each row, and then their count
        if pack:
            following = np.searchsorted(self._filled, self._filled + row_length, side="right") - 1
            firsts = [0]
            while firsts[-1] < len(documents.ends):
                firsts.append(following.item(firsts[-1]))
            self._first_pairs = np.array(firsts)

    def __len__(self) -> int:
        return len(self._first_pairs) - 1

    def token_count(self, indices: Int[np.ndarray, " rows"]) -> int:
        starts, stops = (self._filled[self._first_pairs[indices + n]] for n in (0, 1))
        return int(np.sum(stops - starts))

    def rows(
        self,
        indices: Int[np.ndarray, " rows"],
        part: slice = slice(None),
        seed: tuple[int, ...] | None = None,
    ) -> Batch:
        numbers = np.arange(len(indices), dtype=np.int32)[part]
        shape = len(numbers), self.row_length
        tokens, positions = np.full(shape, self.tokens[-1], np.int32), np.zeros(shape, np.int32)
        loss_mask, lengths = np.ones(shape, bool), np.zeros(len(numbers), np.int32)
        for row, (number, index) in enumerate(zip(numbers, indices[part], strict=True)):
            rng = np.random.default_rng([*seed, number, 1]) if seed and self._dropout else None
            for pair in range(self._first_pairs[index], self._first_pairs[index + 1]):
                own, response = self._pair(pair, rng is not None and rng.random() < self._dropout)
                at, lengths[row] = lengths[row], lengths[row] + len(own)
                tokens[row, at : lengths[row]] = own
                positions[row, at:] = np.arange(self.row_length - at)
                loss_mask[row, at : at + response] = False
        fields: Any = tokens, lengths, loss_mask, None, positions
        return Batch(Example(*fields), numbers)

    def _pair(self, index: int, drops: bool) -> tuple[Integer[np.ndarray, " n"], int]:
        whole = self.tokens[self._bounds[index] : self._bounds[index + 1]]
        tokens, response = fitted(whole, self.row_length)
        if not drops:
            return tokens, response
        # A response that was cut keeps its place too, or its padding would be taken for its end.
        blanks = response if self._keep_places or len(whole) > self.row_length else 2
        return np.append(np.full(blanks, tokens[0]), tokens[response:]), blanks
