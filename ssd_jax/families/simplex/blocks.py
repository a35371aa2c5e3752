"""Chooses the blocks that a row trains on, gives each position a noise level, and noises them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.simplex import schedule, sparse
from ssd_jax.families.simplex.network import Noisy
from ssd_jax.families.simplex.noise import add_noise, one_hot, to_simplex, unit_noise

# With the joint projection, so many of the blocks still have one time, as the paper's projections
# need. In the others each position is clean or pure noise, and so many of those have a gap.
_UNIFORM_SHARE, _GAP_SHARE = 0.3, 0.35
_UNSETTLED_SHARE = 0.25  # of blocks that have no clean start, as at a block's first step
_OPEN_END_SHARE = 0.3  # of gaps after which the clean tokens stop short, as before another gap


class NoisedBlocks(NamedTuple):
    """The blocks that one row trains on."""

    starts: Int[Array, "*blocks"]
    firsts: Int[Array, "*blocks"]  # where each one's text begins, in a row of several pairs
    targets: Int[Array, "*blocks block"]
    in_text: Bool[Array, "*blocks block"]  # false for the end tokens that fill out a block
    t: Int[Array, "*blocks block"]  # 0 at a settled position
    noisy: Noisy
    is_uniform: Bool[Array, "*blocks"]  # whether it has one time for all its positions
    fed_back: Bool[Array, "*blocks"]  # whether it gets self-conditioning


class BlockDraws:
    """Blocks lie on a randomly shifted grid, so that each possible start is equally likely.

    The grid wraps round at the end of the text, so no block is spent on padding.
    """

    def __init__(self, config: Config, vocab_size: int) -> None:
        self.diffusion, self.vocab_size = config.diffusion, vocab_size
        diffusion, self._size = config.diffusion, config.diffusion.block_size
        self.levels = schedule.levels(
            diffusion.timesteps, diffusion.placement, vocab_size, schedule.schedule_of(diffusion)
        )
        self.longest_context = config.model.max_length - self._size
        self.count = -(-self.longest_context // self._size) if diffusion.all_blocks else 1
        self._uniform_share = _UNIFORM_SHARE if diffusion.joint_projection else 1

    def surely_uniform(self, count: int) -> int:
        """So many of the first blocks have one time, whatever the key."""
        return math.floor(self._uniform_share * count)

    def most_fed_back(self, count: int) -> int:
        """No block after so many gets self-conditioning."""
        return math.ceil(self._uniform_share * count / 2) * self.diffusion.self_conditioning

    def in_text(
        self, tokens: Int[Array, " row"], length: Int[Array, ""], key: PRNGKeyArray
    ) -> NoisedBlocks:
        shift_key, *keys = jax.random.split(key, 4)
        starts = 1 + self._grid(
            self.count, jnp.minimum(length - 1, self.longest_context), shift_key
        )
        lasts = jnp.full_like(starts, length - 1)
        return self._noised(starts, 0 * starts, lasts, tokens[self.positions(starts)], *keys)

    def in_responses(
        self,
        tokens: Int[Array, " row"],
        length: Int[Array, ""],
        packed: Int[Array, " row"],
        can_start: Bool[Array, " row"],
        key: PRNGKeyArray,
    ) -> NoisedBlocks:
        """Draws half as many blocks, over the responses, which are about half of a row.

        A block that runs past its response is filled with that response's end token.
        """
        shift_key, *keys = jax.random.split(key, 4)
        ranks = self._grid(-(-self.count // 2), can_start.sum(), shift_key)
        starts = (can_start.cumsum()[None] > ranks[:, None]).argmax(axis=1)
        firsts = jnp.arange(len(packed)) - packed
        lasts = (firsts[None] <= firsts[starts][:, None]).sum(axis=1) - 1
        targets = tokens[jnp.minimum(self.positions(starts), lasts[:, None])]
        return self._noised(starts, firsts[starts], jnp.minimum(lasts, length - 1), targets, *keys)

    def positions(self, starts: Int[Array, " blocks"]) -> Int[Array, "blocks block"]:
        return starts[:, None] + jnp.arange(self._size)[None, :]

    def _grid(
        self, count: int, places: Int[Array, ""], key: PRNGKeyArray
    ) -> Int[Array, " {count}"]:
        period = jnp.maximum(places, 1)
        shift = jax.random.randint(key, (), 0, period)
        return (shift + self._size * jnp.arange(count)) % period

    def _noised(
        self,
        starts: Int[Array, " blocks"],
        firsts: Int[Array, " blocks"],
        lasts: Int[Array, " blocks"],
        targets: Int[Array, "blocks block"],
        *keys: PRNGKeyArray,
    ) -> NoisedBlocks:
        (time_key, noise_key, kind_key), count = keys, len(starts)
        # The kinds of block come in a fixed order, so that each needs work on only a part of them.
        ranks = (jnp.arange(count) + jax.random.uniform(kind_key)) / count
        is_uniform, fed_back = ranks < self._uniform_share, ranks < self._uniform_share / 2
        top = self.diffusion.timesteps
        t = jnp.broadcast_to(jax.random.randint(time_key, (count, 1), 1, top + 1), targets.shape)
        if self.diffusion.joint_projection:
            settled = self._settled(count, jax.random.fold_in(time_key, 1))
            t = jnp.where(is_uniform[:, None], t, top * ~settled)
        in_text, noisy = self.positions(starts) <= lasts[:, None], self._x_t(targets, t, noise_key)
        return NoisedBlocks(starts, firsts, targets, in_text, t, noisy, is_uniform, fed_back)

    def _settled(self, count: int, key: PRNGKeyArray) -> Bool[Array, "{count} block"]:
        """A clean start and then open positions, perhaps with the clean tokens after a gap."""
        start, stop, end, *coins = jax.random.uniform(key, (6, count, 1))
        size, numbers = self._size, jnp.arange(self._size)[None]
        has_gap, has_start = coins[0] < _GAP_SHARE, coins[1] >= _UNSETTLED_SHARE
        start = jnp.floor(jnp.where(has_gap, start**2, start) * size) * has_start
        stop = start + 1 + jnp.floor(stop * (size - start - 1))
        end = jnp.where(coins[2] < _OPEN_END_SHARE, stop + 1 + jnp.floor(end * (size - stop)), size)
        return (numbers < start) | (has_gap & (stop <= numbers) & (numbers < end))

    def _x_t(
        self, targets: Int[Array, "blocks block"], t: Int[Array, "blocks block"], key: PRNGKeyArray
    ) -> Noisy:
        scale = self.diffusion.simplex_scale
        if sparse.is_sparse(self.diffusion.noise, self.vocab_size):
            keys = jax.random.split(key, len(t))
            return sparse.noised(targets, t, self.levels, scale, self.vocab_size, keys)
        clean = to_simplex(one_hot(targets, self.vocab_size), scale)
        # Normals are most of the cost of noise, and a position that is clean or pure needs none.
        needed = math.ceil(self._uniform_share * len(t))
        normals = unit_noise(key, (needed, *clean.shape[1:]))
        normals = jnp.pad(normals, ((0, len(t) - needed), (0, 0), (0, 0)))
        return add_noise(clean, normals, t[..., None], self.levels, scale)
