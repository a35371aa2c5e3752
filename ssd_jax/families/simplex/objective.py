"""SSD-LM's training loss: the cross-entropy of a noised block's clean tokens, and of next ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.losses import custom_loss
from ssd_jax.families.simplex import schedule, sparse
from ssd_jax.families.simplex.distillation import draft_loss
from ssd_jax.families.simplex.network import Denoiser, Feedback, Noisy
from ssd_jax.families.simplex.noise import add_noise, one_hot, to_simplex, unit_noise
from ssd_jax.nn.attention import Cache
from ssd_jax.nn.layers import split_key
from ssd_jax.protocols import Example, LossInputs, WeightedSum

_BANDS = 5  # the loss is also reported for each fifth of the range of corruption
_DRAFT_WEIGHT = 0.1  # small, so that the drafter has little say in the clipping of gradients


class NoisedBlocks(NamedTuple):
    """The blocks that one row trains on."""

    starts: Int[Array, " blocks"]
    targets: Int[Array, "blocks block"]
    t: Int[Array, " blocks"]
    noisy: Noisy
    fed_back: Bool[Array, " blocks"]  # whether each gets self-conditioning


class States(NamedTuple):
    """The hidden states of one row. Only a model with a next-token head has the last two."""

    blocks: Float[Array, "blocks block width"]
    clean: Float[Array, "context width"] | None = None
    pure_noise: Float[Array, "block width"] | None = None  # at the last block's start


class SimplexObjective:
    def __init__(self, config: Config, vocab_size: int) -> None:
        self.diffusion = diffusion = config.diffusion
        self.vocab_size, self.custom_loss = vocab_size, custom_loss(config)
        self.levels = schedule.levels(
            diffusion.timesteps, diffusion.placement, vocab_size, schedule.schedule_of(diffusion)
        )
        self.longest_context = config.model.max_length - self.diffusion.block_size
        blocks_in_row = -(-self.longest_context // self.diffusion.block_size)
        self.blocks = blocks_in_row if self.diffusion.all_blocks else 1

    def loss(
        self, network: Denoiser, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        tokens, length = example.tokens, example.length
        noise_key, dropout_key = jax.random.split(key)
        possible_starts = jnp.clip(length - 1, 0, self.longest_context)
        blocks = self.draw_blocks(tokens, possible_starts, noise_key)
        hidden, clean, pure = self.predict(
            network, tokens, blocks, dropout_key if training else None
        )
        # Short and long rows give equally many blocks. This makes each start count the same.
        weight = jnp.full(self.blocks, possible_starts / self.longest_context)
        totals = self._denoising_losses(network, hidden, blocks, example.loss_mask, weight)
        if clean is None or pure is None:
            return totals

        scored = (jnp.arange(len(tokens)) < length) & example.loss_mask
        losses = jnp.where(scored[1:], network.losses(clean, tokens[1:]), 0)
        next_token = WeightedSum(losses.sum(), scored[1:].sum(dtype=jnp.float32))
        draft_key = jax.random.fold_in(key, 2)
        draft = draft_loss(network, tokens, scored, clean, pure, blocks.starts[-1], draft_key)
        # The row's mean next-token loss counts as much as its mean denoising loss.
        scale = self.diffusion.next_token_weight * weight.sum() / jnp.maximum(length - 1, 1)
        # The drafter's loss says nothing of the text's quality, so it adds only its gradient.
        of_drafter = _DRAFT_WEIGHT * (draft.sum - jax.lax.stop_gradient(draft.sum))
        added = scale * next_token.sum + of_drafter
        return totals | {
            "loss": WeightedSum(totals["loss"].sum + added, totals["loss"].weight),
            "loss_denoising": totals["loss"],
            "loss_next_token": next_token,
            "loss_draft": draft,
        }

    def _denoising_losses(
        self,
        network: Denoiser,
        hidden: Float[Array, "blocks block width"],
        blocks: NoisedBlocks,
        loss_mask: Bool[Array, " window"],
        weight: Float[Array, " blocks"],
    ) -> dict[str, WeightedSum]:
        losses = network.losses(hidden, blocks.targets)
        if self.custom_loss:
            time = jnp.broadcast_to(jnp.asarray(self.levels.time)[blocks.t, None], losses.shape)
            inputs = losses, network.logits(hidden), blocks.targets, time
            flat = LossInputs(*(jax.lax.collapse(each, 0, 2) for each in inputs))
            losses = self.custom_loss(flat).reshape(losses.shape)
        scored = loss_mask[self._positions(blocks.starts)]
        losses, scored = jnp.where(scored, losses, 0).mean(-1), scored.mean(-1)

        totals = {"loss": WeightedSum(losses @ weight, weight.sum() * scored.mean())}
        corruption = jnp.asarray(self.levels.corruption)[blocks.t]
        bands = jnp.minimum((corruption * _BANDS).astype(int), _BANDS - 1)
        for band in range(_BANDS):
            name = f"loss_noise_{100 * band // _BANDS}_{100 * (band + 1) // _BANDS}"
            share = jnp.where(bands == band, weight, 0)
            totals[name] = WeightedSum(losses @ share, (scored * share).sum())
        return totals

    def draw_blocks(
        self, tokens: Int[Array, " row"], possible_starts: Int[Array, ""], key: PRNGKeyArray
    ) -> NoisedBlocks:
        """Draws blocks on a randomly shifted grid, each with its own time and noise.

        The grid wraps round at the end of the text, so no block is spent on padding, and each
        block's start is uniform on 1..`possible_starts`.
        """
        shift_key, time_key, noise_key, feedback_key = jax.random.split(key, 4)
        size = self.diffusion.block_size
        period = jnp.maximum(possible_starts, 1)
        shift = jax.random.randint(shift_key, (), 0, period)
        starts = 1 + (shift + size * jnp.arange(self.blocks)) % period
        targets = tokens[self._positions(starts)]

        t = jax.random.randint(time_key, (self.blocks,), 1, self.diffusion.timesteps + 1)
        noisy = self._noised(targets, t, noise_key)

        # The first half get feedback; a coin decides for the middle one of an odd number.
        fed_back = jnp.arange(self.blocks) + jax.random.uniform(feedback_key) < self.blocks / 2
        return NoisedBlocks(starts, targets, t, noisy, fed_back)

    def _positions(self, starts: Int[Array, " blocks"]) -> Int[Array, "blocks block"]:
        return starts[:, None] + jnp.arange(self.diffusion.block_size)[None, :]

    def _noised(
        self, targets: Int[Array, "blocks block"], t: Int[Array, " blocks"], key: PRNGKeyArray
    ) -> Noisy:
        scale = self.diffusion.simplex_scale
        if sparse.is_sparse(self.diffusion.noise, self.vocab_size):
            keys = jax.random.split(key, len(t))
            return sparse.noised(targets, t, self.levels, scale, self.vocab_size, keys)
        clean = to_simplex(one_hot(targets, self.vocab_size), scale)
        return add_noise(clean, unit_noise(key, clean.shape), t[:, None, None], self.levels, scale)

    def predict(
        self,
        network: Denoiser,
        tokens: Int[Array, " row"],
        blocks: NoisedBlocks,
        dropout_key: PRNGKeyArray | None = None,
    ) -> States:
        """Returns the hidden states of all the blocks, which share one encoding of the row."""
        context_key, block_key = split_key(dropout_key, 2)
        has_head, clean, pure = self.diffusion.next_token_weight > 0, None, None
        context = tokens[: -1 if has_head else self.longest_context]
        cache: Cache | None
        if has_head:
            clean, cache = network.encode_causally(context, context_key)
        else:
            cache = network.prefill(context, context_key)
        time = jnp.asarray(self.levels.time)[blocks.t]
        embedded = network.embed(blocks.noisy, time, network.mean_row())

        # One pass with no gradient serves both self-conditioning and the drafter.
        half = (self.blocks + 1) // 2 if self.diffusion.self_conditioning else 0
        starts, unfed = blocks.starts[:half], embedded[:half]
        if has_head:
            noise = jnp.broadcast_to(network.pure_noise(), embedded[:1].shape)
            starts, unfed = jnp.append(starts, blocks.starts[-1]), jnp.vstack([unfed, noise])
        if len(starts):
            frozen, frozen_cache, unfed = jax.lax.stop_gradient((network, cache, unfed))
            first = frozen(context, frozen_cache, starts, unfed)
            pure = first[-1] if has_head else None
        if half:
            fed = network.embed_feedback(_feedback(frozen, first[:half]))
            embedded = embedded.at[:half].add(jnp.where(blocks.fed_back[:half, None, None], fed, 0))
        return States(network(context, cache, blocks.starts, embedded, block_key), clean, pure)


def _feedback(network: Denoiser, hidden: Float[Array, "blocks block width"]) -> Feedback:
    if network.is_sparse:  # a block at a time, so that a row's logits are never all held
        return jax.lax.map(lambda block: network.feedback(network.logits(block)), hidden)
    return network.feedback(network.logits(hidden))
