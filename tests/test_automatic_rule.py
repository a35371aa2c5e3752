"""The rule that a guide follows when it is given no settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ONE_LAYER, VOCAB, random_model, step_at, tiny_config

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.guidance import gradient
from ssd_jax.guidance.guide import spec_of
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.guidance.tilt import tilt
from ssd_jax.protocols import Context
from ssd_jax.sampling.request import check_request


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_raises_a_token_once_and_only_where_it_is_plausible(seed):
    rng = np.random.default_rng(seed)
    logits, gain = 2 * rng.normal(size=(4, VOCAB)), rng.uniform(-1, 1, size=(4, VOCAB))
    context = rng.permutation(VOCAB)[:8]
    shift = np.asarray(jax.jit(tilt)(8.0, gain, logits, context, 5))

    assert (shift > 0).sum(axis=0).max() == 1 and shift[:, context[:5]].max() <= 0
    is_plausible = np.exp(logits - logits.max(axis=1, keepdims=True)) >= 0.05
    for row, plausible in zip(shift, is_plausible, strict=True):
        assert row[~plausible].max() <= row[plausible].min()


def test_a_guide_stops_for_good_once_its_goal_is_met():
    spec = spec_of(ssd_jax.Guide(lambda draft: draft.probs[0, 0]))
    guidance = gradient.LogitGuidance((spec.bind(steps=1).replace(met_at=0.3),))
    step = step_at(0, np.zeros(2), Context(jnp.ones((2, 4), int), jnp.ones(2, int)))

    @jax.jit
    def is_shifted(logits, states):
        prediction, states = guidance(TokenPrediction(logits, 1.0, None, None), step, states)
        return (prediction.logits != logits).any(axis=(1, 2)), states

    flat = jnp.zeros((2, 1, 4))  # which scores 0.25
    first, states = is_shifted(flat.at[1, 0, 0].set(1), gradient.first_states([spec], 2, (1, 4)))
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
    assert sorted(times) == [0.5] * 3 + [0.75] * 3 + [1.0] * 3
    assert "no gradient" not in caplog.text


def test_a_guide_with_no_gradient_is_named_and_points_to_rewards(model, caplog):
    smooth = ssd_jax.Guide(lambda draft: draft.probs[0, 0])
    stepped = ssd_jax.Guide(lambda draft: (draft.probs.argmax(axis=1) == 5).mean())
    model.generate(guides=[smooth, stepped], num_samples=2, max_new_tokens=4, attempts=1)
    assert caplog.text.count("has no gradient") == 1
    assert "Guide 2 has no gradient" in caplog.text and "rewards=" in caplog.text


def test_a_guide_in_plain_python_points_to_rewards(model):
    with pytest.raises(ssd_jax.InputError, match="written in JAX.*rewards="):
        model.generate(guides=[ssd_jax.Guide(lambda draft: np.asarray(draft.probs).sum())])


@pytest.mark.parametrize(
    "settings, uses_head, attempts",
    [
        ({}, True, 8),
        ({"context": False}, False, 8),
        ({"strength": 8}, False, 1),
        ({"weight": 100}, False, 1),
        ({"during": (0, 1)}, False, 1),
        ({"every": 1}, False, 1),
    ],
)
def test_any_setting_turns_the_rule_off(shallow_classifier, settings, uses_head, attempts):
    model = random_model(tiny_config(ONE_LAYER, sample={"verify": True}))
    guide = ssd_jax.Classifier(shallow_classifier).guide(0, **settings)
    request = check_request(model_of(model), guides=[guide])
    assert (request.settings.next_token, request.attempts) == (uses_head, attempts)
