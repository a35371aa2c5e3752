import functools
import itertools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    PLAIN,
    PUBLISHED,
    SEPARATE,
    VOCAB,
    example,
    random_network,
    tiny_config,
)
from scipy import special, stats

from ssd_jax.families.schedules import cosine_schedule
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.families.simplex.sampler import denoise
from ssd_jax.nn.weights import weights_of
from ssd_jax.protocols import Context

ROW = jnp.asarray(np.random.default_rng(1).integers(VOCAB, size=20))
KEY = jax.random.key(3)


def many_blocks(objective, possible_starts):
    keys = jax.random.split(KEY, 4000)
    return jax.jit(jax.vmap(lambda key: objective.draws.in_text(ROW, possible_starts + 1, key)))(
        keys
    )


@pytest.mark.parametrize(
    "recipe, vocab",
    [({}, VOCAB), (PUBLISHED, VOCAB), ({}, 5000)],
    ids=["ours", "published", "sparse"],
)
def test_the_one_pass_loss_equals_the_block_by_block_loss(recipe, vocab):
    config = tiny_config(recipe, ONE_LAYER if vocab > VOCAB else {})
    objective, network = SimplexObjective(config, vocab), random_network(config, vocab)

    @jax.jit
    def run(network, key):
        loss = objective.loss(network, example(ROW, 20), key, False)
        return loss, objective.draws.in_text(ROW, 20, jax.random.split(key)[0]), network.mean_row()

    loss, blocks, mean_row = jax.device_get(run(network, KEY))
    assert len(blocks.starts) == (1 if recipe else 4)

    # Each block alone, with no cache, and a context that holds nothing from the block on.
    losses, row, feedback_of = [], np.asarray(ROW), jax.jit(network.feedback)
    for index, (start, t) in enumerate(zip(blocks.starts, blocks.t, strict=True)):
        context = Context(np.where(np.arange(16) < start, row[:16], 0)[None], start[None])
        noisy = jax.tree.map(operator.itemgetter(slice(index, index + 1)), blocks.noisy)
        inputs = network, context, None, noisy, objective.levels.time[t][None]
        logits = denoise(*inputs, None, mean_row)
        if blocks.fed_back[index] and config.diffusion.self_conditioning:
            logits = denoise(*inputs, feedback_of(logits), mean_row)
        log_probs = special.log_softmax(np.asarray(logits)[0], axis=-1)
        losses.extend(-log_probs[np.arange(4), row[start : start + 4]][t > 0])
    denoising = loss["loss" if recipe else "loss_denoising"]
    assert denoising.sum / denoising.weight == pytest.approx(np.mean(losses), abs=1e-5)
    bands = [total for name, total in loss.items() if "noise" in name]
    np.testing.assert_allclose(np.sum(bands, axis=0), denoising, rtol=1e-5)


@pytest.mark.parametrize("recipe", [{}, PUBLISHED], ids=["ours", "published"])
def test_a_block_sees_the_clean_tokens_before_it_and_no_others(recipe):
    config = tiny_config(recipe)
    objective, network = SimplexObjective(config, VOCAB), random_network(config)
    blocks = jax.device_get(jax.jit(objective.draws.in_text)(ROW, 20, KEY))
    predict = functools.partial(jax.jit(objective.predict), network, blocks=blocks)
    before = np.asarray(predict(ROW).blocks)
    for position in range(20):
        after = np.asarray(predict((np.asarray(ROW) + (np.arange(20) == position)) % VOCAB).blocks)
        changed = (after != before).any(axis=(1, 2))
        np.testing.assert_array_equal(changed, position < blocks.starts)


@pytest.mark.parametrize("possible_starts", [16, 7])
def test_starts_are_uniform(possible_starts):
    starts = many_blocks(SimplexObjective(tiny_config(), VOCAB), possible_starts).starts
    for column in starts.T:
        counts = np.bincount(column)
        assert counts[0] == 0 and len(counts) == possible_starts + 1
        assert stats.chisquare(counts[1:]).pvalue > 1e-3


def test_published_times_are_uniform_and_the_noise_follows_the_papers_formula():
    objective = SimplexObjective(tiny_config(PUBLISHED, diffusion={"timesteps": 5}), VOCAB)
    blocks = jax.device_get(many_blocks(objective, 16))
    counts = np.bincount(blocks.t[:, :, 0].ravel())
    assert counts[0] == 0 and len(counts) == 6 and stats.chisquare(counts[1:]).pvalue > 1e-3

    signal = cosine_schedule(blocks.t / 5)[..., None]
    clean = np.where(blocks.targets[..., None] == np.arange(VOCAB), 5, -5)
    noise = (blocks.noisy - np.sqrt(signal) * clean) / np.sqrt(1 - signal)
    assert stats.kstest(noise.ravel(), stats.norm(scale=5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("diffusion", [{}, {"all_blocks": False}, {"block_size": 5}])
def test_half_of_the_blocks_get_feedback(diffusion):
    objective = SimplexObjective(tiny_config(SEPARATE, diffusion=diffusion), VOCAB)
    assert many_blocks(objective, 15).fed_back.mean() == pytest.approx(0.5, abs=0.02)


def test_training_has_every_pattern_of_times_that_sampling_has():
    blocks = jax.device_get(many_blocks(SimplexObjective(tiny_config(), VOCAB), 16))
    uniform, others = blocks.t[blocks.is_uniform], blocks.t[~blocks.is_uniform]
    assert (uniform == uniform[:, :1]).all() and uniform.min() > 0
    assert not (blocks.fed_back & ~blocks.is_uniform).any() and set(others.ravel()) == {0, 5000}
    patterns = {"".join("c" if t == 0 else "n" for t in block) for block in others}
    # Clean tokens, a gap of noise, the clean tokens after it, and perhaps another gap.
    every = map("".join, itertools.product("cn", repeat=4))
    assert patterns == {x for x in every if re.fullmatch("c*n+(c+n*)?", x)}


def test_a_row_weighs_as_much_as_it_has_starts():
    config = tiny_config(ONE_LAYER, SEPARATE)
    objective, network = SimplexObjective(config, VOCAB), random_network(config)
    weigh = jax.jit(
        jax.vmap(lambda n: objective.loss(network, example(ROW, n), KEY, False)["loss"])
    )
    totals = weigh(jnp.array([0, 5, 9, 20]))
    np.testing.assert_allclose(totals.weight, [0, 1, 2, 4])
    assert totals.sum[0] == 0


def test_remat_changes_no_gradient():
    def gradients(remat):
        config = tiny_config(PLAIN, model={"remat": remat, "dropout": 0.1, "layers": 1})
        objective, network = SimplexObjective(config, VOCAB), random_network(config)
        gradient = jax.grad(lambda x: objective.loss(x, example(ROW, 20), KEY, True)["loss"].sum)
        traced = jax.jit(gradient).trace(network)
        assert ("remat" in str(traced.jaxpr)) == remat
        return jax.device_get(weights_of(traced.lower().compile()(network)))

    plain, recomputed = gradients(False), gradients(True)
    for name in plain:
        assert np.abs(plain[name]).max() > 0, name
        np.testing.assert_allclose(recomputed[name], plain[name], atol=1e-5)
