"""The host's side of the loop: it packs texts into a few compiled shapes, and moves windows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int

from ssd_jax import parallel
from ssd_jax.nn.attention import KeyValues
from ssd_jax.nn.padding import bucket, close_bucket
from ssd_jax.protocols import NO_TOKEN, NOT_FINITE, Codec, Context, Continuation, Guidance
from ssd_jax.sampling.loop import Decoder, Limits, Rows, decode
from ssd_jax.sampling.watching import Watcher, watched_by
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.rows import rows_at_once, update_rows

_SMALLEST_CACHE, _SHORTEST_PROMPT = 64, 8
_LEAST_BUSY = 0.75  # the share of a batch's rows at which the host refills it
_COLUMNS = 8  # the fields of `Rows` that have one number for each row


def _write_in_order(writer: "Writer", wanted: Sequence[Continuation]) -> Iterator[Continuation]:
    """Writes the continuations, and yields each as soon as those before it are finished too."""
    waiting = [_Row.begin(writer.codec, each) for each in wanted]
    by_length = sorted(waiting, key=lambda row: len(row.window))  # to waste little on padding
    while by_length:
        batch = Batch(writer, by_length[: writer.batch_size])
        del by_length[: writer.batch_size]
        while not batch.is_finished:
            # With no cache, a new row would pay for the padding of the oldest one's context.
            refills = bool(by_length) and writer.decoder.caches_context
            # Slow rows come out as they end, unless they must keep in step.
            returns_early = (refills or bool(writer.guidance)) and not writer.align_every
            batch.write(writer.align_every, least_busy=_LEAST_BUSY * returns_early)
            batch.refill(by_length if refills else [])
            while waiting and waiting[0].text.is_finished:
                yield waiting.pop(0).text


class Writer(NamedTuple):
    """All that turns prompts into tokens, for one request."""

    codec: Codec
    decoder: Decoder
    guidance: tuple[Guidance, ...]
    guidance_states: tuple[Any, ...]  # for each guidance, its first state for every prompt
    seed: int
    batch_size: int  # of every batch, including any padding
    align_every: int | None = None  # in tokens: rows wait for each other at its multiples
    watcher: Watcher | None = None
    inspect: Callable[[tuple[Any, ...]], None] = lambda _: None  # a finished batch's states
    write: Callable[["Writer", Sequence[Continuation]], Iterator[Continuation]] = _write_in_order
    check: Callable[[Continuation], None] = lambda _: None  # may cut a text short and finish it
    check_every: int | None = None  # in tokens: rows pause at its multiples, to be checked


@dataclasses.dataclass
class _Row:
    text: Continuation
    window: list[int]  # the tokens that the network sees
    blocks: int = 0
    is_encoded: bool = False  # whether the decoder's state is up to date with the window

    @classmethod
    def begin(cls, codec: Codec, text: Continuation) -> "_Row":
        return cls(text, list(codec.context(text)))


class _Arguments(struct.PyTreeNode):
    """The decoder and the guidance, flattened once, since that takes as long as a small call."""

    leaves: list[Any]
    structure: Any = struct.field(pytree_node=False)
    # JAX finds two structures equal if their dataclasses differ only in type. Their hashes differ.
    types: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, writer: Writer) -> "_Arguments":
        leaves, structure = jax.tree.flatten((writer.decoder, writer.guidance))
        return cls(leaves, structure, hash(structure))

    def unflattened(self) -> tuple[Decoder, tuple[Guidance, ...]]:
        return jax.tree.unflatten(self.structure, self.leaves)


class _Table(struct.PyTreeNode):
    """`Rows` as one array, which moves between the host and a device in one transfer."""

    numbers: Int[ArrayLike, "batch columns"]
    capacity: int = struct.field(pytree_node=False)
    used: int = struct.field(pytree_node=False, default=0)  # by the contexts to encode

    @property
    def rows(self) -> Rows:
        numbers: Any = self.numbers
        *columns, stopped = numbers[:, :_COLUMNS].T
        return Rows(numbers[:, _COLUMNS:], *columns, stopped > 0, self.capacity)  # type: ignore[call-arg]


def _begin(arguments: _Arguments, start: tuple[_Table, Bool[Array, " batch"], Any]) -> Any:
    """Encodes the contexts of the new rows. With no earlier state, all are new."""
    (decoder, _), (table, is_new, state) = arguments.unflattened(), start
    context, count = table.rows.context, rows_at_once(len(is_new), table.used)

    def begin(context: Context, _: Any = None) -> Any:
        return _begin_unpadded(decoder, context, table.used)

    return begin(context) if state is None else update_rows(begin, context, state, is_new, count)


def _begin_unpadded(decoder: Decoder, context: Context, used: int) -> Any:
    """Encodes only the `used` tokens, and pads their keys and values to the cache's capacity."""
    if not (room := context.tokens.shape[1] - used):
        return decoder.begin(context)

    def padded(part: Any) -> Any:
        if not isinstance(part, KeyValues):
            return part
        return KeyValues(*(jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, room), (0, 0)]) for x in part))

    state = decoder.begin(context._replace(tokens=context.tokens[:, :used]))
    state = jax.tree.map(padded, state, is_leaf=lambda part: isinstance(part, KeyValues))
    wanted = jax.eval_shape(decoder.begin, context)
    is_whole = jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, wanted)
    return state if is_whole else decoder.begin(context)  # a user's cache may be of any kind


