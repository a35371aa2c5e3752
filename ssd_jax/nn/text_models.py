"""The Transformer with each head that pretrained models come with. Each takes one sequence."""

import abc

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn import masks
from ssd_jax.nn.attention import Cache, Wanted
from ssd_jax.nn.heads import ClassifierHead, MaskedLMHead
from ssd_jax.nn.layers import project, table
from ssd_jax.nn.transformer import EVERY_POSITION, Transformer


class _TextModel(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.word_table = table(config, vocab_size, rngs)
        self.transformer = Transformer(config, rngs)

    def encode(
        self, embeddings: Float[Array, "length width"], present: Bool[Array, " length"]
    ) -> Float[Array, "length width"]:
        """Encodes bidirectionally. Padding may lie anywhere: it is masked and has no position."""
        return self.encode_packed(embeddings, present[None])

    def encode_packed(
        self,
        embeddings: Float[Array, "length width"],
        members: Bool[Array, "texts length"],
        wanted: Wanted = EVERY_POSITION,
    ) -> Float[Array, "wanted width"]:
        """Encodes several texts in one sequence. Each sees only its own `members`."""
        positions = ((jnp.cumsum(members, axis=1) - 1) * members).sum(axis=0)
        mask = members[members.argmax(axis=0)]  # padding attends to the first text
        return self.transformer(embeddings, positions, mask, wanted=wanted)[0]


class MaskedLM(_TextModel):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, vocab_size, rngs)
        self.head = MaskedLMHead(config, vocab_size, rngs)

    def __call__(
        self, tokens: Int[Array, " length"], present: Bool[Array, " length"]
    ) -> Float[Array, "length vocab"]:
        return self.head(self.encode(self.word_table[tokens], present), self.word_table[...])


class TextEncoder(_TextModel):
    """Gives one vector for a text. It takes embeddings, so a position can be a mix of tokens."""

    output_size: int

    def __call__(
        self, embeddings: Float[Array, "length width"], present: Bool[Array, " length"]
    ) -> Float[Array, " outputs"]:
        return self.read_packed(embeddings, present[None])[0]

    @abc.abstractmethod
    def read_packed(
        self, embeddings: Float[Array, "length width"], members: Bool[Array, "texts length"]
    ) -> Float[Array, "texts outputs"]: ...


class SequenceClassifier(TextEncoder):
    def __init__(
        self, config: ModelConfig, vocab_size: int, labels: int, pooling: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, vocab_size, rngs)
        self.head, self.output_size = ClassifierHead(config, labels, pooling, rngs), labels

    def read_packed(
        self, embeddings: Float[Array, "length width"], members: Bool[Array, "texts length"]
    ) -> Float[Array, "texts labels"]:
        return jax.vmap(self.head)(self.encode_packed(embeddings, members, members.argmax(axis=1)))


class SentenceEncoder(TextEncoder):
    """Gives the mean of a text's hidden states, or its first token's, scaled to length 1."""

    def __init__(self, config: ModelConfig, vocab_size: int, pooling: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, vocab_size, rngs)
        self.pooling, self.output_size = pooling, config.width

    def read_packed(
        self, embeddings: Float[Array, "length width"], members: Bool[Array, "texts length"]
    ) -> Float[Array, "texts width"]:
        hidden = self.encode_packed(embeddings, members).astype(jnp.float32)
        pooled = members @ hidden if self.pooling == "mean" else hidden[members.argmax(axis=1)]
        return pooled * jax.lax.rsqrt((pooled**2).sum(axis=1, keepdims=True) + 1e-24)


class CausalLM(_TextModel):
    """An autoregressive language model. Padding goes on the right."""

    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, vocab_size, rngs)
        if not config.tied_output:
            self.output_table = table(config, vocab_size, rngs)

    @property
    def output_rows(self) -> Float[Array, "vocab width"]:
        return (self.word_table if self.config.tied_output else self.output_table)[...]

    def __call__(
        self, tokens: Int[Array, " length"], dropout_key: PRNGKeyArray | None = None
    ) -> Float[Array, "length vocab"]:
        """Each position's logits for the next token."""
        return self.logits(self.encode_causally(tokens, dropout_key)[0])

    def encode_causally(
        self,
        tokens: Int[Array, " length"],
        dropout_key: PRNGKeyArray | None = None,
        positions: Int[Array, " length"] | None = None,
    ) -> tuple[Float[Array, "length width"], Cache]:
        """`positions` are those of packed pairs."""
        positions, mask = masks.causal_layout(len(tokens), positions)
        return self.transformer(self.word_table[tokens], positions, mask, None, dropout_key)

    def extend(
        self, cache: Cache, tokens: Int[Array, " new"], start: Int[Array, ""]
    ) -> tuple[Float[Array, "new width"], Cache]:
        return self.transformer.extend(cache, self.word_table[tokens], start)

    def logits(self, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
        return project(hidden, self.output_rows.T, self.config.dtype)
