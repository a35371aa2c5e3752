"""The sampler that reuses a bidirectional context and a shortlist, against the exact one."""

import jax
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    PUBLISHED,
    SEPARATE,
    random_model,
    random_network,
    step_at,
    tiny_config,
    write_block,
)

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.simplex.fast import FastSampler
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.protocols import Context
from ssd_jax.sampling.plan import make_plan

CONTEXT = Context(np.random.default_rng(0).integers(20, size=(3, 8)), np.array([1, 5, 8]))
KEYS = jax.random.split(jax.random.key(0), 3)
AS_PUBLISHED = {"sample": {"steps": 40, "placement": "uniform", "early_exit": 0.0}}


def samplers(config, **settings):
    network = random_network(config)
    return [x.create(network, SampleConfig(**settings)) for x in (SimplexSampler, FastSampler)]


@jax.jit
def two_steps(exact, fast):
    """Each sampler's logits at a refresh, and at the step after it, and the draw between."""
    state, found = exact.init(KEYS), []
    caches = exact.prefill(CONTEXT), fast.prefill(CONTEXT)
    caches = caches[0], fast.refresh(caches[1], state, step_at(0, KEYS, CONTEXT))
    for number in range(2):
        step, drawn = step_at(number, KEYS, CONTEXT), state.tokens
        both = [x.predict(y, state, step) for x, y in zip((exact, fast), caches, strict=True)]
        found.append([each.logits for each in both])
        state = exact.transition(state, both[0], step)
    return found, drawn


@pytest.mark.parametrize("layers", [1, 2])
def test_a_refresh_is_exact_and_only_a_deeper_context_goes_stale(layers):
    """The first layer's keys and values don't depend on the block."""
    config = tiny_config(PUBLISHED, model={"layers": layers})
    (first, second), _ = two_steps(*samplers(config, steps=2, refresh_every=2))
    np.testing.assert_allclose(*first, atol=1e-4)
    assert np.allclose(*second, atol=1e-4) == (layers == 1)


@pytest.mark.parametrize("recipe", [PUBLISHED, SEPARATE])
def test_a_shortlist_and_the_last_draw_get_exact_logits_and_the_rest_move_together(recipe):
    both = samplers(tiny_config(recipe, ONE_LAYER), steps=2, refresh_every=2, shortlist=5)
    ((old, at_refresh), (exact, found)), drawn = jax.device_get(two_steps(*both))
    np.testing.assert_allclose(at_refresh, old, atol=1e-4)
    for row in range(3):
        listed = np.argsort(-np.max(jax.nn.softmax(old[row]), axis=0))[:5]
        wanted = old[row] + (exact - old)[row][:, listed].mean(axis=1, keepdims=True)
        known = [*listed, *drawn[row]]
        wanted[:, known] = exact[row][:, known]
        np.testing.assert_allclose(found[row], wanted, atol=1e-4)


def test_with_a_refresh_at_every_step_the_loop_writes_the_exact_samplers_block():
    both = samplers(tiny_config(PUBLISHED), steps=6, early_exit=0.0, shortlist=3)
    exact, fast = (jax.jit(write_block)(each, CONTEXT) for each in both)
    np.testing.assert_array_equal(fast.tokens, exact.tokens)
    assert exact.calls.tolist() == [6] * 3 and fast.calls.tolist() == [12] * 3


def test_fast_sets_only_what_is_not_given():
    model = model_of(random_model(tiny_config(PUBLISHED, ONE_LAYER, AS_PUBLISHED)))
    exact, fast, own = (
        make_plan(model, **x)
        for x in ({}, {"fast": True}, {"fast": True, "steps": 40, "shortlist": 0})
    )
    assert type(exact.writer.decoder.sampler) is SimplexSampler
    settings = fast.request.settings
    assert (settings.steps, settings.placement) == (10, "informative")
    assert settings.early_exit and settings.shortlist and settings.refresh_every > 1
    assert (own.request.settings.steps, own.request.settings.shortlist) == (40, 0)
    assert make_plan(model, fast=True, refresh_every=1).request.settings.shortlist == 0
    stored = tiny_config(PUBLISHED, ONE_LAYER, sample={"fast": True, "refresh_every": 2})
    assert make_plan(model_of(random_model(stored))).request.settings.refresh_every == 2


def test_fast_samples_are_steered_and_do_not_depend_on_the_batch():
    model = random_model(tiny_config(PUBLISHED, AS_PUBLISHED))
    settings = {"fast": True, "refresh_every": 4, "require": ["q"], "num_samples": 32}
    samples = model.generate("a b", batch_size=32, **settings)
    assert all("q" in each.text.split() for each in samples)
    assert max(each.network_calls for each in samples) <= 2 * (10 + 3)
    assert model.generate("a b", batch_size=4, **settings) == samples


@pytest.mark.parametrize(
    "recipe, settings, message",
    [
        ({}, {"fast": True}, "bidirectional context"),
        (SEPARATE, {"refresh_every": 2}, "needs a shortlist"),
        (PUBLISHED, {"shortlist": 4}, "refresh_every above 1"),
        (PUBLISHED, {"fast": True, "shortlist": 4, "refresh_every": 1}, "refresh_every above 1"),
        (PUBLISHED, {"fast": True, "shortlist": 20}, "vocabulary's 20"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(recipe, settings, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        random_model(tiny_config(recipe, ONE_LAYER)).generate(**settings)
