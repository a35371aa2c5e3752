"""The approximation of softmax(x_t), against the dense definition."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    NO_HEAD,
    ONE_LAYER,
    random_model,
    random_network,
    tiny_config,
    write_block,
)
from scipy import special, stats

import ssd_jax
from ssd_jax.families.simplex import schedule, sparse
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.protocols import Context

VOCAB, WIDTH, DRAWS, SCALE, TOKEN = 8000, 16, 1500, 5.0, 7
LEVELS = schedule.levels(100, "uniform", VOCAB)
RNG = np.random.default_rng(0)
TABLE = (RNG.normal(size=(VOCAB, WIDTH)) + RNG.normal(size=WIDTH) / 4).astype(np.float32)
UNIT_NOISE = RNG.standard_normal((DRAWS, VOCAB), np.float32)


@jax.jit
def draw(t):
    keys, tokens = jax.random.split(jax.random.key(t), 1), jnp.full((1, DRAWS), TOKEN)
    return jax.tree.map(
        lambda x: x[0], sparse.noised(tokens, t[None, None], LEVELS, SCALE, VOCAB, keys)
    )


@jax.jit
def embed(blend):
    return blend.embed(jnp.array(TABLE), TABLE.mean(0))


def p_values(blend, t):
    clean = np.where(np.arange(VOCAB) == TOKEN, SCALE, -SCALE).astype(np.float32)
    probs = special.softmax(LEVELS.signal[t] * clean + LEVELS.noise[t] * SCALE * UNIT_NOISE, 1)
    both = [np.asarray(embed(blend)), probs @ TABLE]
    own, mean = TABLE[TOKEN] - TABLE.mean(0), TABLE.mean(0)
    across = mean - own * (mean @ own) / (own @ own)
    measures = [lambda x: np.linalg.norm(x, axis=1), lambda x: x @ own, lambda x: x @ across]
    return [stats.ks_2samp(*map(measure, both)).pvalue for measure in measures]


@pytest.mark.parametrize("t", [3, 10, 20, 30, 40, 60, 100])
def test_sparse_noise_embeds_as_dense_noise_does(t):
    blend = draw(jnp.int32(t))
    assert min(p_values(blend, t)) > 1e-3
    np.testing.assert_allclose(blend.weights.sum(1) + blend.spread, 1, atol=1e-4)


def test_that_comparison_would_notice_a_missing_bulk_or_a_wrong_level():
    blend = draw(jnp.int32(10))
    assert min(p_values(blend._replace(spread=0 * blend.spread), 10)) < 1e-6
    assert min(p_values(draw(jnp.int32(35)), 30)) < 1e-6


def test_the_true_token_leads_as_often_as_the_closed_form_says():
    for t in (25, 30, 40):
        lost = int((draw(jnp.int32(t)).weights[:, :65].argmax(1) != 0).sum())
        assert stats.binomtest(lost, DRAWS, float(LEVELS.corruption[t])).pvalue > 1e-3


def test_no_noise_is_the_clean_simplex():
    clean = special.softmax(np.where(np.arange(VOCAB) == TOKEN, SCALE, -SCALE)) @ TABLE
    found = embed(draw(jnp.int32(0)))
    np.testing.assert_allclose(found[0], clean, atol=1e-4)


def test_its_arrays_do_not_grow_with_the_vocabulary():
    tokens, keys = jnp.zeros((1, 4), int), jax.random.split(jax.random.key(0), 1)

    def cost(vocab):
        noised = jax.jit(lambda k: sparse.noised(tokens, jnp.array([[9]]), LEVELS, SCALE, vocab, k))
        return noised.lower(keys).cost_analysis()["bytes accessed"]

    assert cost(10**6) == cost(3000)


@pytest.mark.parametrize("vocab", [300, 5000])
def test_feedback_is_the_largest_probabilities(vocab):
    logits = 3 * np.random.default_rng(1).standard_normal((2, 3, vocab), np.float32)
    logits[0, 0, 130:146] += 20  # all in one chunk
    found, probs = jax.jit(sparse.likeliest)(logits), special.softmax(logits, -1)
    np.testing.assert_array_equal(found.tokens, np.argsort(-logits)[..., :16])
    np.testing.assert_allclose(found.weights, np.sort(probs)[..., :-17:-1], rtol=1e-4)


def test_feedback_gives_nothing_to_tokens_that_are_ruled_out():
    found = jax.jit(sparse.likeliest)(jnp.full((1, 300), -jnp.inf).at[0, 299].set(1.0))
    assert found.tokens[0, 0] == 299 and found.tokens.max() == 299
    np.testing.assert_array_equal(found.weights[0], np.eye(16)[0])


@pytest.mark.parametrize(
    "vocab, settings, is_sparse",
    [
        (2048, {}, False),
        (2049, {}, True),
        (2049, {"projection": "greedy"}, True),
        (2049, {"projection": "multi_hot"}, False),
        (2049, {"noise": "dense"}, False),
        (300, {"noise": "sparse"}, True),
    ],
)
def test_the_vocabulary_decides_the_default(vocab, settings, is_sparse):
    config = tiny_config(sample=settings)
    sampler = SimplexSampler.create(random_network(config, vocab), config.sample)
    state = jax.eval_shape(sampler.init, jax.random.split(jax.random.key(0), 1))
    assert isinstance(state.noisy, sparse.SparseProbs) == is_sparse


def test_a_block_has_the_same_distribution_under_either_noise():
    config = tiny_config(ONE_LAYER, NO_HEAD, sample={"projection": "greedy", "block_size": 2})
    network, rows = random_network(config, 2100), 1000
    context = Context(jnp.zeros((rows, 1), int), jnp.ones(rows, int))
    blocks = []

    for seed, noise in enumerate(["dense", "sparse"]):
        sampler = SimplexSampler.create(network, dataclasses.replace(config.sample, noise=noise))
        blocks.append(np.asarray(jax.jit(write_block)(sampler, context, seed).tokens)[:, 1:])
    counts = np.array([np.bincount(each[:, 0], minlength=2100) for each in blocks])
    common = counts[:, counts.sum(0) >= 20]
    assert common.shape[1] >= 4 and stats.chi2_contingency(common).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings, message", [({}, "256 tokens or more"), ({"projection": "multi_hot"}, "needs dense")]
)
def test_where_sparse_noise_is_refused(settings, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        random_model(tiny_config()).generate(noise="sparse", **settings)
