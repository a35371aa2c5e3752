import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PUBLISHED, VOCAB, random_network, tiny_config

from ssd_jax.families.simplex.sampler import SimplexSampler, denoise
from ssd_jax.nn.layers import dropout
from ssd_jax.nn.rope import apply_rope
from ssd_jax.protocols import Context

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(VOCAB, size=(3, 16))
NOISY = 5 * RNG.normal(size=(3, 4, VOCAB)).astype(np.float32)
TIME = np.array([0.1, 0.5, 1.0], np.float32)
LENGTHS = np.array([1, 5, 8])


def uncached(network, tokens, lengths):
    return np.asarray(denoise(network, Context(tokens, lengths), None, NOISY, TIME[:, None]))


@pytest.mark.parametrize("model", [{}, PUBLISHED["model"]], ids=["pre-rotary", "post-learned"])
def test_cached_logits_equal_uncached_as_the_cache_grows(model):
    config = tiny_config(model=model)
    network = random_network(config)
    prefill = jax.jit(SimplexSampler.create(network, config.sample).prefill)
    cache = None
    for lengths in (LENGTHS, LENGTHS + 4, LENGTHS + 8):
        context = Context(np.where(np.arange(16) < lengths[:, None], TOKENS, 0), lengths)
        cache = prefill(context, cache)
        assert cache is not None
        np.testing.assert_allclose(
            denoise(network, context, cache, NOISY, TIME[:, None]),
            uncached(network, TOKENS, lengths),
            atol=2e-5,
        )


@pytest.mark.parametrize("recipe", [{}, PUBLISHED], ids=["causal", "bidirectional"])
def test_padding_changes_nothing(recipe):
    network = random_network(tiny_config(recipe))
    exact = uncached(network, TOKENS[:, :5], np.full(3, 5))
    np.testing.assert_allclose(uncached(network, TOKENS, np.full(3, 5)), exact, atol=2e-5)
    assert np.abs(uncached(network, TOKENS, np.full(3, 6)) - exact).max() > 1e-2


def test_bfloat16_is_near_float32_and_gives_float32():
    exact = uncached(random_network(tiny_config()), TOKENS, LENGTHS)
    rounded = uncached(random_network(tiny_config(model={"dtype": "bfloat16"})), TOKENS, LENGTHS)
    assert rounded.dtype == jnp.float32
    assert 1e-4 < np.abs(rounded - exact).mean() < 0.05 * exact.std()


def test_rotary_is_multiplication_by_a_complex_phase():
    x = RNG.normal(size=(2, 5, 8)).astype(np.float32)
    positions = np.array([0, 1, 2, 7, 30])
    phase = np.exp(1j * positions[:, None] * 10_000.0 ** (-np.arange(4) / 4))
    turned = (x[..., :4] + 1j * x[..., 4:]) * phase
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    np.testing.assert_allclose(apply_rope(x, positions, 100), expected, atol=1e-5)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = dropout(jnp.ones(20_000), 0.25, jax.random.key(0))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
