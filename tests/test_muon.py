import jax
import numpy as np
import optax
import pytest
from helpers import tiny_config

import ssd_jax
from ssd_jax.training.muon import muon, orthogonalize
from ssd_jax.training.optimizer import muon_panel


def by_singular_values(x):
    """Five steps of the iteration, in closed form and in float64."""
    u, sigma, v = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        sigma = 3.4445 * sigma - 4.775 * sigma**3 + 2.0315 * sigma**5
    return u * sigma @ v


@pytest.mark.parametrize("shape", [(24, 24), (16, 64), (64, 16)])
@pytest.mark.parametrize("rank", [2, 16])
def test_whole_matrices_match_the_closed_form(shape, rank):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    x += 1e-3 * rng.normal(size=shape)
    np.testing.assert_allclose(orthogonalize(x, 64), by_singular_values(x), atol=2e-3)


def test_panels_split_the_shorter_side_evenly():
    x = np.random.default_rng(0).normal(size=(40, 17))
    wanted = np.hstack([by_singular_values(x[:, at : at + 6]) for at in (0, 6, 12)])
    np.testing.assert_allclose(orthogonalize(x, 8), wanted, atol=1e-4)
    assert not np.any(orthogonalize(0 * x, 8))


def test_updates_are_those_of_optax():
    rng, rate = np.random.default_rng(0), optax.constant_schedule(0.1)
    weights = {"a": rng.normal(size=(8, 32)), "b": rng.normal(size=(12, 8))}
    gradients = [jax.tree.map(lambda x: rng.normal(size=x.shape), weights) for _ in range(3)]

    def run(optimizer):
        state, update = optimizer.init(weights), jax.jit(optimizer.update)
        for each in gradients:
            updates, state = update(each, state, weights)
        return updates

    theirs = optax.contrib.muon(rate, weight_decay=0.05, consistent_rms=0.2)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        *map(run, [muon(rate, 0.05, 99), theirs]),
    )


def test_the_panel_follows_the_batch_unless_it_is_set():
    def panel(rows, **optimizer):
        return muon_panel(tiny_config(train={"batch_size": rows}, optimizer=optimizer))

    assert [panel(1), panel(200), panel(200, muon_panel=7)] == [128, 1000, 7]
    with pytest.raises(ssd_jax.InputError, match="muon_panel is for"):
        panel(1, name="adamw", muon_panel=7)
