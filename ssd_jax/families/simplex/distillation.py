"""Teaches the drafter to predict what the next-token head predicts: two losses, and its samples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from optax.losses import kl_divergence_with_log_targets

from ssd_jax.families.simplex.blocks import NoisedBlocks
from ssd_jax.families.simplex.drafter import TRAINED_LENGTH, tokens_before
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.guidance.projection import Projection
from ssd_jax.nn.attention import Cache
from ssd_jax.protocols import WeightedSum

_KL_WEIGHT = 0.3
_HEAD_SHARE = 0.8  # of the joint projection's target; the rest is the true token
_SURVIVAL = 0.75  # about the chance that a drafted token is accepted, and so that the next counts


def own_sample(
    network: Denoiser,
    tokens: Int[Array, " window"],
    length: Int[Array, ""],
    projection: Projection,
    key: PRNGKeyArray,
) -> Int[Array, " window"]:
    """Keeps up to a quarter of a text as a prompt, and has the head write the rest."""
    network, keys = jax.lax.stop_gradient(network), jax.random.split(key, len(tokens))
    kept = jax.random.randint(keys[0], (), 1, length // 4 + 2)

    def write(before: tuple[Array, Cache], place: Int[Array, ""]) -> tuple:
        text, cache = before
        hidden, cache = network.extend(cache, text[place - 1][None], place - 1)
        drawn = projection(network.logits(hidden)[0], keys[place]).tokens
        token = jnp.where((kept <= place) & (place < length), drawn, text[place])
        return (text.at[place].set(token), cache), None

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(network.encode_causally, tokens)[1])
    return jax.lax.scan(write, (tokens, empty), jnp.arange(1, len(tokens)))[0][0]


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
    It reaches other weights only through `block`.
    `clean` has the row's causal states, `block` those of pure noise after `tokens[first:start]`.
    """
    frozen, clean = jax.lax.stop_gradient((network, clean))
    reached = _SURVIVAL ** np.arange(TRAINED_LENGTH, dtype=np.float32)

    def of_draft(lag: Int[Array, ""]) -> WeightedSum:
        places = start + lag + 1 + jnp.arange(TRAINED_LENGTH)
        before = frozen.word_table[tokens_before(tokens, places, first)]
        known = network.drafter.places_of_draft(block, clean[start + lag - 1], lag, TRAINED_LENGTH)
        drafted = frozen.logits(network.drafter(known, before)[0])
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


class JointLosses(NamedTuple):
    trained: Float[Array, "blocks block"]  # the cross-entropy of the target, which is a mixture
    of_truth: Float[Array, "blocks block"]  # that of the true token
    of_error: Float[Array, "blocks block"]  # least when the expected error is the true one's mean


def joint_losses(
    network: Denoiser,
    tokens: Int[Array, " window"],
    clean: Float[Array, "context width"],
    hidden: Float[Array, "blocks block width"],
    blocks: NoisedBlocks,
) -> JointLosses:
    """The joint projection's losses at each position, given the true tokens before it.

    The head's distribution teaches more than one token does. It is the wrong target for a gap,
    since the head doesn't see what follows, and for a model whose head is frozen.
    """
    frozen, clean = jax.lax.stop_gradient((network, clean))
    size, share = hidden.shape[1], _HEAD_SHARE * (not network.model.freezes_head)

    def of_block(inputs: tuple[Array, NoisedBlocks]) -> JointLosses:
        states, block = inputs
        numbers, settled = block.starts + jnp.arange(size), block.t == 0
        text = jax.lax.dynamic_update_slice(tokens, block.targets, [block.starts])
        before = network.word_table[tokens_before(text, numbers, block.firsts)]
        places = network.drafter.places_of_block(states, settled)
        corrected, log_error = network.drafter(places, before)
        log_q = jax.nn.log_softmax(network.logits(corrected))
        log_p = jax.nn.log_softmax(frozen.logits(clean[numbers - 1]))

        is_gap = jax.lax.cummax(settled.astype(int), reverse=True) > 0
        is_taught = block.in_text & ~is_gap
        of_truth = -jnp.take_along_axis(log_q, block.targets[:, None], axis=1)[:, 0]
        of_head = -(jnp.exp(log_p) * log_q).sum(axis=1)
        error = jax.lax.stop_gradient(kl_divergence_with_log_targets(log_q, log_p))
        of_error = is_taught * (jnp.exp(log_error) - error * log_error)
        return JointLosses(of_truth + share * is_taught * (of_head - of_truth), of_truth, of_error)

    inputs = hidden, blocks
    if network.is_sparse:  # a block at a time, so that a row's logits are never all held
        return jax.lax.map(jax.checkpoint(of_block), inputs)
    return jax.vmap(of_block)(inputs)
