"""What the arguments of `generate` become. Nearly all of this compiles nothing."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import AUTOREGRESSIVE, DIFFUSION_LM, NO_HEAD, ONE_LAYER, random_word_model, tiny_config

import ssd_jax
from ssd_jax import extend
from ssd_jax.api import model_of
from ssd_jax.sampling.plan import make_plan

pytestmark = pytest.mark.usefixtures("shared_shapes")
HEAD = {"sample": {"verify": True, "min_p": 0.08, "top_p": 0.6}}


def model_with(*changes):
    return random_word_model(tiny_config(ONE_LAYER, *changes))


def plan_for(*changes, **arguments):
    return make_plan(model_of(model_with(*changes)), **arguments)


def first_token(draft):
    return draft.probs[0, 5]


def guides(**settings):
    return [ssd_jax.Guide(first_token, **settings)]


def lengths(texts):
    return list(map(len, texts))


@pytest.mark.parametrize(
    "recipe, steering",
    [
        ({}, {}),
        (HEAD, {}),
        (HEAD, {"rewards": [lengths]}),
        ({}, {"guides": guides()}),
        (AUTOREGRESSIVE, {}),
        (DIFFUSION_LM, {}),
    ],
    ids=["diffusion", "verified", "particles", "guided", "autoregressive", "diffusion-lm"],
)
def test_naming_the_models_own_value_gives_the_same_tokens(recipe, steering):
    model = model_with(recipe)

    def written(**named):
        samples = model.generate("a", num_samples=2, **steering, **named)
        return [(each.tokens, each.network_calls, each.info) for each in samples]

    expected, own = written(), model.config.sample.to_dict()
    for name, value in own.items():
        assert written(**{name: value}) == expected, name
    assert written(**own) == expected


@pytest.mark.parametrize(
    "named", [{"every": 1}, {"during": (0, 1)}, {"strength": 8}, {"rule": extend.DefaultRule()}]
)
def test_naming_a_guides_default_changes_nothing(named):
    usual, found = (plan_for(HEAD, guides=guides(**x)) for x in ({}, named))
    assert found.stages == usual.stages and found.writer.decoder.name == usual.writer.decoder.name
    np.testing.assert_equal(*(jax.tree.leaves(x.writer.guidance) for x in (usual, found)))


@pytest.mark.parametrize(
    "arguments, decoder, attempts",
    [
        ({}, "verified", 1),
        ({"steps": 3}, "verified", 1),
        ({"steps": 4}, "diffusion", 1),
        ({"projection": "multi_hot"}, "diffusion", 1),
        ({"verify": False}, "diffusion", 1),
        ({"next_token": True}, "next_token", 1),
        ({"template": "a ___"}, "verified", 16),
        ({"ban": "a"}, "verified", 1),
        ({"guides": guides(strength=0)}, "verified", 1),
        ({"guides": guides(strength=3)}, "diffusion", 8),
        ({"guides": guides(), "temperature": 0, "verify": True}, "verified", 1),
        ({"guides": guides(every=2)}, "diffusion", 8),
        ({"guides": guides(weight=9)}, "diffusion", 1),
        ({"guides": guides(weight=9), "verify": True}, "verified", 1),
        ({"rewards": [lengths]}, "verified", 1),
        ({"rewards": [lengths], "resample_every": 4}, "verified", 1),
    ],
)
def test_the_decoder_and_the_attempts(arguments, decoder, attempts):
    plan = plan_for(HEAD, **arguments)
    assert plan.writer.decoder.name == decoder
    assert max((stage.attempts for stage in plan.stages), default=1) == attempts


@pytest.mark.parametrize(
    "recipe, arguments, message",
    [
        (HEAD, {"verify": True, "steps": 4}, "Only diffusion takes steps.*--verify false"),
        (HEAD, {"next_token": True, "guides": guides(every=2)}, "during and every"),
        ({}, {"draft_length": 2}, "--verify true"),
        (NO_HEAD, {"verify": True}, "no next-token head"),
        (NO_HEAD, {"template": "a ___", "attempts": 2}, "next-token head"),
        ({}, {"verify": True, "next_token": True}, "not both"),
        ({}, {"verify": True, "projection": "multi_hot"}, "multi_hot is for diffusion"),
        ({}, {"verify": True, "draft_length": -1}, "draft_length"),
        (AUTOREGRESSIVE, {"verify": True}, "has no setting verify"),
        (AUTOREGRESSIVE, {"steps": 4}, "has no setting steps"),
        (AUTOREGRESSIVE, {"projection": "multi_hot"}, "has no multi_hot"),
    ],
)
def test_a_setting_of_another_decoder_is_refused(recipe, arguments, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        plan_for(recipe, **arguments)


@pytest.mark.parametrize("named", [{}, {"strength": 3}, {"every": 1}, {"during": (0, 1)}])
def test_a_classifier_leaves_the_decoder_alone(shallow_classifier, named):
    guide = ssd_jax.Classifier(shallow_classifier).guide(0, **named)
    plan = plan_for(HEAD, guides=[guide])
    assert (plan.writer.decoder.name, plan.stages[0].attempts) == ("verified", 8)


def test_no_draft_is_made_that_a_resampling_would_cut():
    plans = (plan_for(HEAD, rewards=[lengths], draft_length=7, resample_every=x) for x in (1, 4))
    assert [each.writer.decoder.draft_length for each in plans] == [0, 3]


def test_the_heads_text_is_not_taken_for_diffusions(caplog):
    plan_for(HEAD, steps=3)
    assert "add --verify false" in caplog.text


def test_particles_draw_from_more_tokens_unless_the_user_changed_the_cut():
    def cuts(**arguments):
        settings = dataclasses.asdict(
            plan_for(HEAD, rewards=[lengths], **arguments).request.settings
        )
        return [round(settings["min_p"], 6), round(settings["top_p"], 6)]

    assert cuts() == [0.02, 0.9] and cuts(top_p=0.5) == [0.08, 0.5]
    assert cuts(best_of=4) == cuts(search=extend.Particles(widening=0)) == [0.08, 0.6]
