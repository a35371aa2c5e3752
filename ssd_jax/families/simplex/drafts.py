"""Drafts from the denoiser, made in the same network call that verifies the last draft."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

from ssd_jax.families.simplex.drafter import Places, tokens_before
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.guidance.projection import GumbelProjection
from ssd_jax.nn.attention import Cache
from ssd_jax.protocols import Context

_SHORTLIST = 1024  # tokens that a draft chooses from, so that it needn't read a large word table


class Notes(NamedTuple):
    hidden: Float[Array, "*batch places width"]
    blocks: Float[Array, "*batch blocks block width"]  # of pure noise, after every `block`th place


class DiffusionDrafts(struct.PyTreeNode):
    network: Denoiser
    pure_noise: Float[Array, " width"]

    def read(
        self,
        cache: Cache | None,
        tokens: Int[Array, " length"],
        cached: Int[Array, ""],
        places: Int[Array, " places"],
    ) -> tuple[Float[Array, "places width"], Cache, Notes]:
        size = self.network.diffusion.block_size
        # A block for each length that may be accepted would cost far more than it gains.
        starts = places[::size] + 1
        noise = jnp.tile(self.pure_noise, (len(starts), size, 1))
        clean, blocks, cache = self.network.read_with_blocks(cache, tokens, cached, starts, noise)
        return clean[places], cache, Notes(clean[places], blocks)

    def guess(
        self,
        notes: Notes,
        logits: Float[Array, "places vocab"],
        accepted: Int[Array, ""],
        text: Context,
        keys: Key[Array, " draft"],
        projection: GumbelProjection,
    ) -> Int[Array, " draft"]:
        network = self.network
        index, lag = jnp.divmod(accepted, network.diffusion.block_size)
        block = notes.blocks[index]
        places = network.drafter.places_of_draft(block, notes.hidden[accepted], lag, len(keys))
        among = self._shortlist(logits, block)
        rows = network.output_rows[among]
        # With the noise that the head will use, like distributions give the same token.
        noise = jax.vmap(projection.noise, (0, None))(keys, network.vocab_size)[:, among]

        def add_token(before: Array, place: tuple[Places, Array]) -> tuple[Array, Array]:
            own, own_noise = place
            hidden, _ = network.drafter(own, network.word_table[before])
            choice = projection.pick(network.head.among(hidden[None], rows, among)[0], own_noise)
            token = jnp.arange(network.vocab_size)[among][choice]
            return jnp.append(before[1:], token), token

        recent = tokens_before(text.tokens, text.lengths[None])[0]
        return jax.lax.scan(add_token, recent, (places, noise))[1]

    def _shortlist(
        self, logits: Float[Array, "places vocab"], block: Float[Array, "block width"]
    ) -> Int[Array, " shortlist"] | slice:
        """The tokens that the head or the denoiser finds likeliest anywhere near the draft."""
        if self.network.vocab_size <= 2 * _SHORTLIST:
            return slice(None)
        nearby = jax.nn.log_softmax(jnp.vstack([logits, self.network.logits(block)]))
        return jax.lax.top_k(nearby.max(axis=0), _SHORTLIST)[1]