def _decode(arguments: _Arguments, limits: Limits, start: tuple[_Table, Any, Any]) -> Any:
    (decoder, guidance), table = arguments.unflattened(), start[0]
    rows, *states = decode(decoder, guidance, limits, (table.rows, *start[1:]))
    tokens, *columns = jax.tree.leaves(rows)
    return table.replace(numbers=jnp.column_stack([*columns, tokens])), *states


_mapped = functools.cache(parallel.map_rows)


class Batch:
    """Rows that are written together. The decoder's state stays on the devices between calls."""

    def __init__(self, writer: Writer, rows: Sequence[_Row | Continuation]) -> None:
        self._writer, self._capacity = writer, 0
        self._arguments = _Arguments.of(writer)
        self._rows = [x if isinstance(x, _Row) else _Row.begin(writer.codec, x) for x in rows]
        self._state, self._guidance_states = None, self._first_guidance_states()

    @property
    def texts(self) -> list[Continuation]:
        return [row.text for row in self._rows]

    @property
    def is_finished(self) -> bool:
        return all(row.text.is_finished for row in self._rows)

    def write(
        self,
        tokens: int | Sequence[int] | None = None,
        steps: tuple[int, int] | None = None,
        least_busy: float = 0.0,
    ) -> None:
        """Writes so many more tokens of each row, or takes only some `steps` of the next block.

        With `least_busy`, it returns as soon as no more than that share of the rows is writing.
        """
        writer, decoder = self._writer, self._writer.decoder
        more = writer.codec.max_new_tokens if tokens is None else tokens
        pauses = np.add([len(row.text.tokens) for row in self._rows], more).tolist()
        while any(is_due := [self._is_due(*x) for x in zip(self._rows, pauses, strict=True)]):
            sooner = pauses
            if every := writer.check_every:
                checks = [(len(row.text.tokens) // every + 1) * every for row in self._rows]
                sooner = list(map(min, pauses, checks))
            self._call(is_due, sooner, steps or (0, decoder.steps), least_busy)
            if steps or least_busy:
                break
        if self.is_finished:
            writer.inspect(self._guidance_states)

    def refill(self, queue: list[_Row]) -> None:
        """Moves rows from the front of `queue` into the places of those that have finished."""
        is_new = np.zeros(self._writer.batch_size, bool)
        for index, row in enumerate(self._rows):
            if queue and row.text.is_finished:
                self._rows[index], is_new[index] = queue.pop(0), True
        if is_new.any() and self._writer.guidance:
            both = self._first_guidance_states(), self._guidance_states
            self._guidance_states = parallel.select_rows(is_new, *both)

    def take(self, parents: Sequence[int | None]) -> None:
        """Gives each row the text and the state of its parent, or leaves it idle if it has none.

        A row keeps its own random keys, so the copies of one parent go different ways.
        """
        rows = []
        for own, parent in zip(self._rows, parents, strict=True):
            other = own if parent is None else self._rows[parent]
            text = other.text.copy(sample=own.text.sample, calls=0, is_finished=parent is None)
            rows.append(dataclasses.replace(other, text=text, window=list(other.window)))
        self._rows = rows
        sources = np.arange(self._writer.batch_size)
        sources[: len(rows)] = [n if parent is None else parent for n, parent in enumerate(parents)]
        if (sources != np.arange(len(sources))).any():
            both = parallel.take_rows((self._state, self._guidance_states), sources)
            self._state, self._guidance_states = both

    def _first_guidance_states(self) -> tuple[Any, ...]:
        prompts = np.resize([row.text.prompt for row in self._rows], self._writer.batch_size)
        return parallel.split_rows(jax.tree.map(lambda x: x[prompts], self._writer.guidance_states))

    @staticmethod
    def _is_due(row: _Row, pause: int) -> bool:
        return not row.text.is_finished and len(row.text.tokens) < pause

    def _call(
        self, is_due: list[bool], pauses: list[int], steps: tuple[int, int], least_busy: float
    ) -> None:
        writer, codec = self._writer, self._writer.codec
        self._encode(is_due, pauses)
        table = self._table(pauses)
        # With no stop token the array keeps its shape, so that the same program serves.
        stops = np.array(codec.stop_tokens or [NO_TOKEN], np.int32)
        with watched_by(writer.watcher, self.texts) as watcher:
            numbers = np.uint32(writer.seed), np.int32(codec.max_new_tokens), stops, np.array(steps)
            shared = self._arguments, Limits(*numbers, watcher, np.float32(least_busy))
            start = parallel.split_rows(table), self._state, self._guidance_states
            after, self._state, self._guidance_states = _mapped(_decode, True)(shared, start)
            rows, after = table.rows, parallel.join_rows(after).rows
        for index in np.flatnonzero(is_due):
            row, first, last = self._rows[index], rows.lengths[index], after.lengths[index]
            row.text.calls, row.blocks = (
                row.text.calls + int(after.calls[index]),
                after.blocks[index],
            )
            self._append(row, after.tokens[index, first:last].tolist())
            if steps[1] < writer.decoder.steps:
                block = after.tokens[index, last : last + writer.decoder.block_size]
                block = block[: codec.max_new_tokens - after.written[index]]
                row.text.unsettled = _finite(block[block != NO_TOKEN].tolist())

    def _encode(self, is_due: list[bool], pauses: list[int]) -> None:
        """Begins the due rows whose windows are new, or have moved."""
        due = [row for row, each in zip(self._rows, is_due, strict=True) if each]
        if max(len(row.window) for row in due) > self._capacity:
            self._capacity, self._state = self._capacity_for(due), None
            for row in self._rows:
                row.is_encoded = False
        is_new = [x and not row.is_encoded for row, x in zip(self._rows, is_due, strict=True)]
        if not any(is_new):
            return
        table, size = self._table(pauses), self._writer.batch_size
        longest = table.rows.lengths[np.flatnonzero(is_new)].max().item()
        used = min(
            bucket(max(longest, _SHORTEST_PROMPT, self._writer.decoder.block_size)), self._capacity
        )
        keeps = any(row.is_encoded and not row.text.is_finished for row in self._rows)
        own = parallel.split_rows(
            (table.replace(used=used), np.pad(is_new, (0, size - len(is_new))))
        )
        start = *own, self._state if keeps else None
        self._state = _mapped(_begin)((self._arguments,), start)
        for row in due:
            row.is_encoded = True

    def _capacity_for(self, rows: Sequence[_Row]) -> int:
        """Padding costs a cache little, so it is made for the whole text at once."""
        codec, decoder = self._writer.codec, self._writer.decoder
        longest = max(len(row.window) for row in rows)
        if not decoder.caches_context:
            return min(close_bucket(longest), codec.longest_context)
        more = (codec.max_new_tokens - 1) // decoder.block_size * decoder.block_size
        return min(max(bucket(longest + more), _SMALLEST_CACHE), codec.longest_context)

    def _table(self, pauses: list[int]) -> _Table:
        size, room = self._writer.batch_size, self._capacity + self._writer.decoder.block_size
        numbers = np.zeros((size, _COLUMNS + room), np.int32)
        numbers[:, [0, _COLUMNS - 1]] = 1  # a row that only fills out the batch has stopped
        for row, pause, own in zip(self._rows, pauses, numbers, strict=False):
            text, seen = row.text, row.window[: self._capacity]
            place = text.prompt, text.sample, len(text.tokens), row.blocks
            stopped = text.is_finished or not row.is_encoded
            own[: _COLUMNS + len(seen)] = len(seen), *place, 0, pause, stopped, *seen
        if (opening := self._writer.codec.window_token) is not None:
            numbers[:, _COLUMNS] = opening
        return _Table(numbers, self._capacity)

    def _append(self, row: _Row, tokens: list[int]) -> None:
        """Keeps a call's tokens, and sets the window to go on from."""
        text, codec = row.text, self._writer.codec
        stops = bool(_finite(tokens)) and tokens[-1] in codec.stop_tokens
        text.ended, text.unsettled, text.scores = stops and codec.next_document is None, [], {}
        text.tokens += tokens[:-1] if text.ended else tokens
        text.is_finished = text.ended or len(text.tokens) >= codec.max_new_tokens
        self._writer.check(text)
        row.window = list(codec.next_document or ()) if stops else row.window + tokens
        row.is_encoded &= not stops and len(row.window) <= self._capacity
        del row.window[: self._writer.decoder.window_start(len(row.window), codec.longest_context)]


def _finite(tokens: list[int]) -> list[int]:
    if NOT_FINITE in tokens:
        raise InputError(
            "The logits are not finite. A guide's weight is too large, or its gradient is "
            "infinite (as that of log is at 0), or the model's weights are damaged."
        )
    return tokens
