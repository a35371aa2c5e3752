"""The decoder that writes by next-token probabilities, with or without drafts.

A token's random key depends only on the token's number. A draft is accepted for as long as it
equals what the network chooses with those keys, so drafts change the speed and never the text.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.guidance.projection import GumbelProjection, TokenPrediction
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.precision import in_full_precision
from ssd_jax.nn.windows import context_start
from ssd_jax.protocols import NO_TOKEN, Context, Drafts, NextTokenModel, Step
from ssd_jax.sampling import watching
from ssd_jax.sampling.decoders.classifier_free import ClassifierFree
from ssd_jax.sampling.loop import Decoder, Guided, Limits, Rows, fold, only_if


class Pass(NamedTuple):
    """What one network call gave. A place is the last token written, or a drafted one after it."""

    cache: Cache
    logits: Float[Array, "*batch places vocab"]  # of the token that follows each place
    notes: Any  # what `Drafts` makes the next draft from


class State(NamedTuple):
    passes: tuple[Pass, ...]  # one for each of classifier-free guidance's contexts
    draft: Int[Array, "batch draft"]  # which they have read


class NextToken(struct.PyTreeNode):
    network: NextTokenModel
    projection: GumbelProjection
    drafts: Drafts | None = None
    draft_length: int = struct.field(pytree_node=False, default=0)
    classifier_free: ClassifierFree = ClassifierFree()
    name: str = struct.field(pytree_node=False, default="next_token")  # or "verified"

    block_size = steps = 1
    caches_context = True

    def window_start(self, length: int, longest: int) -> int:
        """The window moves as it does in scoring."""
        return context_start(length, longest + 1)

    def begin(self, context: Context) -> State:
        contexts = self.classifier_free.contexts(context)
        no_draft = jnp.full((len(context.lengths), self.draft_length), NO_TOKEN)
        return State(tuple(jax.vmap(self._encode)(*each) for each in contexts), no_draft)

    def advance(
        self, state: State, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[State, Rows, Guided]:
        """One round: accept what stands of the draft, write one token more, and read the next."""
        after, guided = self._accept(state, rows, guided, limits)
        counts = after.lengths - rows.lengths
        if limits.watcher is not None:
            self._show(state.draft, rows, after, limits)
        after = after.replace(blocks=rows.blocks + (counts > 0), calls=rows.calls + (counts > 0))

        def read_next(state: State) -> State:
            draft = self._draft(state, after, counts, limits)
            contexts = self.classifier_free.contexts(after.context)
            pairs = zip(state.passes, contexts, strict=True)
            read = jax.vmap(self._extend)
            return State(tuple(read(each.cache, *context, draft) for each, context in pairs), draft)

        return only_if(after.goes_on.any(), read_next, state), after, guided

    @in_full_precision
    def _encode(self, tokens: Int[Array, " capacity"], length: Int[Array, ""]) -> Pass:
        """A row's first pass. It has no draft, so all its places are the last token's."""
        places = jnp.full(self.draft_length + 1, length - 1)
        if self.drafts:
            hidden, cache, notes = self.drafts.read(None, tokens, jnp.int32(0), places)
        else:
            (hidden, cache), notes = self.network.encode_causally(tokens), None
            hidden = hidden[places]
        room = (0, 0), (0, self.draft_length), (0, 0)
        cache = jax.tree.map(lambda x: jnp.pad(x, room), cache)
        return Pass(cache, self.network.logits(hidden), notes)

    @in_full_precision
    def _extend(
        self,
        cache: Cache,
        context: Int[Array, " capacity"],
        length: Int[Array, ""],
        draft: Int[Array, " draft"],
    ) -> Pass:
        """A row's pass over its last token and its draft."""
        cached = jnp.maximum(length - 1, 0)
        unread = jnp.append(context[cached], draft)
        if self.drafts:
            hidden, cache, notes = self.drafts.read(cache, unread, cached, jnp.arange(len(unread)))
        else:
            (hidden, cache), notes = self.network.extend(cache, unread, cached), None
        return Pass(cache, self.network.logits(hidden), notes)

    def _accept(
        self, state: State, rows: Rows, guided: Guided, limits: Limits
    ) -> tuple[Rows, Guided]:
        keys, expected = rows.keys(limits), _padded(state.draft)

        def write_token(before: tuple[Array, Bool[Array, " batch"], Rows, tuple]) -> tuple:
            place, is_writing, rows, states = before
            own_keys = fold(keys, rows.written)
            step = Step(jnp.int32(0), own_keys, rows.context, rows.written, is_writing)
            others = jnp.float32(1), self.projection, own_keys[:, None]
            prediction = self.classifier_free.mix(
                [TokenPrediction(x.logits[:, place, None], *others) for x in state.passes]
            )
            prediction, now = guided._replace(states=states).apply(prediction, step)
            tokens = prediction.choose().tokens
            after = rows.append(tokens, is_writing, limits)
            is_accepted = is_writing & (tokens[:, 0] == expected[:, place]) & after.is_due
            return place + 1, is_accepted, after, now.advance(rows, tokens, after).states

        first = jnp.int32(0), rows.is_due, rows, guided.states
        if self.draft_length:
            *_, rows, states = jax.lax.while_loop(lambda x: x[1].any(), write_token, first)
        else:
            *_, rows, states = write_token(first)
        return rows, guided._replace(states=states)

    def _draft(
        self, state: State, rows: Rows, counts: Int[Array, " batch"], limits: Limits
    ) -> Int[Array, "batch draft"]:
        """A row that wrote nothing keeps its draft, so that waiting for others changes nothing."""
        if not self.drafts:
            return state.draft
        numbers = rows.written[:, None] + jnp.arange(self.draft_length)[None, :]
        keys = jax.vmap(fold, (None, 1), 1)(rows.keys(limits), numbers)
        _, logits, notes = state.passes[0]
        guess = jax.vmap(self.drafts.guess, (0, 0, 0, 0, 0, None))
        draft = guess(
            notes, logits, jnp.maximum(counts - 1, 0), rows.context, keys, self.projection
        )
        return jnp.where(counts[:, None] > 0, draft, state.draft)

    def _show(
        self, draft: Int[Array, "batch draft"], before: Rows, after: Rows, limits: Limits
    ) -> None:
        places = before.lengths[:, None] + jnp.arange(self.draft_length + 1)[None, :]
        new = jnp.take_along_axis(after.tokens, places, axis=1, mode="clip")
        new = jnp.where(places < after.lengths[:, None], new, NO_TOKEN)
        frames = jnp.stack([_padded(draft), new], axis=1)
        watching.show(limits, before, jnp.int32(0), frames, after.lengths > before.lengths)


def draft_length_of(decoder: Decoder) -> int:
    return decoder.draft_length if isinstance(decoder, NextToken) else 0


def _padded(draft: Int[Array, "batch draft"]) -> Int[Array, "batch draft+1"]:
    return jnp.pad(draft, ((0, 0), (0, 1)), constant_values=NO_TOKEN)
