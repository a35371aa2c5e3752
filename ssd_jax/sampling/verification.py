"""The loop of a `DraftingSampler`: each network call verifies one draft and prepares the next.

A token's random key depends only on the token's number. A draft is accepted for as long as it
equals what the network chooses with those keys, so drafts change the speed and never the text.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key

from ssd_jax.nn.windows import context_start, stride_of
from ssd_jax.protocols import NOT_FINITE, Context, ContextCache, DraftingSampler, Guidance, Step
from ssd_jax.sampling import watching
from ssd_jax.sampling.loop import Limits, Rows, Written, advanced, fold, guided, row_keys, spans
from ssd_jax.sampling.watching import NO_TOKEN
from ssd_jax.utils import backend


class _Texts(NamedTuple):
    tokens: Int[Array, "batch room"]  # each context, then what has been written after it
    lengths: Int[Array, " batch"]
    starts: Int[Array, " batch"]  # of the window, and so of the cache
    ended: Bool[Array, " batch"]
    guidance_states: tuple[Any, ...]


class _Progress(NamedTuple):
    texts: _Texts
    cache: ContextCache  # of all the window's tokens but the last
    draft: Int[Array, "batch draft"]
    calls: Int[Array, " batch"]


def verify_rows(
    most_tokens: int,
    sampler: DraftingSampler,
    guidance: tuple[Guidance, ...],
    limits: Limits,
    rows: Rows,
) -> Written:
    """Does what `sample_rows` does, with each row advancing by as many tokens as it accepts."""
    writer, (given, lengths) = _Writer(sampler, guidance, limits, rows), rows.context
    zeros = jnp.zeros_like(lengths)
    # A slice that ran past the end would be moved back, so the last window needs room too.
    spare = max(sampler.draft_length + 1, stride_of(sampler.window))
    room = jnp.pad(given, ((0, 0), (0, most_tokens + spare)))
    texts = _Texts(room, lengths, zeros, lengths == 0, rows.guidance_states)

    def unfinished(state: tuple[_Texts, Array]) -> Bool[Array, ""]:
        texts, _ = state
        return ~texts.ended.all()

    texts, calls = jax.lax.while_loop(unfinished, writer.window, (texts, zeros))
    return Written(spans(texts.tokens, lengths, most_tokens), calls, texts.guidance_states)


class _Writer:
    def __init__(
        self, sampler: DraftingSampler, guidance: tuple[Guidance, ...], limits: Limits, rows: Rows
    ) -> None:
        self.sampler, self.guidance, self.limits, self.rows = sampler, guidance, limits, rows
        self.keys = row_keys(limits, rows)

    def window(self, before: tuple[_Texts, Array]) -> tuple[_Texts, Int[Array, " batch"]]:
        """Encodes each row's window, and writes until every row has ended or has filled it."""
        texts, calls = before
        texts = texts._replace(starts=context_start(texts.lengths, self.sampler.window))
        tokens, lengths = self._context(texts)
        cache, verdicts = self.sampler.begin(Context(tokens, lengths * ~texts.ended))
        no_draft = jnp.full((len(calls), self.sampler.draft_length), NO_TOKEN)
        first = self._advance(_Progress(texts, cache, no_draft, calls), verdicts)
        last = jax.lax.while_loop(lambda x: self._can_write(x.texts).any(), self._round, first)
        return last.texts, last.calls

    def _round(self, before: _Progress) -> _Progress:
        texts = before.texts
        unread = jnp.hstack([spans(texts.tokens, texts.lengths - 1, 1), before.draft])
        cached = jnp.maximum(texts.lengths - texts.starts - 1, 0)
        cache, verdicts = self.sampler.verify(before.cache, unread, cached)
        return self._advance(before._replace(cache=cache), verdicts)

    def _advance(self, before: _Progress, verdicts: Any) -> _Progress:
        """Writes the accepted part of each draft and one token more, and drafts what follows."""
        took_part = self._can_write(before.texts)
        expected = jnp.pad(before.draft, ((0, 0), (0, 1)), constant_values=NO_TOKEN)
        at_once = backend.platform() == "gpu" and not self.guidance  # a loop would stall it
        accept = self._accept_at_once if at_once else self._accept_in_turn
        texts = accept(before.texts, verdicts, expected)
        counts = texts.lengths - before.texts.lengths
        if self.limits.watcher is not None:
            self._show(before, texts, counts)

        draft = before.draft
        if length := self.sampler.draft_length:
            numbers = self._written(texts)[:, None] + jnp.arange(length)[None, :]
            keys = jax.vmap(fold, (None, 1), 1)(self.keys, numbers)
            accepted, so_far = jnp.maximum(counts - 1, 0), Context(texts.tokens, texts.lengths)
            draft = self.sampler.draft(verdicts, accepted, so_far, keys)
        return _Progress(texts, before.cache, draft, before.calls + took_part)

    def _accept_in_turn(
        self, texts: _Texts, verdicts: Any, expected: Int[Array, "batch places"]
    ) -> _Texts:
        def write(state: tuple[Array, _Texts, Array]) -> tuple[Array, _Texts, Array]:
            place, texts, is_writing = state
            texts, tokens = self._write_token(texts, verdicts, place, is_writing)
            is_accepted = is_writing & (tokens == expected[:, place])
            return place + 1, texts, is_accepted & self._can_write(texts)

        start = jnp.int32(0), texts, self._can_write(texts)
        return jax.lax.while_loop(lambda state: state[2].any(), write, start)[1]

    def _accept_at_once(
        self, texts: _Texts, verdicts: Any, expected: Int[Array, "batch places"]
    ) -> _Texts:
        """Chooses at every place as if the draft before it stood, and keeps what does stand."""
        put = jax.vmap(jax.lax.dynamic_update_slice)
        drafted, is_writing = put(texts.tokens, expected, (texts.lengths,)), self._can_write(texts)

        def at(place: Int[Array, ""]) -> tuple[Array, Array, Array]:
            before = texts._replace(tokens=drafted, lengths=texts.lengths + place)
            after, tokens = self._write_token(before, verdicts, place, is_writing)
            return tokens, after.ended, (tokens == expected[:, place]) & self._can_write(after)

        tokens, ended, goes_on = jax.vmap(at, out_axes=1)(jnp.arange(expected.shape[1]))
        last = goes_on.argmin(axis=1)
        return texts._replace(
            tokens=put(texts.tokens, tokens, (texts.lengths,)),
            lengths=texts.lengths + (last + 1) * is_writing,
            ended=ended[jnp.arange(len(last)), last],
        )

    def _write_token(
        self, texts: _Texts, verdicts: Any, place: Int[Array, ""], is_writing: Bool[Array, " batch"]
    ) -> tuple[_Texts, Int[Array, " batch"]]:
        written = self._written(texts)
        keys: Key[Array, " batch"] = fold(self.keys, written)
        step = Step(jnp.int32(0), keys, self._context(texts), written, is_writing)
        prediction = self.sampler.predict(verdicts, place, step)
        prediction, states = guided(prediction, step, self.guidance, texts.guidance_states)
        chosen, counts = prediction.choose().tokens, is_writing.astype(jnp.int32)

        tokens = chosen[:, 0]
        is_last = jnp.isin(tokens, self.limits.stop_tokens) | (written + 1 >= self.rows.pause_at)
        return texts._replace(
            tokens=texts.tokens.at[jnp.arange(len(tokens)), texts.lengths].set(tokens),
            lengths=texts.lengths + counts,
            ended=texts.ended | (is_writing & (is_last | (tokens == NOT_FINITE))),
            guidance_states=advanced(self.guidance, states, written, chosen, counts),
        ), tokens

    def _written(self, texts: _Texts) -> Int[Array, " batch"]:
        return self.rows.tokens_written + texts.lengths - self.rows.context.lengths

    def _context(self, texts: _Texts) -> Context:
        capacity = self.rows.context.tokens.shape[1]
        tokens = self.limits.window(texts.tokens, texts.starts, capacity)
        return Context(tokens, texts.lengths - texts.starts)

    def _can_write(self, texts: _Texts) -> Bool[Array, " batch"]:
        return ~texts.ended & (texts.lengths - texts.starts < self.sampler.window)

    def _show(self, before: _Progress, texts: _Texts, counts: Int[Array, " batch"]) -> None:
        rows, size = self.rows, self.sampler.draft_length + 1
        new = spans(texts.tokens, before.texts.lengths, size)
        new = jnp.where(jnp.arange(size)[None, :] < counts[:, None], new, NO_TOKEN)
        place = rows.prompt_index, rows.sample_index, rows.blocks_written + before.calls
        watching.show_round(self.limits.watcher, *place, before.draft, new)
