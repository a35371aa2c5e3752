"""How the drafts of a converted causal model are trained, and when they are made at all."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    SEPARATE,
    TESTS,
    VOCAB,
    all_logits,
    example,
    random_model,
    random_network,
    tiny_config,
    tiny_values,
)

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.config.files import chosen_values
from ssd_jax.config.sections import SampleConfig, check_config
from ssd_jax.families.simplex.distillation import own_sample
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.guidance.projection import Projection
from ssd_jax.nn.weights import weights_of
from ssd_jax.sampling.decoders.draft_length import quickest_draft
from ssd_jax.storage.stored import read_header
from ssd_jax.utils import backend

FROZEN = {"model": {"layers": 1, "adapter_rank": 2}, "diffusion": {"joint_projection": False}}
TOKENS = np.random.default_rng(0).integers(VOCAB, size=20)


def for_drafts(config):
    return config.diffusion.shift_labels, config.diffusion.own_samples


def test_only_a_new_model_that_only_drafts_gets_these_by_default():
    assert for_drafts(tiny_config(FROZEN)) == (True, True)
    assert for_drafts(tiny_config(FROZEN, diffusion={"own_samples": False})) == (True, False)
    for change in {"model": {"adapt_context": True}}, {"diffusion": {"joint_projection": True}}:
        assert for_drafts(tiny_config(FROZEN, change)) == (False, False)
    stored, _ = read_header({"format_version": 2, "config": tiny_values(FROZEN)}, "old")
    assert for_drafts(stored) == (False, False)


def test_a_copy_of_a_config_can_turn_them_off():
    copy = dataclasses.asdict(tiny_config(FROZEN))
    copy["diffusion"]["own_samples"] = False
    assert for_drafts(check_config(chosen_values(copy))) == (True, False)


def test_own_samples_need_a_frozen_head(tmp_path):
    with pytest.raises(ssd_jax.InputError, match="is for a frozen head"):
        ssd_jax.fit(tiny_values(diffusion={"own_samples": True}), tmp_path)


def test_a_row_becomes_its_prompt_and_the_heads_own_text():
    network, greedy = random_network(tiny_config(FROZEN)), SampleConfig(temperature=0)
    write = jax.jit(jax.vmap(own_sample, (None, None, None, None, 0)))
    keys = jax.random.split(jax.random.key(0), 8)
    rows = np.array(write(network, TOKENS, np.int32(16), Projection.create(greedy), keys))
    for row in rows:
        is_greedy = row[1:] == np.argmax(all_logits(network, row), axis=1)[:-1]
        assert row[0] == TOKENS[0] and is_greedy[4:15].all() and (row[16:] == TOKENS[16:]).all()
    assert len(np.unique(rows, axis=0)) > 1


def test_with_shifted_labels_sampling_reads_a_block_as_training_does():
    network, starts = random_network(tiny_config(FROZEN, model={"layers": 2})), np.array([1, 7])
    blocks = np.random.default_rng(1).normal(size=(2, 4, 16)).astype(np.float32)

    @jax.jit
    def both(network, tokens, starts, blocks):
        trained, _ = network(tokens, network.prefill(tokens), starts, blocks)
        return trained, network.read_with_blocks(None, tokens, np.int32(0), starts, blocks)[1]

    trained, sampled = both(network, TOKENS[:12], starts, blocks)
    np.testing.assert_allclose(trained, sampled, atol=1e-5)
    assert trained.shape == blocks.shape


def test_the_loss_of_drafts_reaches_the_adapters():
    config = tiny_config(FROZEN, diffusion={"self_conditioning": False})
    objective, row = SimplexObjective(config, VOCAB), example(TOKENS, np.int32(20))

    def loss(network, row):
        return objective.loss(network, row, jax.random.key(0), False)["loss_draft"].sum

    gradients = weights_of(jax.jit(jax.grad(loss))(random_network(config), row))
    assert all(x.any() for name, x in gradients.items() if name.endswith(".up"))


def test_drafts_are_made_only_where_they_save_time():
    small = model_of(random_model(tiny_config(ONE_LAYER)))
    large = dataclasses.replace(small, network=[jax.ShapeDtypeStruct((10**8,), np.dtype("f4"))])
    converted = dataclasses.replace(large, config=tiny_config(FROZEN))
    cases = (small, 1), (large, 1), (large, 8), (converted, 1), (large, 64)
    with backend.planned("cpu", jax.devices()):
        assert [quickest_draft(*each) for each in cases] == [0, 7, 0, 0, 0]
    with backend.planned("gpu", jax.devices()):
        assert [quickest_draft(*each) for each in cases] == [7, 7, 7, 7, 0]


def test_a_sample_says_how_long_its_drafts_were():
    model = random_model(tiny_config(ONE_LAYER, SEPARATE))
    (chosen,), (given,) = (model.generate(verify=True, **x) for x in ({}, {"draft_length": 2}))
    assert chosen.tokens == given.tokens
    assert (chosen.info["draft_length"], given.info["draft_length"]) == (0, 2)


def test_a_stored_default_length_becomes_a_choice():
    assert ssd_jax.load(TESTS / "stored/v2-head/export").config.sample.draft_length == 0
