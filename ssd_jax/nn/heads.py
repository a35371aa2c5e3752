"""Layers that turn hidden states into predictions."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.cross_entropy import cross_entropy
from ssd_jax.nn.layers import ACTIVATIONS, layer_norm, linear, project, times_rows


class OutputHead(nnx.Module):
    """A causal model's head. The word table is an argument, so a tied weight is stored once."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.config, self.vocab_size = config, vocab_size

    def __call__(
        self, hidden: Float[Array, "length width"], word_table: Float[Array, "vocab width"]
    ) -> Float[Array, "length vocab"]:
        return project(self.transform(hidden), word_table.T, self.config.dtype) + self.offsets[None]

    def among(
        self,
        hidden: Float[Array, "few width"],
        rows: Float[Array, "n width"],
        tokens: Int[Array, " n"] | slice = slice(None),
    ) -> Float[Array, "few n"]:
        """The logits of some `tokens`, given their `rows` of the table, for a few positions."""
        product = times_rows(self.transform(hidden), rows, self.config.dtype)
        return product + self.offsets[tokens][None]

    def losses(
        self,
        hidden: Float[Array, "length width"],
        word_table: Float[Array, "vocab width"],
        targets: Int[Array, " length"],
    ) -> Float[Array, " length"]:
        """Returns each target's cross-entropy, without holding a large vocabulary's logits."""
        hidden = self.transform(hidden)
        return cross_entropy(hidden, word_table, self.offsets, targets, self.config)

    @property
    def offsets(self) -> Float[Array, " vocab"]:
        return jnp.zeros(self.vocab_size)

    def transform(self, hidden: Float[Array, "length width"]) -> Float[Array, "length width"]:
        return hidden


class MaskedLMHead(OutputHead):
    """RoBERTa's head."""

    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, vocab_size)
        self.dense = linear(config, config.width, config.width, rngs)
        self.norm = layer_norm(config, rngs)
        self.bias = nnx.Param(jnp.zeros(vocab_size))

    @property
    def offsets(self) -> Float[Array, " vocab"]:
        return self.bias[...]

    def transform(self, hidden: Float[Array, "length width"]) -> Float[Array, "length width"]:
        return self.norm(ACTIVATIONS[self.config.activation](self.dense(hidden)))


class ClassifierHead(nnx.Module):
    """Reads the first token's state. `pooling` is tanh in BERT and RoBERTa, relu in DistilBERT."""

    def __init__(self, config: ModelConfig, labels: int, pooling: str, rngs: nnx.Rngs) -> None:
        self.pooling = pooling
        self.dense = linear(config, config.width, config.width, rngs)
        self.output = linear(config, config.width, labels, rngs)

    def __call__(self, first: Float[Array, " width"]) -> Float[Array, " labels"]:
        return self.output(ACTIVATIONS[self.pooling](self.dense(first))).astype(jnp.float32)
