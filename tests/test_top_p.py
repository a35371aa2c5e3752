import jax
import numpy as np
import pytest
from scipy import special, stats

from ssd_jax.config.sections import SampleConfig
from ssd_jax.guidance.projection import GumbelProjection
from ssd_jax.nn.top_p import nucleus, sample_top_p, top_k

KEYS = jax.random.split(jax.random.key(0), 20_000)
draw_many = jax.jit(jax.vmap(sample_top_p, (None, None, 0)))


def sorted_nucleus(probs, top_p):
    order = np.argsort(-probs)
    ranked = probs[order].astype(np.float64)
    inside = np.zeros(len(probs), bool)
    inside[order] = np.cumsum(ranked) - ranked < top_p
    inside[order[0]] = True
    return inside


def random_probs(seed, size, spread):
    logits = np.random.default_rng(seed).normal(size=size) * spread
    return special.softmax(logits).astype(np.float32)


@pytest.mark.parametrize("top_p", [0.3, 0.6, 0.9, 1.0])
@pytest.mark.parametrize("size", [16, 53])
def test_draws_follow_the_sorted_definition(size, top_p):
    probs = random_probs(size, size, 0.8)
    inside = sorted_nucleus(probs, top_p)
    counts = np.bincount(draw_many(probs, top_p, KEYS), minlength=size)
    np.testing.assert_array_equal(counts > 0, inside)
    expected = probs[inside].astype(np.float64)
    assert stats.chisquare(counts[inside], len(KEYS) * expected / expected.sum()).pvalue > 1e-3


def test_the_nucleus_is_the_sorted_one():
    for seed in range(100):
        probs = random_probs(seed, 301, spread=[0.1, 1, 5, 30][seed % 4])
        top_p = np.random.default_rng(seed).uniform()
        np.testing.assert_array_equal(jax.jit(nucleus)(probs, top_p), sorted_nucleus(probs, top_p))


@pytest.mark.parametrize(
    "probs, top_p, inside",
    [
        ([0.125, 0.5, 0.125, 0.25], 0.0, {1}),
        ([0.125, 0.5, 0.125, 0.25], 0.5, {1}),  # "less than p" is strict
        ([0.125, 0.5, 0.125, 0.25], 0.75, {1, 3}),
        ([0.125, 0.5, 0.125, 0.25], 0.76, {0, 1, 2, 3}),  # equals go in together
        ([0.0, 0.0, 1.0, 0.0], 1.0, {2}),
    ],
)
def test_edges(probs, top_p, inside):
    probs = np.array(probs, np.float32)
    assert set(draw_many(probs, top_p, KEYS).tolist()) == inside
    assert set(np.flatnonzero(jax.jit(nucleus)(probs, top_p))) == inside


def test_nan_does_not_hang_the_draw():
    assert draw_many(np.full(4, np.nan, np.float32), 0.5, KEYS).max() < 4


@pytest.mark.parametrize("top_p", [0.3, 1.0])
def test_draws_by_the_gumbel_max_trick_follow_the_definition(top_p):
    probs, projection = random_probs(0, 53, 0.8), GumbelProjection.create(SampleConfig(top_p=top_p))
    found = jax.jit(jax.vmap(projection, (None, 0)))(np.log(probs), KEYS).tokens
    inside, counts = sorted_nucleus(probs, top_p), np.bincount(found, minlength=53)
    np.testing.assert_array_equal(counts > 0, inside)
    expected = probs[inside].astype(np.float64)
    assert stats.chisquare(counts[inside], len(KEYS) * expected / expected.sum()).pvalue > 1e-3


@pytest.mark.parametrize("size, positive", [(20, 20), (129, 3), (5000, 5000), (5000, 1)])
def test_top_k_agrees_with_a_sort_and_repeats_no_token(size, positive):
    weights = np.zeros(size, np.float32)
    weights[-positive:] = np.random.default_rng(size).random(positive)
    tokens, largest = map(np.asarray, top_k(jax.numpy.asarray(weights), 16))
    assert largest.tolist() == weights[tokens].tolist() == sorted(weights)[::-1][:16]
    assert len(set(tokens)) == 16
