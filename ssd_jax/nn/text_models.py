"""The Transformer with each head that pretrained models come with. Each takes one sequence."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn import masks
from ssd_jax.nn.attention import Cache, write_cache
from ssd_jax.nn.heads import ClassifierHead, MaskedLMHead
from ssd_jax.nn.layers import project, table
from ssd_jax.nn.transformer import EVERY_POSITION, Transformer


class _TextModel(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.word_table = table(config, vocab_size, rngs)
        self.transformer = Transformer(config, rngs)

    def encode(
        self,
        embeddings: Float[Array, "length width"],
        present: Bool[Array, " length"],
        wanted: slice = EVERY_POSITION,
    ) -> Float[Array, "wanted width"]:
        """Encodes bidirectionally. Padding may lie anywhere: it is masked and has no position."""
        positions = jnp.maximum(jnp.cumsum(present) - 1, 0)
        mask = jnp.tile(present, (len(present), 1))
        return self.transformer(embeddings, positions, mask, wanted=wanted)[0]


class MaskedLM(_TextModel):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, vocab_size, rngs)
        self.head = MaskedLMHead(config, vocab_size, rngs)

    def __call__(
        self, tokens: Int[Array, " length"], present: Bool[Array, " length"]
    ) -> Float[Array, "length vocab"]:
        return self.head(self.encode(self.word_table[tokens], present), self.word_table[...])


class SequenceClassifier(_TextModel):
    def __init__(
        self, config: ModelConfig, vocab_size: int, labels: int, pooling: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, vocab_size, rngs)
        self.head = ClassifierHead(config, labels, pooling, rngs)

    def __call__(
        self, embeddings: Float[Array, "length width"], present: Bool[Array, " length"]
    ) -> Float[Array, " labels"]:
        """Returns the logits. It takes embeddings, so a position can be a mixture of tokens."""
        return self.head(self.encode(embeddings, present, slice(1))[0])


class CausalLM(_TextModel):
    """An autoregressive language model with tied embeddings. Padding goes on the right."""

    def __call__(
        self, tokens: Int[Array, " length"], dropout_key: PRNGKeyArray | None = None
    ) -> Float[Array, "length vocab"]:
        """Each position's logits for the next token."""
        return self.logits(self.encode_causally(tokens, dropout_key)[0])

    def encode_causally(
        self, tokens: Int[Array, " length"], dropout_key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "length width"], Cache]:
        positions, mask = jnp.arange(len(tokens)), masks.causal(len(tokens))
        return self.transformer(self.word_table[tokens], positions, mask, None, dropout_key)

    def extend(
        self, cache: Cache, token: Int[Array, ""], position: Int[Array, ""]
    ) -> tuple[Float[Array, " width"], Cache]:
        """Returns the hidden state of one more token at `position`, and the cache with it."""
        mask = masks.blocks_after_context(position[None], 1, cache[0].keys.shape[1])
        hidden, new = self.transformer(self.word_table[token][None], position[None], mask, cache)
        return hidden[0], write_cache(cache, new, position)

    def logits(self, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
        return project(hidden, self.word_table[...].T, self.config.dtype)
