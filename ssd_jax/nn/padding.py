"""Rounds sizes up, so that inputs of any size share a few compiled shapes."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

_TOKENS_PER_BATCH = 512
_LONGEST_PACK = 256  # attention's cost grows with its square
_TOKENS_PER_TEXT = 8  # a pack has room for a text for every so many tokens


def bucket(size: int) -> int:
    """Rounds `size` up to a power of two."""
    return 1 << (size - 1).bit_length()


def close_bucket(size: int) -> int:
    """Rounds `size` up to at least 32, in finer steps than `bucket`, to waste less padding."""
    return max(size + -size % max(bucket(size) // 16, 8), 32)


def padded_batches(
    rows: Sequence[Sequence[int]], window: int
) -> Iterator[tuple[list[int], Int[np.ndarray, "batch length"], Bool[np.ndarray, "batch length"]]]:
    """Batches rows of similar length. Yields their indices, tokens and mask of real tokens."""
    groups: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        spacing = max(bucket(len(row)) // 8, 16)
        groups.setdefault(min(len(row) + -len(row) % spacing, window), []).append(index)
    for length, members in groups.items():
        size = max(_TOKENS_PER_BATCH // length, 1)
        for first in range(0, len(members), size):
            indices = members[first : first + size]
            tokens, present = np.zeros((size, length), np.int32), np.zeros((size, length), bool)
            for place, index in enumerate(indices):
                tokens[place, : len(rows[index])] = rows[index]
                present[place, : len(rows[index])] = True
            yield indices, tokens, present


def packed_rows(
    rows: Sequence[np.ndarray],
) -> Iterator[tuple[list[int], Int[np.ndarray, " length *rest"], Bool[np.ndarray, "texts length"]]]:
    """Joins rows end to end. Yields their indices, the pack, and which positions each row has."""
    packs: list[list[int]] = []
    used = _LONGEST_PACK
    for index, row in enumerate(rows):
        if used + (size := max(len(row), _TOKENS_PER_TEXT)) > _LONGEST_PACK:
            packs.append([])
            used = 0
        packs[-1].append(index)
        used += size
    for indices in packs:
        sizes = [len(rows[index]) for index in indices]
        length = bucket(max(np.maximum(sizes, _TOKENS_PER_TEXT).sum().item(), 32))
        joined = np.concatenate([rows[index] for index in indices])
        pack = np.zeros((length, *joined.shape[1:]), joined.dtype)
        pack[: len(joined)] = joined
        owners = np.repeat([*range(len(sizes)), -1], [*sizes, length - len(joined)])
        yield indices, pack, owners == np.arange(length // _TOKENS_PER_TEXT)[:, None]
