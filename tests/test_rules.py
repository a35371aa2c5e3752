"""The rules by which a gradient changes the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    VOCAB,
    guide_states,
    logit_guidance,
    random_model,
    step_at,
    tiny_config,
)
from scipy import special

import ssd_jax
from ssd_jax.extend import DefaultRule, Rule
from ssd_jax.guidance import gradient
from ssd_jax.guidance.encoders.confidence import default_confidence
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.protocols import Context


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_raises_a_token_once_and_only_where_it_is_plausible(seed):
    rng = np.random.default_rng(seed)
    logits, gain = 2 * rng.normal(size=(4, VOCAB)), rng.uniform(-1, 1, size=(4, VOCAB))
    context = rng.permutation(VOCAB)[:8]
    shift = np.asarray(jax.jit(DefaultRule().shift)(8.0 * gain, logits, Context(context, 5)))

    assert (shift > 0).sum(axis=0).max() == 1 and shift[:, context[:5]].max() <= 0
    is_plausible = np.exp(logits - logits.max(axis=1, keepdims=True)) >= 0.05
    for row, plausible in zip(shift, is_plausible, strict=True):
        assert row[~plausible].max() <= row[plausible].min()


def test_a_guide_stops_for_good_once_its_goal_is_met():
    (guide,) = logit_guidance([ssd_jax.Guide(lambda draft: draft.probs[0, 0])]).guides
    guidance = gradient.LogitGuidance((guide.replace(goal=0.3),))
    step = step_at(0, np.zeros(2), Context(jnp.ones((2, 4), int), jnp.ones(2, int)))

    @jax.jit
    def is_shifted(logits, states):
        prediction, states = guidance(TokenPrediction(logits, 1.0, None, None), step, states)
        return (prediction.logits != logits).any(axis=(1, 2)), states

    flat = jnp.zeros((2, 1, 4))  # which scores 0.25
    first, states = is_shifted(flat.at[1, 0, 0].set(1), guide_states((2, 1, 4)))
    assert first.tolist() == is_shifted(flat, states)[0].tolist() == [True, False]


def test_a_block_takes_three_gradients_and_padding_takes_none(model, caplog, monkeypatch):
    monkeypatch.setattr(gradient, "_ROWS_AT_ONCE_ON_A_CPU", 1)
    times = []

    def watched(draft):
        jax.debug.callback(lambda x, _: times.append(round(float(x), 3)), draft.time, draft.probs)
        return draft.probs[0, 0]

    settings = {"steps": 20, "max_new_tokens": 4, "placement": "uniform", "attempts": 1}
    model.generate(guides=[ssd_jax.Guide(watched)], num_samples=3, **settings)  # in a batch of 4
    jax.effects_barrier()
    assert sorted(times) == [0.45] * 3 + [0.75] * 3 + [1.0] * 3
    assert "no gradient" not in caplog.text


def test_a_guide_with_no_gradient_is_named_and_points_to_rewards(toy, caplog):
    smooth = ssd_jax.Guide(lambda draft: draft.probs[0, 0])
    stepped = ssd_jax.Guide(lambda draft: (draft.probs.argmax(axis=1) == 5).mean())
    toy.generate(guides=[smooth, stepped], num_samples=2, max_new_tokens=4, attempts=1)
    assert caplog.text.count("has no gradient") == 1
    assert "Guide 2 has no gradient" in caplog.text and "rewards=" in caplog.text


def test_a_guide_in_plain_python_points_to_rewards(model):
    with pytest.raises(ssd_jax.InputError, match="written in JAX.*rewards="):
        model.generate(guides=[ssd_jax.Guide(lambda draft: np.asarray(draft.probs).sum())])


@pytest.mark.parametrize(
    "settings, guided, fresh",
    [
        ({}, range(17), [0, 5, 11]),
        ({"every": 1, "during": (0, 1), "strength": 8}, range(17), [0, 5, 11]),
        ({"every": 2, "during": (0.5, 1)}, [10, 12, 14, 16, 18], [10, 12, 16]),
        ({"rule": DefaultRule(gradients=2, unguided_share=0.5)}, range(10), [0, 5]),
        ({"weight": 1, "every": 8}, [0, 8, 16], [0, 8, 16]),
    ],
)
def test_settings_adjust_the_steps_of_the_rule(settings, guided, fresh):
    (guide,) = logit_guidance([ssd_jax.Guide(abs, **settings)], steps=20).guides
    assert np.flatnonzero(guide.active).tolist() == list(guided)
    assert np.flatnonzero(guide.fresh).tolist() == fresh


@pytest.mark.parametrize(
    "rule", [DefaultRule(plausible=2.0), DefaultRule(gradients=0), DefaultRule]
)
def test_a_bad_rule(rule):
    with pytest.raises(ssd_jax.InputError, match="must be|is an instance"):
        ssd_jax.Guide(abs, rule=rule)


def test_the_confidence_that_a_label_needs_follows_the_classifiers_own():
    def needed(odds):
        return special.logit(default_confidence(lambda _: special.log_expit(odds)))

    swings = np.linspace(-5, 7, 24)
    assert needed(swings) > 7 and needed(swings) == pytest.approx(needed(-swings))
    assert needed(swings / 3) == pytest.approx(needed(swings) / 3)  # the same texts then pass
    for calibrated_or_one_sided in (swings / 20, swings - 8, swings + 6):
        assert special.expit(needed(calibrated_or_one_sided)) == pytest.approx(0.8)


def test_rules_that_differ_only_in_their_code_get_programs_of_their_own(model):
    def forcing(token):
        class Forcing(Rule):
            def shift(self, step, logits, context):
                return 1e4 * jax.nn.one_hot(jnp.full(len(logits), token), logits.shape[1])

        return Forcing()

    for token in 5, 6:
        guide = ssd_jax.Guide(first_probability, rule=forcing(token))
        (sample,) = model.generate(guides=[guide], attempts=1, max_new_tokens=2)
        assert sample.tokens == [token, token]


def first_probability(draft):
    return draft.probs[0, 0]
