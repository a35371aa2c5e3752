"""Muon (Jordan et al. 2024): optax's momentum, and a cheaper way to orthogonalize it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ssd_jax.nn.weights import Weights
from ssd_jax.utils import backend

_STEPS, (_A, _B, _C) = 5, (3.4445, -4.7750, 2.0315)  # a step maps σ to aσ + bσ³ + cσ⁵
_RMS = 0.2  # that of AdamW's updates, so that one learning rate suits both
_SMALLEST_PANEL, _TOKENS_FOR_A_ROW = 128, 4


def automatic_panel(tokens_in_a_step: int) -> int:
    """The most rows to orthogonalize together, at a fraction of the gradient's own cost."""
    return max(tokens_in_a_step // _TOKENS_FOR_A_ROW, _SMALLEST_PANEL)


def _step_less_a(gram: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    return _B * gram + _C * (gram @ gram)


def _newton_schulz(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    return jax.lax.fori_loop(0, _STEPS, lambda _, x: _A * x + _step_less_a(x @ x.T) @ x, x)


def _through_gram(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """The same iteration on x·xᵀ, which is smaller. It needs products in full float32."""

    def factor(gram: Array) -> Array:
        return _step_less_a(gram) + _A * jnp.eye(len(gram), dtype=gram.dtype)

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gram, last, product = state
        new = factor(gram := last @ gram @ last.T)
        return gram, new, new @ product

    first = factor(gram := x @ x.T)
    return jax.lax.fori_loop(1, _STEPS, step, (gram, first, first))[2] @ x


@functools.partial(jax.jit, static_argnums=1)  # so that each shape is traced once
def orthogonalize(x: Float[Array, "rows columns"], panel: int) -> Float[Array, "rows columns"]:
    """Brings the singular values near 1, in panels of at most `panel` rows of the shorter side."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T, panel).T
    rows = -(-len(x) // -(-len(x) // panel))
    is_long = x.shape[1] >= 2 * rows and backend.platform() == "cpu"

    def of_panel(part: Array) -> Array:
        iterate = _through_gram if is_long else _newton_schulz
        return iterate(part / (jnp.linalg.norm(part) + 1e-8))

    if rows == len(x):
        return of_panel(x)
    panels = jnp.pad(x, ((0, -len(x) % rows), (0, 0))).reshape(-1, rows, x.shape[1])
    return jax.vmap(of_panel)(panels).reshape(-1, x.shape[1])[: len(x)]


def muon(rate: optax.Schedule, weight_decay: float, panel: int) -> optax.GradientTransformation:
    """Its `update` may be given `map_matrices`, which does the work of `jax.tree.map`."""

    def of_matrix(momentum: Array) -> Array:
        return orthogonalize(momentum, panel) * (_RMS * max(momentum.shape) ** 0.5)

    def update(
        momenta: Any, state: Any, params: Any = None, *, map_matrices: Any = jax.tree.map, **_: Any
    ) -> tuple[Any, Any]:
        return map_matrices(of_matrix, momenta), state

    def as_matrices(weights: Weights) -> Weights:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), weights)

    return optax.chain(  # with no steps of its own, optax's Muon gives the momentum
        optax.contrib.scale_by_muon(ns_steps=0, weight_dimension_numbers=as_matrices),
        optax.GradientTransformationExtraArgs(optax.init_empty_state, update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
