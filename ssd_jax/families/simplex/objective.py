"""SSD-LM's training loss: the cross-entropy of a noised block's clean tokens, and of next ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.losses import custom_loss
from ssd_jax.families.simplex.blocks import BlockDraws, NoisedBlocks
from ssd_jax.families.simplex.distillation import draft_loss, joint_losses, own_sample
from ssd_jax.families.simplex.network import Denoiser, Feedback
from ssd_jax.guidance.projection import Projection
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.layers import split_key
from ssd_jax.protocols import Example, LossInputs, WeightedSum

_BANDS = 5  # the loss is also reported for each fifth of the range of corruption
_DRAFT_WEIGHT = 0.1  # small, so that the drafter has little say in the clipping of gradients
_JOINT_WEIGHT = 3.0  # its draws are the text, so it counts for more than the separate guesses
_ERROR_WEIGHT = 0.5  # of the loss by which the joint projection learns its own expected error


class States(NamedTuple):
    """The hidden states of one row. Only a model with a next-token head has the last two."""

    blocks: Float[Array, "blocks block width"]
    clean: Float[Array, "context width"] | None = None
    pure_noise: Float[Array, "block width"] | None = None  # at the last block's start


class SimplexObjective:
    keeps_pairs_apart = True

    def __init__(self, config: Config, vocab_size: int) -> None:
        self.diffusion, self.custom_loss = config.diffusion, custom_loss(config)
        self.draws, self.is_head_frozen = BlockDraws(config, vocab_size), config.model.freezes_head
        self.levels, self.longest_context = self.draws.levels, self.draws.longest_context
        self._sample = config.sample

    def loss(
        self, network: Denoiser, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        tokens, length, packed = example.tokens, example.length, example.positions
        noise_key, dropout_key = jax.random.split(key)
        if self.diffusion.own_samples and training:
            projection, sample_key = Projection.create(self._sample), jax.random.fold_in(key, 3)
            tokens = own_sample(network, tokens, length, projection, sample_key)
        scored = (jnp.arange(len(tokens)) < length) & example.loss_mask
        if packed is None:
            possible_starts = jnp.clip(length - 1, 0, self.longest_context)
            blocks = self.draws.in_text(tokens, length, noise_key)
            in_blocks = example.loss_mask[self.draws.positions(blocks.starts)] & (blocks.t > 0)
        else:
            can_start = scored & (packed <= self.longest_context)
            possible_starts = can_start.sum()
            blocks = self.draws.in_responses(tokens, length, packed, can_start, noise_key)
            in_blocks = blocks.t > 0
        hidden, clean, pure = self.predict(
            network, tokens, blocks, dropout_key if training else None, packed
        )
        # Short and long rows give equally many blocks. This makes each start count the same.
        weight = jnp.full(len(hidden), possible_starts / self.longest_context)
        totals = self._denoising_losses(network, hidden, blocks, in_blocks, weight)
        if clean is None or pure is None:
            return totals

        start, first, draft_key = blocks.starts[-1], blocks.firsts[-1], jax.random.fold_in(key, 2)
        own = scored if packed is None else scored & (jnp.arange(len(packed)) - packed == first)
        draft = draft_loss(network, tokens, own, clean, pure, first, start, draft_key)
        draft_weight = 1 if self.diffusion.own_samples else _DRAFT_WEIGHT
        denoising, added = totals["loss"], draft_weight * _only_gradient(draft.sum)
        totals |= {"loss_denoising": denoising, "loss_draft": draft}
        if not (self.is_head_frozen and training):  # a frozen head's loss is only reported
            losses = jnp.where(scored[1:], network.losses(clean, tokens[1:]), 0)
            totals["loss_next_token"] = WeightedSum(losses.sum(), scored[1:].sum(dtype=jnp.float32))
            # The row's mean next-token loss counts as much as its mean denoising loss.
            text_length = length - 1 if packed is None else scored.sum()
            scale = weight @ (blocks.t > 0).mean(axis=1) / jnp.maximum(text_length, 1)
            if not self.is_head_frozen:
                added += self.diffusion.next_token_weight * scale * losses.sum()
        if self.diffusion.joint_projection:
            weights = (weight * ~blocks.is_uniform)[:, None] * in_blocks / in_blocks.shape[1]
            skipped = self.draws.surely_uniform(len(hidden))
            hidden, blocks, weights = jax.tree.map(lambda x: x[skipped:], (hidden, blocks, weights))
            joint = joint_losses(network, tokens, clean, hidden, blocks)
            in_text = weights * blocks.in_text
            totals["loss_joint"] = WeightedSum((joint.of_truth * in_text).sum(), in_text.sum())
            added += _JOINT_WEIGHT * (joint.trained * weights).sum()
            added += _ERROR_WEIGHT * _only_gradient((joint.of_error * weights).sum())
        return totals | {"loss": WeightedSum(denoising.sum + added, denoising.weight)}

    def _denoising_losses(
        self,
        network: Denoiser,
        hidden: Float[Array, "blocks block width"],
        blocks: NoisedBlocks,
        scored: Bool[Array, "blocks block"],
        weight: Float[Array, " blocks"],
    ) -> dict[str, WeightedSum]:
        losses = network.losses(hidden, blocks.targets)
        if self.custom_loss:
            time = jnp.asarray(self.levels.time)[blocks.t]
            inputs = losses, network.logits(hidden), blocks.targets, time
            flat = LossInputs(*(jax.lax.collapse(each, 0, 2) for each in inputs))
            losses = self.custom_loss(flat).reshape(losses.shape)
        losses, scored = jnp.where(scored, losses, 0).mean(-1), scored.mean(-1)

        totals = {"loss": WeightedSum(losses @ weight, scored @ weight)}
        corruption = jnp.asarray(self.levels.corruption)[blocks.t.max(axis=1)]
        bands = jnp.minimum((corruption * _BANDS).astype(int), _BANDS - 1)
        for band in range(_BANDS):
            name = f"loss_noise_{100 * band // _BANDS}_{100 * (band + 1) // _BANDS}"
            share = jnp.where(bands == band, weight, 0)
            totals[name] = WeightedSum(losses @ share, (scored * share).sum())
        return totals

    def predict(
        self,
        network: Denoiser,
        tokens: Int[Array, " row"],
        blocks: NoisedBlocks,
        dropout_key: PRNGKeyArray | None = None,
        packed: Int[Array, " row"] | None = None,
    ) -> States:
        """Returns the hidden states of all the blocks, which share one encoding of the row."""
        context_key, block_key = split_key(dropout_key, 2)
        has_head, clean, pure = self.diffusion.next_token_weight > 0, None, None
        context = tokens[: -1 if has_head or packed is not None else self.longest_context]
        positions = None if packed is None else packed[:-1]
        cache: Cache | None
        if has_head:
            clean, cache = network.encode_causally(context, context_key, positions)
        else:
            cache = network.prefill(context, context_key, positions)
        time = jnp.asarray(self.levels.time)[blocks.t]
        embedded = network.embed(blocks.noisy, time, network.mean_row())

        # One pass with no gradient serves both self-conditioning and the drafter. But with
        # own_samples the adapters serve only drafts, so there the drafter's block has a gradient.
        count, size = self.draws.most_fed_back(len(embedded)), len(embedded)
        noise = jnp.broadcast_to(network.pure_noise(), embedded[:1].shape)

        def with_noise(starts: Array, embedded: Array, is_wanted: bool) -> tuple[Array, Array]:
            if not is_wanted:
                return starts, embedded
            return jnp.append(starts, blocks.starts[-1]), jnp.vstack([embedded, noise])

        trains_noise = self.diffusion.own_samples
        starts, unfed = with_noise(
            blocks.starts[:count], embedded[:count], has_head and not trains_noise
        )
        if len(starts):
            frozen, frozen_cache, unfed = jax.lax.stop_gradient((network, cache, unfed))
            first, _ = frozen(context, frozen_cache, starts, unfed, None, packed)
            pure = first[-1] if has_head else None
        if count:
            fed = network.embed_feedback(_feedback(frozen, first[:count]))
            embedded = embedded.at[:count].add(
                jnp.where(blocks.fed_back[:count, None, None], fed, 0)
            )
        starts, embedded = with_noise(blocks.starts, embedded, trains_noise)
        hidden, _ = network(context, cache, starts, embedded, block_key, packed)
        return States(hidden[:size], clean, hidden[-1] if trains_noise else pure)


def _only_gradient(loss: Float[Array, ""]) -> Float[Array, ""]:
    """For a loss that says nothing of the text's quality, and so stays out of the total."""
    return loss - jax.lax.stop_gradient(loss)


def _feedback(network: Denoiser, hidden: Float[Array, "blocks block width"]) -> Feedback:
    if network.is_sparse:  # a block at a time, so that a row's logits are never all held
        return jax.lax.map(lambda block: network.feedback(network.logits(block)), hidden)
    return network.feedback(network.logits(hidden))
