"""Trains the drafter to predict what the next-token head predicts, and changes no other weight."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from optax.losses import kl_divergence_with_log_targets

from ssd_jax.families.simplex.drafter import TOKENS_SEEN, TRAINED_LENGTH
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.protocols import WeightedSum

_KL_WEIGHT = 0.3
_SURVIVAL = 0.75  # about the chance that a drafted token is accepted, and so that the next counts


def draft_loss(
    network: Denoiser,
    tokens: Int[Array, " window"],
    scored: Bool[Array, " window"],
    clean: Float[Array, "context width"],
    block: Float[Array, "block width"],
    first: Int[Array, ""],
    start: Int[Array, ""],
    key: PRNGKeyArray,
) -> WeightedSum:
    """The drafter's distance from the head, on drafts that follow the row's own tokens.

    The distance is the total variation, which rejections follow, plus some KL divergence.
    `clean` has the row's causal states, `block` those of pure noise after `tokens[first:start]`.
    """
    frozen, clean, block = jax.lax.stop_gradient((network, clean, block))
    reached = _SURVIVAL ** np.arange(TRAINED_LENGTH, dtype=np.float32)

    def of_draft(lag: Int[Array, ""]) -> WeightedSum:
        places = start + lag + 1 + jnp.arange(TRAINED_LENGTH)
        earlier = jnp.maximum(places[:, None] + jnp.arange(-TOKENS_SEEN, 0)[None, :], first)
        plan = network.drafter.plan(block, clean[start + lag - 1], lag, TRAINED_LENGTH)
        drafted = frozen.logits(network.drafter(*plan, frozen.word_table[tokens[earlier]]))
        head = frozen.logits(clean[places - 1])
        log_q, log_p = jax.nn.log_softmax(drafted), jax.nn.log_softmax(head)
        variation = jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(axis=1) / 2
        losses = variation + _KL_WEIGHT * kl_divergence_with_log_targets(log_q, log_p)
        weights = reached * scored.at[places].get(mode="fill", fill_value=False)
        return WeightedSum(losses @ weights, weights.sum())

    count = max(network.model.layers // 2, 1)  # which keeps them a few percent of a step's cost
    # Short lags are the commonest in sampling, since most drafts are cut short.
    marks = (jnp.arange(count) + jax.random.uniform(key)) / count
    lags = jnp.minimum((marks**2 * len(block)).astype(int), len(block) - 1)
    return jax.tree.map(jnp.sum, jax.vmap(of_draft)(lags))
