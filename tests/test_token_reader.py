"""The shortcuts by which an encoder reads a draft, against plain dense arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ssd_jax.config.sections import DENSE_UP_TO, ModelConfig
from ssd_jax.guidance.encoders.reader import LabelGoal, TokenReader, Wrapping, score_in_context
from ssd_jax.guidance.guide import Draft
from ssd_jax.nn.few_positions import for_input_gradients
from ssd_jax.nn.text_models import SequenceClassifier

LARGE, BLOCK = DENSE_UP_TO + 77, 5


@pytest.fixture(scope="module")
def network():
    config = ModelConfig(layers=2, width=16, heads=2, mlp_width=24, max_length=40)
    return SequenceClassifier(config, LARGE, 2, "tanh", nnx.Rngs(0))


def reader_of(network, size, pools):
    table, goal = network.word_table[:size], LabelGoal(jnp.int32(1), jnp.bool(False), False)
    return TokenReader(
        network, table, Wrapping(table[:1], 0 * table[0], table[1:2]), 0, goal, pools
    )


@jax.jit
def read(reader, probs):
    """The context is only the start token, which the encoder doesn't see."""
    context = jnp.zeros(3, int), 1
    return jax.value_and_grad(lambda x: score_in_context(Draft(x, *context, 0.0, reader, None)))(
        probs
    )


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


def spread_over(count, size, block=BLOCK):
    rng, probs = np.random.default_rng(count), np.zeros((block, size), np.float32)
    for row in probs:
        row[rng.choice(size, count, replace=False)] = rng.dirichlet(np.ones(count))
    return probs


@pytest.mark.parametrize("size, count, block", [(50, 50, BLOCK), (LARGE, 900, 1)])
def test_a_pooled_gradient_adds_the_sum_of_the_positions(network, size, count, block):
    probs = spread_over(count, size, block)
    value, own = read(reader_of(network, size, False), probs)
    found, pooled = read(reader_of(network, size, True), probs)
    np.testing.assert_allclose(found, value, atol=1e-6)
    assert_close(pooled, own + own.sum(axis=0, keepdims=True))


def test_a_draw_from_a_large_vocabulary_gets_the_exact_score_and_mean_gradient(network):
    probs = spread_over(1, LARGE)
    probs[-1] = 0  # past the text's end
    value, own = read(reader_of(network, LARGE, False), probs)
    found, pooled = read(reader_of(network, LARGE, True), probs)
    np.testing.assert_allclose(found, value, atol=1e-6)
    assert_close(pooled.mean(axis=0), own.mean(axis=0) + own.sum(axis=0))


def test_of_a_large_vocabulary_a_pooling_reader_reads_the_likeliest_tokens(network):
    probs = spread_over(200, LARGE)
    kept = np.where(probs >= np.sort(probs)[:, [-64]], probs, 0)
    kept /= (share := kept.sum(axis=1, keepdims=True))
    exact = reader_of(network, LARGE, False)
    (wanted, own), (found, pooled) = read(exact, kept), read(reader_of(network, LARGE, True), probs)
    assert abs(wanted - read(exact, probs)[0]) > 1e-4
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    own = np.asarray(own)
    centred = (own - (kept * own).sum(axis=1, keepdims=True)) / share
    assert_close(pooled, own.sum(axis=0) + own.mean(axis=0) + (kept > 0) * centred)


@pytest.mark.parametrize("length", [7, 30])  # the second is padded
def test_the_copy_for_gradients_gives_the_same_numbers(network, length):
    @jax.jit
    def gradient(network, x):
        return jax.value_and_grad(lambda x: network(x, jnp.ones(length, bool))[0])(x)

    x = np.random.default_rng(0).normal(size=(length, 16)).astype(np.float32)
    found, wanted = gradient(for_input_gradients(network), x), gradient(network, x)
    for mine, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)
