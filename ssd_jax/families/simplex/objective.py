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
    keeps_pairs_apart = True

    def __init__(self, config: Config, vocab_size: int) -> None:
        self.diffusion = diffusion = config.diffusion
        self.vocab_size, self.custom_loss = vocab_size, custom_loss(config)
        self.levels = schedule.levels(
            diffusion.timesteps, diffusion.placement, vocab_size, schedule.schedule_of(diffusion)
        )
        self.is_head_frozen = config.model.freezes_head
        self.longest_context = config.model.max_length - self.diffusion.block_size
        blocks_in_row = -(-self.longest_context // self.diffusion.block_size)
        self.blocks = blocks_in_row if self.diffusion.all_blocks else 1

    def loss(
        self, network: Denoiser, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        tokens, length, packed = example.tokens, example.length, example.positions
        noise_key, dropout_key = jax.random.split(key)
        scored = (jnp.arange(len(tokens)) < length) & example.loss_mask
        if packed is None:
            possible_starts, text_length = jnp.clip(length - 1, 0, self.longest_context), length - 1
            blocks = self.draw_blocks(tokens, possible_starts, noise_key)
            in_blocks = example.loss_mask[self._positions(blocks.starts)]
        else:
            can_start = scored & (packed <= self.longest_context)
            possible_starts, text_length = can_start.sum(), scored.sum()
            blocks = self._draw_in_responses(tokens, packed, can_start, noise_key)
            in_blocks = jnp.ones(blocks.targets.shape, bool)
        hidden, clean, pure = self.predict(
            network, tokens, blocks, dropout_key if training else None, packed
        )
        # Short and long rows give equally many blocks. This makes each start count the same.
        weight = jnp.full(len(hidden), possible_starts / self.longest_context)
        totals = self._denoising_losses(network, hidden, blocks, in_blocks, weight)
        if clean is None or pure is None:
            return totals

        start, draft_key = blocks.starts[-1], jax.random.fold_in(key, 2)
        first = jnp.int32(0) if packed is None else start - packed[start]
        own = scored if packed is None else scored & (jnp.arange(len(packed)) - packed == first)
        draft = draft_loss(network, tokens, own, clean, pure, first, start, draft_key)
        # The drafter's loss says nothing of the text's quality, so it adds only its gradient.
        added = _DRAFT_WEIGHT * (draft.sum - jax.lax.stop_gradient(draft.sum))
        totals |= {"loss_denoising": totals["loss"], "loss_draft": draft}
        if not (self.is_head_frozen and training):  # a frozen head's loss is only reported
            losses = jnp.where(scored[1:], network.losses(clean, tokens[1:]), 0)
            totals["loss_next_token"] = WeightedSum(losses.sum(), scored[1:].sum(dtype=jnp.float32))
            # The row's mean next-token loss counts as much as its mean denoising loss.
            scale = self.diffusion.next_token_weight * weight.sum() / jnp.maximum(text_length, 1)
            added += 0 if self.is_head_frozen else scale * losses.sum()
        return totals | {"loss": WeightedSum(totals["loss"].sum + added, totals["loss"].weight)}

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
            time = jnp.broadcast_to(jnp.asarray(self.levels.time)[blocks.t, None], losses.shape)
            inputs = losses, network.logits(hidden), blocks.targets, time
            flat = LossInputs(*(jax.lax.collapse(each, 0, 2) for each in inputs))
            losses = self.custom_loss(flat).reshape(losses.shape)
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
        shift_key, *keys = jax.random.split(key, 4)
        starts = 1 + self._grid(self.blocks, possible_starts, shift_key)
        return self._noised_blocks(starts, tokens[self._positions(starts)], *keys)

    def _draw_in_responses(
        self,
        tokens: Int[Array, " row"],
        packed: Int[Array, " row"],
        can_start: Bool[Array, " row"],
        key: PRNGKeyArray,
    ) -> NoisedBlocks:
        """Draws half as many blocks, on a grid over the responses, which are about half of a row.

        A block that runs past its response is filled with that response's end token.
        """
        shift_key, *keys = jax.random.split(key, 4)
        ranks = self._grid(-(-self.blocks // 2), can_start.sum(), shift_key)
        starts = (can_start.cumsum()[None] > ranks[:, None]).argmax(axis=1)
        firsts = jnp.arange(len(packed)) - packed
        lasts = (firsts[None] <= firsts[starts][:, None]).sum(axis=1) - 1
        targets = tokens[jnp.minimum(self._positions(starts), lasts[:, None])]
        return self._noised_blocks(starts, targets, *keys)

    def _grid(
        self, count: int, places: Int[Array, ""], key: PRNGKeyArray
    ) -> Int[Array, " {count}"]:
        period = jnp.maximum(places, 1)
        shift = jax.random.randint(key, (), 0, period)
        return (shift + self.diffusion.block_size * jnp.arange(count)) % period

    def _noised_blocks(
        self,
        starts: Int[Array, " blocks"],
        targets: Int[Array, "blocks block"],
        *keys: PRNGKeyArray,
    ) -> NoisedBlocks:
        (time_key, noise_key, feedback_key), count = keys, len(starts)
        t = jax.random.randint(time_key, (count,), 1, self.diffusion.timesteps + 1)
        # The first half get feedback; a coin decides for the middle one of an odd number.
        fed_back = jnp.arange(count) + jax.random.uniform(feedback_key) < count / 2
        return NoisedBlocks(starts, targets, t, self._noised(targets, t, noise_key), fed_back)

    def _positions(self, starts: Int[Array, " blocks"]) -> Int[Array, "blocks block"]:
        return starts[:, None] + jnp.arange(self.diffusion.block_size)[None, :]

    def _noised(
        self, targets: Int[Array, "blocks block"], t: Int[Array, " blocks"], key: PRNGKeyArray
    ) -> Noisy:
        scale = self.diffusion.simplex_scale
        if sparse.draws_sparse(self.diffusion.noise, self.vocab_size):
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

        # One pass with no gradient serves both self-conditioning and the drafter.
        half = (len(embedded) + 1) // 2 if self.diffusion.self_conditioning else 0
        starts, unfed = blocks.starts[:half], embedded[:half]
        if has_head:
            noise = jnp.broadcast_to(network.pure_noise(), embedded[:1].shape)
            starts, unfed = jnp.append(starts, blocks.starts[-1]), jnp.vstack([unfed, noise])
        if len(starts):
            frozen, frozen_cache, unfed = jax.lax.stop_gradient((network, cache, unfed))
            first = frozen(context, frozen_cache, starts, unfed, None, packed)
            pure = first[-1] if has_head else None
        if half:
            fed = network.embed_feedback(_feedback(frozen, first[:half]))
            embedded = embedded.at[:half].add(jnp.where(blocks.fed_back[:half, None, None], fed, 0))
        return States(
            network(context, cache, blocks.starts, embedded, block_key, packed), clean, pure
        )


def _feedback(network: Denoiser, hidden: Float[Array, "blocks block width"]) -> Feedback:
    if network.is_sparse:  # a block at a time, so that a row's logits are never all held
        return jax.lax.map(lambda block: network.feedback(network.logits(block)), hidden)
    return network.feedback(network.logits(hidden))
