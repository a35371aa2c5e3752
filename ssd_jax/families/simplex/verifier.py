"""Sampling from the next-token head, with drafts from the denoiser in the same network call."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.simplex.drafter import TOKENS_SEEN
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.guidance.projection import GumbelProjection, TokenPrediction
from ssd_jax.nn import masks
from ssd_jax.nn.attention import Cache, write_cache
from ssd_jax.nn.few_positions import FEW_POSITIONS, for_few_positions
from ssd_jax.nn.precision import in_full_precision
from ssd_jax.nn.transformer import Transformer
from ssd_jax.protocols import Context, Step

_SHORT_PROMPT = 8  # prompts up to this length are encoded without the rest of the padding
_SHORTLIST = 1024  # tokens that a draft chooses from, so that it needn't read a large word table


class Verdicts(NamedTuple):
    """One call's results. A place is the last token written, or a drafted token after it."""

    hidden: Float[Array, "*batch places width"]
    logits: Float[Array, "*batch places vocab"]  # of the token that follows each place
    blocks: Float[Array, "*batch blocks block width"]  # of pure noise, after every `block`th place


class VerifyingSampler(struct.PyTreeNode):
    """With a `draft_length` of 0, this is plain next-token decoding."""

    network: Denoiser
    narrow_transformer: Transformer | None  # the network's, made faster for a few positions
    pure_noise: Float[Array, " width"]
    projection: GumbelProjection
    draft_length: int = struct.field(pytree_node=False)
    block_size = steps = 1
    caches_context = True

    @classmethod
    def create(cls, network: Denoiser, settings: SampleConfig) -> Self:
        length = settings.draft_length if settings.verify else 0
        narrow, projection = (
            for_few_positions(network.transformer),
            GumbelProjection.create(settings),
        )
        return cls(network, narrow, network.pure_noise(), projection, length)

    @property
    def window(self) -> int:
        return self.network.model.max_length

    def begin(self, context: Context) -> tuple[Cache, Verdicts]:
        capacity = context.tokens.shape[1]

        def encode(size: int) -> tuple[Cache, Array, Array]:
            tokens, lengths = context.tokens[:, :size], context.lengths
            clean, blocks, cache = jax.vmap(self._encode, axis_name="rows")(
                None, tokens, 0 * lengths, lengths[:, None]
            )
            room = ((0, 0), (0, 0), (0, capacity + self.draft_length - size), (0, 0))
            last = clean[jnp.arange(len(lengths)), lengths - 1]
            return jax.tree.map(lambda x: jnp.pad(x, room), cache), last[:, None], blocks

        short = functools.partial(encode, min(_SHORT_PROMPT, capacity))
        is_short = context.lengths.max() <= _SHORT_PROMPT
        cache, last, blocks = jax.lax.cond(is_short, short, functools.partial(encode, capacity))
        return cache, self._verdicts(last, blocks)

    def verify(
        self, cache: Cache, tokens: Int[Array, "batch places"], cached: Int[Array, " batch"]
    ) -> tuple[Cache, Verdicts]:
        # A block for each length that may be accepted would cost far more than it gains.
        after = jnp.arange(0, tokens.shape[1], self.network.diffusion.block_size)
        starts = cached[:, None] + 1 + after[None, :]
        clean, blocks, new = jax.vmap(self._encode, axis_name="rows")(cache, tokens, cached, starts)
        cache = jax.vmap(write_cache)(cache, new, cached)
        return cache, self._verdicts(clean, blocks)

    @in_full_precision
    def _verdicts(
        self,
        clean: Float[Array, "batch places width"],
        blocks: Float[Array, "batch blocks block width"],
    ) -> Verdicts:
        logits_of = self.network.logits_among(slice(None))
        return Verdicts(clean, jax.vmap(jax.vmap(logits_of))(clean), blocks)

    @in_full_precision
    def _encode(
        self,
        cache: Cache | None,
        tokens: Int[Array, " length"],
        cached: Int[Array, ""],
        starts: Int[Array, " starts"],
    ) -> tuple[Float[Array, "length width"], Float[Array, "blocks block width"], Cache]:
        """One pass over clean tokens that follow the cache, and over pure noise at `starts`."""
        network, length, size = self.network, len(tokens), self.network.diffusion.block_size
        starts = starts if self.draft_length else starts[:0]
        noisy = (starts[:, None] + jnp.arange(size)[None, :]).ravel()
        positions = jnp.minimum(jnp.hstack([cached + jnp.arange(length), noisy]), self.window - 1)
        x = jnp.vstack([network.word_table[tokens], jnp.tile(self.pure_noise, (len(noisy), 1))])
        block_mask = masks.blocks_after_context(starts - cached, size, length)
        mask = jnp.vstack([masks.causal(len(x))[:length], block_mask])
        if cache is not None:
            cache_mask = masks.prefixes(jnp.full(len(x), cached), cache[0].keys.shape[1])
            mask = jnp.hstack([cache_mask, mask])
        is_few = len(x) * jax.lax.axis_size("rows") <= FEW_POSITIONS
        transformer = (is_few and self.narrow_transformer) or network.transformer
        hidden, new = transformer(
            x, positions, mask, cache, adapted=network.adapted(length, len(noisy))
        )
        blocks = hidden[length:].reshape(len(starts), size, hidden.shape[1])
        return hidden[:length], blocks, jax.tree.map(lambda part: part[:, :length], new)

    def predict(self, verdicts: Verdicts, place: Int[Array, ""], step: Step) -> TokenPrediction:
        logits = jax.lax.dynamic_slice_in_dim(verdicts.logits, place, 1, axis=1)
        return TokenPrediction(logits, jnp.float32(1), self.projection, step.keys[:, None])

    def draft(
        self,
        verdicts: Verdicts,
        accepted: Int[Array, " batch"],
        texts: Context,
        keys: Key[Array, "batch draft"],
    ) -> Int[Array, "batch draft"]:
        columns = texts.lengths[:, None] + jnp.arange(-TOKENS_SEEN, 0)[None, :]
        recent = jnp.take_along_axis(texts.tokens, jnp.maximum(columns, 0), axis=1)
        return jax.vmap(self._draft)(verdicts, accepted, recent, keys)

    def _draft(
        self,
        verdicts: Verdicts,
        accepted: Int[Array, ""],
        recent: Int[Array, " seen"],
        keys: Key[Array, " draft"],
    ) -> Int[Array, " draft"]:
        network = self.network
        index, lag = jnp.divmod(accepted, network.diffusion.block_size)
        block, verified = verdicts.blocks[index], verdicts.hidden[accepted]
        plan = network.drafter.plan(block, verified, lag, self.draft_length)
        among = self._shortlist(verdicts.logits, block)
        logits_of = network.logits_among(among)
        # With the noise that the head will use, like distributions give the same token.
        noise = jax.vmap(self.projection.noise, (0, None))(keys, network.vocab_size)[:, among]

        def add_token(before: Array, place: tuple[Array, ...]) -> tuple[Array, Array]:
            guess, known, own_noise = place
            hidden = network.drafter(guess, known, network.word_table[before])
            choice = self.projection.pick(logits_of(hidden), own_noise)
            token = jnp.arange(network.vocab_size)[among][choice]
            return jnp.append(before[1:], token), token

        return jax.lax.scan(add_token, recent, (*plan, noise))[1]

    def _shortlist(
        self, logits: Float[Array, "places vocab"], block: Float[Array, "block width"]
    ) -> Int[Array, " shortlist"] | slice:
        """The tokens that the head or the denoiser finds likeliest anywhere near the draft."""
        if self.network.vocab_size <= 2 * _SHORTLIST:
            return slice(None)
        nearby = jax.nn.log_softmax(jnp.vstack([logits, self.network.logits(block)]))
        return jax.lax.top_k(nearby.max(axis=0), _SHORTLIST)[1]
