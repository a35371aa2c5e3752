"""The joint projection: its draws, its settling, its calls, and guidance by draws."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    ONE_LAYER,
    SEPARATE,
    VOCAB,
    example,
    random_model,
    random_network,
    step_at,
    tiny_config,
)
from scipy import special, stats

import ssd_jax
from ssd_jax import extend
from ssd_jax.families.simplex.distillation import joint_losses
from ssd_jax.families.simplex.joint import JointSampler, JointState
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.protocols import Context

pytestmark = pytest.mark.usefixtures("shared_shapes")

CONFIG = tiny_config()
ROW = np.random.default_rng(1).integers(VOCAB, size=20)
TO_THE_LIMIT = {"stop_at_end": False, "num_samples": 8}


@pytest.fixture(scope="module")
def network():
    return random_network(CONFIG)


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER, data={"pack": True}))


def sampler_of(network, **settings):
    return JointSampler.create(network, dataclasses.replace(CONFIG.sample, **settings))


def contexts(lengths):
    lengths = np.asarray(lengths)
    return Context(np.where(np.arange(16)[None] < lengths[:, None], ROW[None, :16], 0), lengths)


def log_probs_at(prediction, position, tokens):
    logits = prediction.logits[:, position] + prediction.joint.correction(position, tokens)
    return jax.nn.log_softmax(logits)


def test_sampling_draws_from_the_distributions_that_training_scores(network):
    objective, sampler = SimplexObjective(CONFIG, VOCAB), sampler_of(network)

    @jax.jit
    def trained(key):
        blocks = objective.draws.in_text(jnp.asarray(ROW), 20, key)
        hidden, clean, _ = objective.predict(network, jnp.asarray(ROW), blocks)
        return blocks, joint_losses(network, jnp.asarray(ROW), clean, hidden, blocks).of_truth

    @jax.jit
    def sampled(context, state, number):
        step = step_at(0, jax.random.split(jax.random.key(0), 4), context)._replace(number=number)
        prediction = sampler.predict(sampler.prefill(context), state, step)
        found = jnp.stack([log_probs_at(prediction, n, state.tokens) for n in range(4)], axis=1)
        return -jnp.take_along_axis(found, state.tokens[..., None], axis=2)[..., 0]

    first_steps = 0
    for seed in range(8):
        blocks, expected = jax.device_get(trained(jax.random.key(seed)))
        inputs = contexts(blocks.starts), JointState(blocks.targets, blocks.t == 0)
        is_open = (blocks.t > 0) & ~blocks.is_uniform[:, None]
        np.testing.assert_allclose(sampled(*inputs, 1)[is_open], expected[is_open], atol=1e-4)
        # The pass that encodes the context takes the first step, when no position is settled.
        first_steps += (is_pure := is_open.all(axis=1)).sum()
        np.testing.assert_allclose(sampled(*inputs, 0)[is_pure], expected[is_pure], atol=1e-4)
    assert first_steps


def test_pairs_of_tokens_are_as_frequent_as_their_joint_probability(network):
    sampler, count = sampler_of(network, top_p=1.0), 20_000
    context = contexts([5])

    @jax.jit
    def run():
        keys = jax.random.split(jax.random.key(0), count)[:, None]
        state, cache = sampler.init(keys[0]), sampler.prefill(context)
        predict = lambda key: sampler.predict(cache, state, step_at(0, key, context))  # noqa: E731
        firsts, one = jnp.arange(VOCAB)[:, None, None] * jnp.ones((1, 1, 4), int), predict(keys[0])
        seconds = jax.vmap(lambda tokens: log_probs_at(one, 1, tokens)[0])(firsts)
        drawn = jax.vmap(lambda key: predict(key).choose().tokens[0])(keys)
        return drawn, jnp.exp(log_probs_at(one, 0, firsts[0])[0][:, None] + seconds)

    drawn, probs = jax.device_get(run())
    separate = probs.sum(axis=1)[:, None] * probs.sum(axis=0)[None]
    assert np.abs(probs - separate).sum() > 0.1  # or the test couldn't tell the two apart
    counts = np.bincount(drawn[:, 0] * VOCAB + drawn[:, 1], minlength=VOCAB**2)
    expected = count * probs.ravel().astype(float) / probs.sum(dtype=float)
    pooled = [np.append(x[expected >= 5], x[expected < 5].sum()) for x in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-3


def test_a_cache_that_grows_by_a_block_equals_one_made_afresh(network):
    sampler = sampler_of(network)

    @jax.jit
    def both():
        earlier = sampler.prefill(contexts([3, 9]))
        return sampler.prefill(contexts([7, 13]), earlier), sampler.prefill(contexts([7, 13]))

    grown, fresh = both()
    np.testing.assert_allclose(grown.first_step, fresh.first_step, atol=1e-4)


def test_the_expected_error_learns_from_the_head_and_the_head_not_from_it(network):
    objective = SimplexObjective(CONFIG, VOCAB)

    @jax.jit
    def gradients(clean):
        blocks = objective.draws.in_text(jnp.asarray(ROW), 20, jax.random.key(0))
        hidden = objective.predict(network, jnp.asarray(ROW), blocks).blocks

        def total(network, clean):
            losses = joint_losses(network, jnp.asarray(ROW), clean, hidden, blocks)
            return (losses.trained + losses.of_error).sum()

        return jax.grad(total, (0, 1))(network, clean)

    of_network, of_clean = gradients(jnp.asarray(special.erf(np.arange(19 * 16.0)).reshape(19, 16)))
    assert np.any(of_network.drafter.joint_error[...]) and not np.any(of_clean)


def test_a_row_with_no_text_has_no_weight(network):
    loss = jax.jit(
        lambda x: SimplexObjective(CONFIG, VOCAB).loss(
            x, example(jnp.asarray(ROW), 0), jax.random.key(0), False
        )
    )
    assert all(tuple(each) == (0, 0) for each in loss(network).values())


def test_a_step_settles_its_share_of_the_block_and_never_changes_it(model):
    for each in model.generate(steps=2, tolerance=0, trajectory=True, **TO_THE_LIMIT):
        assert each.network_calls == 4  # two blocks, whose contexts need no calls of their own
        assert all(first[:2] == second[:2] for first, second in each.trajectory.blocks)
    assert any(x[2:] != y[2:] for x, y in each.trajectory.blocks)


def test_a_sample_is_the_same_at_any_batch_size(model):
    arguments = {"prompts": ["", "a b c", "q p o n m l k j i"], "num_samples": 3}
    assert model.generate(**arguments, batch_size=2) == model.generate(**arguments)


def test_a_higher_tolerance_takes_fewer_calls(model):
    calls = [
        np.mean([x.network_calls for x in model.generate(steps=4, tolerance=n, **TO_THE_LIMIT)])
        for n in (0, 2, 1e9)
    ]
    assert 8 == calls[0] > calls[1] > calls[2] == 2


def test_the_papers_projections_count_a_call_for_each_context(model):
    for each in model.generate(projection="sampling", early_exit=0, **TO_THE_LIMIT):
        assert each.network_calls == 2 * (3 + 1)


@pytest.mark.parametrize(
    "config, settings, message",
    [
        ({}, {"projection": "joint", "placement": "uniform"}, "takes no placement"),
        ({}, {"projection": "joint", "verify": True}, "joint is for diffusion"),
        ({}, {"projection": "greedy", "tolerance": 2.0}, "tolerance is for the joint"),
        ({}, {"temperature": 0, "best_of": 2}, "would all be the same"),
        ({}, {"tolerance": 2.0, "rewards": [len]}, "takes the place of tolerance"),
        (SEPARATE, {"projection": "joint"}, "has no joint projection"),
        (SEPARATE, {"tolerance": 2.0}, "tolerance is for the joint"),
        (AUTOREGRESSIVE, {"projection": "joint"}, "has no joint projection"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(config, settings, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        random_model(tiny_config(config)).stream(**settings)


def test_it_needs_a_head_and_is_off_without_one(tmp_path):
    assert not tiny_config(diffusion={"next_token_weight": 0.0}).diffusion.joint_projection
    with pytest.raises(ssd_jax.InputError, match="learns from the next-token head"):
        ssd_jax.fit({"diffusion": {"next_token_weight": 0.0, "joint_projection": True}}, tmp_path)


def test_a_guide_may_take_the_log_of_a_settled_position(model):
    guide = ssd_jax.Guide(lambda draft: jnp.log(draft.probs[:, 5]).mean(), rule=extend.Rule())
    guided, plain = (model.generate(guides=x, attempts=1, **TO_THE_LIMIT) for x in ([guide], []))
    assert sum(x.tokens.count(5) for x in guided) > sum(x.tokens.count(5) for x in plain)


def test_more_draws_give_a_higher_score_and_keep_the_constraints(model, shallow_classifier):
    classifier = ssd_jax.Classifier(shallow_classifier)

    def drawn(draws):
        rule = extend.DefaultRule(draws=draws)
        guide = classifier.guide(1, rule=rule, confidence=0.999999)
        return model.generate(guides=[guide], ban="a", num_samples=32, max_new_tokens=4)

    few, many = drawn(1), drawn(12)
    assert all(x.info["attempts"] == 1 and "a" not in x.text.split() for x in few + many)
    scores = [[x.info["scores"]["guide_1"] for x in each] for each in (many, few)]
    assert stats.mannwhitneyu(*scores, alternative="greater").pvalue < 0.01
