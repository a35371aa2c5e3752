"""Predicts the masks in texts of any length, which share a few compiled shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.families.masked.network import Denoiser
from ssd_jax.nn.padding import packed_rows
from ssd_jax.protocols import NO_TOKEN

_HEAD_ROWS = 32  # hidden states that get their logits at once
_LONGEST = 128  # tokens that a text is cut to, if the model needn't see a whole row


class Reader(NamedTuple):
    network: Denoiser
    padding: int | None  # the token that filled out a text's last block in training

    @property
    def word_table(self) -> Float[np.ndarray, "vocab width"]:
        return np.asarray(self.network.word_table[...], np.float32)

    def __call__(
        self, rows: Sequence[Sequence[int]], places: Sequence[Sequence[int]]
    ) -> list[Float[np.ndarray, "_places vocab"]]:
        cut = [self._cut(row, own) for row, own in zip(rows, places, strict=True)]
        found = []
        for indices, tokens, members in packed_rows([row for row, _ in cut]):
            hidden = np.asarray(_hidden(self.network, tokens, members), np.float32)
            found += [hidden[members[n]][cut[index][1]] for n, index in enumerate(indices)]
        wanted = np.concatenate(found)
        chunks = np.pad(wanted, ((0, -len(wanted) % _HEAD_ROWS), (0, 0)))
        chunks = chunks.reshape(-1, _HEAD_ROWS, wanted.shape[1])
        log_probs = np.concatenate([_log_probs(self.network, each) for each in chunks])
        return np.split(log_probs, np.cumsum([len(each) for each in found]))[:-1]

    def _cut(self, row: Sequence[int], places: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The part of a row that the places can see, and where they are in it."""
        network, size = self.network, self.network.block_size
        window = network.model.max_length
        if self.padding is None and network.has_one_block:
            window = min(window, _LONGEST)
        first = max(min(min(places) - window // 2, len(row) - window), 0)
        stop = min(((max(places) - first) // size + 1) * size, window)
        tokens = np.array(row[first : first + stop], np.int32)
        tokens[tokens == NO_TOKEN] = network.mask_id
        if self.padding is not None:
            tokens = np.pad(tokens, (0, stop - len(tokens)), constant_values=self.padding)
        return tokens, np.subtract(places, first)


@jax.jit
def _hidden(
    network: Denoiser, tokens: Int[Array, " length"], members: Bool[Array, "texts length"]
) -> Float[Array, "length width"]:
    positions = ((jnp.cumsum(members, axis=1) - 1) * members).sum(axis=0)
    blocks = positions // network.block_size
    mask = members[members.argmax(axis=0)] & (blocks[:, None] >= blocks[None, :])
    return network.transformer(network.embed(tokens), positions, mask)[0]


@jax.jit
def _log_probs(network: Denoiser, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
    return jax.nn.log_softmax(network.logits(hidden))
