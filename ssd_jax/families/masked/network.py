"""The denoiser of masked diffusion. Its blocks lie on a fixed grid from position 0.

A clean block sees itself and the blocks before it. A noisy block sees itself and the clean blocks
before it. MDLM is the case of one block that is the whole row.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import Config, ModelConfig
from ssd_jax.nn import masks
from ssd_jax.nn.attention import Cache, Wanted
from ssd_jax.nn.heads import MaskedLMHead, OutputHead
from ssd_jax.nn.layers import table
from ssd_jax.nn.transformer import EVERY_POSITION, Transformer


class _LinearHead(OutputHead):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.bias = nnx.Param(jnp.zeros(vocab_size))

    @property
    def offsets(self) -> Float[Array, " vocab"]:
        return self.bias[...]


class Denoiser(nnx.Module):
    """The mask is one more id than the tokenizer has. It is read, and never predicted."""

    def __init__(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.model = model = config.model
        self.mask_id, self.block_size = vocab_size, config.masked.block_size or model.max_length
        self.word_table, self.mask_row = table(model, vocab_size, rngs), table(model, 1, rngs)
        self.transformer = Transformer(model, rngs)
        if not model.tied_output:
            self.output_table = table(model, vocab_size, rngs)
        is_linear = model.output_head == "linear"
        self.head = (
            _LinearHead(model, vocab_size) if is_linear else MaskedLMHead(model, vocab_size, rngs)
        )

    @property
    def has_one_block(self) -> bool:
        return self.block_size == self.model.max_length

    @property
    def output_rows(self) -> Float[Array, "vocab width"]:
        return (self.word_table if self.model.tied_output else self.output_table)[...]

    def embed(self, tokens: Int[Array, " length"]) -> Float[Array, "length width"]:
        words = jnp.take(self.word_table[...], tokens, axis=0, mode="clip")
        return jnp.where((tokens == self.mask_id)[:, None], self.mask_row[...], words)

    def logits(self, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
        return self.head(hidden, self.output_rows)

    def encode(self, tokens: Int[Array, " length"]) -> Cache:
        """The keys and values of clean tokens. Only those of whole blocks are right."""
        places = jnp.arange(len(tokens))
        blocks = places // self.block_size
        return self.transformer(self.embed(tokens), places, blocks[:, None] >= blocks[None, :])[1]

    def read_block(
        self,
        cache: Cache | None,
        block: Int[Array, " block"],
        start: Int[Array, ""] | int,
        wanted: Wanted = EVERY_POSITION,
    ) -> tuple[Float[Array, "wanted width"], Cache]:
        """Reads one block, clean or noisy, after the first `start` tokens of the cache."""
        size, capacity = len(block), cache[0].keys.shape[1] if cache else 0
        mask = masks.blocks_after_context(jnp.array([start]), size, capacity)
        positions = start + jnp.arange(size)
        return self.transformer(self.embed(block), positions, mask, cache, wanted=wanted)

    def __call__(
        self,
        clean: Int[Array, " length"],
        noisy: Int[Array, " length"],
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "length width"]:
        """The hidden states of every noisy block of a row, in one pass."""
        before = len(clean) - self.block_size  # no block comes after the last clean one
        positions = jnp.append(jnp.arange(before), jnp.arange(len(noisy)))
        is_clean = jnp.arange(len(positions)) < before
        queries, keys = positions[:, None] // self.block_size, positions[None] // self.block_size
        is_own = (keys == queries) & (is_clean[:, None] == is_clean[None])
        mask = is_own | (is_clean[None] & (keys < queries))
        embedded = self.embed(jnp.append(clean[:before], noisy))
        wanted = slice(before, None)
        return self.transformer(embedded, positions, mask, None, dropout_key, wanted)[0]
