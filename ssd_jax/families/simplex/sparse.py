"""An approximation of softmax(x_t) as a few weighted tokens, at a cost that doesn't depend on V.

For a one-hot x_0, the V - 1 wrong tokens have independent log-normal weights. The largest are
drawn exactly, and put on random tokens. The rest, the bulk, is matched in mean and variance only.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtri
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from ssd_jax.config.sections import DENSE_UP_TO
from ssd_jax.families.simplex.schedule import Levels
from ssd_jax.nn.top_p import top_k
from ssd_jax.utils import backend
from ssd_jax.utils.errors import InputError

_LARGEST, _BULK_ROWS, _FED_BACK = 64, 16, 16
SMALLEST_VOCABULARY = 256  # so that there is a bulk, and random tokens seldom collide


class SparseProbs(NamedTuple):
    """Weights over the vocabulary: `weights` on `tokens`, plus `spread` shared evenly by all."""

    tokens: Int[Array, "*lead n"]
    weights: Float[Array, "*lead n"]
    spread: Float[Array, "*lead"]

    def embed(
        self, table: Float[Array, "vocab width"], mean_row: Float[Array, " width"] | None = None
    ) -> Float[Array, "*lead width"]:
        """Returns the weighted sum of `table`'s rows. `mean_row` is needed if `spread` isn't 0."""
        if backend.platform() == "cpu":
            mixed = self._embed_in_turn(table)
        else:  # a GPU's compiler fuses the gather and the sum in one kernel
            mixed = _weighted_rows(table, self.tokens, self.weights).sum(axis=-2)
        return mixed if mean_row is None else mixed + jnp.tensordot(self.spread, mean_row, 0)

    def _embed_in_turn(self, table: Float[Array, "vocab width"]) -> Float[Array, "*lead width"]:
        """Adds a few rows at a time: all n are more numbers than a position's logits."""

        def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _weighted_rows(table, *column), None

        columns = jnp.moveaxis(self.tokens, -1, 0), jnp.moveaxis(self.weights, -1, 0)
        zeros = jnp.zeros((*self.spread.shape, table.shape[1]), jnp.float32)
        return jax.lax.scan(add, zeros, columns, unroll=3)[0]


def _weighted_rows(
    table: Float[Array, "vocab width"], tokens: Int[Array, "*any"], weights: Float[Array, "*any"]
) -> Float[Array, "*any width"]:
    return weights[..., None] * table.at[tokens].get(mode="promise_in_bounds")


def is_sparse(noise: str, vocab_size: int) -> bool:
    if noise == "sparse" and vocab_size < SMALLEST_VOCABULARY:
        raise InputError(
            f"Sparse noise needs {SMALLEST_VOCABULARY} tokens or more, and the vocabulary has "
            f"{vocab_size}. Dense noise is exact, and as quick at that size."
        )
    return noise == "sparse" or (noise == "auto" and vocab_size > DENSE_UP_TO)


def noised(
    tokens: Int[Array, "blocks block"],
    t: Int[Array, " blocks #block"],
    levels: Levels,
    scale: float,
    vocab_size: int,
    keys: Key[Array, " blocks"],
) -> SparseProbs:
    """Approximates softmax(x_t), where x_0 is +`scale` at each token and -`scale` elsewhere."""
    signal, noise = (jnp.asarray(x)[t[..., None]] for x in (levels.signal, levels.noise))
    one_block = functools.partial(_noised, scale=scale, vocab_size=vocab_size)
    return jax.vmap(one_block)(tokens, signal, noise, keys)


def _noised(
    tokens: Int[Array, " block"],
    signal: Float[Array, "#block 1"],
    noise: Float[Array, "#block 1"],
    key: PRNGKeyArray,
    scale: float,
    vocab_size: int,
) -> SparseProbs:
    spacing_key, normal_key, token_key = jax.random.split(key, 3)
    size, others, sigma = len(tokens), vocab_size - 1, noise * scale

    # Rényi's representation: the gaps between ordered exponentials are independent.
    gaps = jax.random.exponential(spacing_key, (size, _LARGEST))
    ordered = jnp.cumsum(gaps / (others - jnp.arange(_LARGEST))[None], axis=1)
    largest = -ndtri(jnp.maximum(-jnp.expm1(-ordered), 1e-30))
    own, bulk_weights = jnp.split(jax.random.normal(normal_key, (size, 1 + _BULK_ROWS)), [1], 1)
    logits = jnp.hstack([2 * signal * scale + sigma * own, sigma * largest])

    # The moments of exp(σz), for a normal z below the least of those drawn.
    edge, bulk = largest[:, -1:], others - _LARGEST
    first, second = (
        (power * sigma) ** 2 / 2 + log_ndtr(edge - power * sigma) - log_ndtr(edge)
        for power in (1, 2)
    )
    total = jax.nn.logsumexp(jnp.hstack([logits, first + jnp.log(bulk)]), axis=1, keepdims=True)
    mean = jnp.exp(first - total)
    variance = jnp.maximum(jnp.exp(second - 2 * total) - mean**2, 0)

    # The spread gives every token the bulk's mean, so the drawn ones get only what is above it.
    leaders = jnp.exp(logits - total) - mean
    scatter = bulk_weights * (bulk * variance / _BULK_ROWS) ** 0.5
    spread = vocab_size * mean[:, 0] - scatter.sum(axis=1)  # so that all of it sums to 1
    offsets = jax.random.randint(token_key, (size, _LARGEST + _BULK_ROWS), 1, vocab_size)
    drawn = (tokens[:, None] + jnp.pad(offsets, ((0, 0), (1, 0)))) % vocab_size
    return SparseProbs(drawn, jnp.hstack([leaders, scatter]), spread)


def clean(tokens: Int[Array, "*lead"], scale: float, vocab_size: int) -> SparseProbs:
    """softmax(x_0), exactly."""
    other = 1 / (jnp.exp(2 * scale) + vocab_size - 1)
    spread = jnp.full(tokens.shape, vocab_size * other)
    return SparseProbs(tokens[..., None], 1 - spread[..., None], spread)


def likeliest(logits: Float[Array, "*lead vocab"]) -> SparseProbs:
    """Returns the few largest probabilities of softmax(logits), and drops the rest."""

    def of_one(logits: Float[Array, " vocab"]) -> tuple[Array, Array]:
        weights = jnp.exp(logits - logits.max())
        tokens, largest = top_k(weights, _FED_BACK)
        return tokens, largest / weights.sum()

    tokens, probs = jnp.vectorize(of_one, signature="(v)->(n),(n)")(logits)
    return SparseProbs(tokens, probs, jnp.zeros(logits.shape[:-1]))
