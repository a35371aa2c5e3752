"""Each token's next-token loss, for rows of any length, in a few compiled shapes."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.family import Model
from ssd_jax.nn.padding import padded_batches
from ssd_jax.nn.precision import in_full_precision
from ssd_jax.nn.windows import context_start
from ssd_jax.protocols import NextTokenModel

_HEAD_ROWS = 128  # hidden states that get their logits at once


class Window(NamedTuple):
    """The slice start:stop of the row with index `row`, scored from `first_scored` on."""

    row: int
    start: int
    first_scored: int
    stop: int


class ScoredWindow(NamedTuple):
    window: Window
    losses: Float[np.ndarray, " scored"]  # in nats
    entropies: Float[np.ndarray, " scored"]
    hidden: Float[np.ndarray, "length width"]  # of the tokens from `window.start` on


def encode_after_prompts(
    tokenizer: Tokenizer, prompts: Sequence[str], texts: Sequence[str]
) -> Iterator[tuple[list[int], int]]:
    """Yields each prompt and text as one row, from its start token, and where the text begins."""
    wholes = [tokenizer.conventions.trimmed(x + y) for x, y in zip(prompts, texts, strict=True)]
    alone = tokenizer.encode(list(map(tokenizer.trimmed, prompts)))
    for prompt, whole in zip(alone, tokenizer.encode(wholes), strict=True):
        rows = tokenizer.opened(prompt), tokenizer.opened(whole)
        yield rows[1], max(len(os.path.commonprefix(rows)), 1)  # type: ignore[type-var]


def strided_windows(row: int, first: int, length: int, window: int) -> Iterator[Window]:
    """Scores a row from index `first` on, with the contexts that next-token sampling has."""
    while first < length:
        start = context_start(first, window)
        yield Window(row, start, first, stop := min(start + window, length))
        first = stop


def losses_after(
    model: Model, contexts: Sequence[Sequence[int]], texts: Sequence[Sequence[int]]
) -> list[Float[np.ndarray, "2 _tokens"]]:
    """Each text's token losses, and the entropies: the losses that the network expected."""
    rows = [[*context, *text] for context, text in zip(contexts, texts, strict=True)]
    found, firsts = [np.zeros((2, len(row))) for row in rows], list(map(len, contexts))
    for (row, _, first, stop), losses, entropies, _ in score_rows(model, rows, firsts):
        found[row][:, first:stop] = losses, entropies
    return [each[:, first:] for each, first in zip(found, firsts, strict=True)]


def score_rows(
    model: Model,
    rows: Sequence[Sequence[int]],
    firsts: Sequence[int],
    advance: Callable[[float], None] | None = None,
) -> Iterator[ScoredWindow]:
    """Scores each row from its index in `firsts`. `advance` gets each batch's share of the work."""
    network, longest = model.family.next_token_model(model), model.config.model.max_length
    windows = [
        each
        for index, row in enumerate(rows)
        for each in strided_windows(index, firsts[index], len(row), longest)
    ]
    pieces = [rows[each.row][each.start : each.stop] for each in windows]
    for indices, tokens, _ in padded_batches(pieces, longest):
        if model.tokenizer.window_token is not None:
            tokens[:, 0] = model.tokenizer.window_token
        batch = [windows[index] for index in indices]
        hidden = np.asarray(_hidden(network, tokens), np.float32)
        places = [
            (place, column - start)
            for place, (_, start, first, stop) in enumerate(batch)
            for column in range(first, stop)
        ]
        counts = np.cumsum([each.stop - each.first_scored for each in batch])
        losses, entropies, _ = (
            np.split(each, counts[:-1]) for each in _losses_at(network, hidden, tokens, places)
        )
        yield from map(ScoredWindow, batch, losses, entropies, hidden)
        if advance:
            advance(len(indices) / len(windows))


def score_ends(
    model: Model,
    rows: Sequence[Sequence[int]],
    counts: Sequence[int],
    advance: Callable[[float], None],
) -> list[tuple[float, bool]]:
    """The log-probability of each row's last `counts` tokens, and whether greedy text has them.

    The last token is never read, so a row may be one token longer than the window.
    """
    network, found = model.family.next_token_model(model), [(0.0, True)] * len(rows)
    inputs = [row[:-1] for row in rows]
    for indices, tokens, _ in padded_batches(inputs, model.config.model.max_length):
        hidden = np.asarray(_hidden(network, tokens), np.float32)
        tokens, places = np.pad(tokens, ((0, 0), (0, 1))), []
        for place, index in enumerate(indices):
            tokens[place, (last := len(inputs[index]))] = rows[index][-1]
            places += [(place, column) for column in range(last - counts[index] + 1, last + 1)]
        bounds = np.cumsum([counts[index] for index in indices])[:-1]
        scores = np.split(_losses_at(network, hidden, tokens, places), bounds, axis=1)
        for index, (losses, _, is_best) in zip(indices, scores, strict=True):
            found[index] = -float(losses.sum()), bool(is_best.all())
        advance(len(indices) / len(rows))
    return found


def _losses_at(
    network: NextTokenModel,
    hidden: Float[np.ndarray, "batch length width"],
    tokens: Int[np.ndarray, "batch columns"],
    places: Sequence[tuple[int, int]],
) -> Float[np.ndarray, "3 places"]:
    """The losses at `places` only, since the output head is a third of GPT-2's cost."""
    filled = [*places, *list(places[:1]) * (-len(places) % _HEAD_ROWS)]
    chunks = np.array(filled).reshape(-1, _HEAD_ROWS, 2).transpose(0, 2, 1)
    losses = [
        _losses(network, hidden[rows, columns - 1], tokens[rows, columns])
        for rows, columns in chunks
    ]
    return np.concatenate(losses, axis=1, dtype=float)[:, : len(places)]


@jax.jit
@in_full_precision
def _hidden(
    network: NextTokenModel, tokens: Int[Array, "batch length"]
) -> Float[Array, "batch length width"]:
    return jax.vmap(network.encode_causally)(tokens)[0]


@jax.jit
@in_full_precision
def _losses(
    network: NextTokenModel,
    hidden: Float[Array, "n width"],
    targets: Int[Array, " n"],
) -> Float[Array, "3 n"]:
    """Each target's loss, the entropy there, and whether it is the best token."""
    log_probs = jax.nn.log_softmax(network.logits(hidden))
    own = jnp.take_along_axis(log_probs, targets[:, None], axis=1)[:, 0]
    entropies = -(jnp.exp(log_probs) * log_probs).sum(axis=1)
    return jnp.stack([-own, entropies, log_probs.argmax(axis=1) == targets])
