"""The cross-entropy of each token, given those before it."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.losses import custom_loss
from ssd_jax.nn.cross_entropy import cross_entropy
from ssd_jax.nn.text_models import CausalLM
from ssd_jax.protocols import Example, LossInputs, WeightedSum


class NextTokenObjective:
    keeps_pairs_apart = True

    def __init__(self, config: Config) -> None:
        self.custom_loss = custom_loss(config)

    def loss(
        self, network: CausalLM, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        tokens, length, loss_mask = example.tokens, example.length, example.loss_mask
        packed = () if example.positions is None else (example.positions[:-1],)
        hidden, _ = network.encode_causally(tokens[:-1], key if training else None, *packed)
        table = network.output_rows
        losses = cross_entropy(hidden, table, jnp.zeros(len(table)), tokens[1:], network.config)
        if self.custom_loss:
            time = jnp.zeros_like(losses)
            losses = self.custom_loss(LossInputs(losses, network.logits(hidden), tokens[1:], time))
        counted = ((jnp.arange(len(tokens)) < length) & loss_mask)[1:].astype(jnp.float32)
        return {"loss": WeightedSum(losses @ counted, counted.sum())}
