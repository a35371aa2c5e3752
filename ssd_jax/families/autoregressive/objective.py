"""The cross-entropy of each token, given those before it."""

import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from ssd_jax._config import Config
from ssd_jax.families.base import Total
from ssd_jax.nn.text_models import CausalLM
from ssd_jax.nn.weights import Weights, weights_of, with_weights


class NextTokenObjective:
    def __init__(self, config: Config, vocab_size: int) -> None:
        self._build = lambda key: CausalLM(config.model, vocab_size, nnx.Rngs(key))
        self.template = nnx.eval_shape(lambda: self._build(0))

    def init(self, key: PRNGKeyArray) -> Weights:
        return weights_of(self._build(key))

    def loss(
        self,
        weights: Weights,
        tokens: Int[Array, " row"],
        length: Int[Array, ""],
        key: PRNGKeyArray,
        training: bool,
    ) -> dict[str, Total]:
        logits = with_weights(self.template, weights)(tokens[:-1], key if training else None)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])
        counted = (jnp.arange(1, len(tokens)) < length).astype(jnp.float32)
        return {"loss": Total(losses @ counted, counted.sum())}
