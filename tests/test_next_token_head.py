"""Training with a next-token head: its loss, its drafter, and which runs get one."""

import copy
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from helpers import (
    NO_HEAD,
    ONE_LAYER,
    PUBLISHED,
    SEPARATE,
    TESTS,
    VOCAB,
    config_flags,
    example,
    merged,
    random_model,
    random_network,
    run_config,
    tiny_config,
)
from scipy import special

import ssd_jax
from ssd_jax import train
from ssd_jax.config.files import chosen_values
from ssd_jax.families.registry import check_training_config, family_of
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.nn.weights import weights_of
from ssd_jax.protocols import Example

ROW, KEY = jax.numpy.array(np.random.default_rng(1).integers(VOCAB, size=20)), jax.random.key(3)


def mean(total):
    return total.sum / total.weight


@pytest.mark.parametrize("length, given", [(20, 0), (9, 0), (9, 4)])
def test_the_loss_adds_each_scored_tokens_cross_entropy_to_the_denoising_loss(length, given):
    config = tiny_config(ONE_LAYER, SEPARATE, diffusion={"next_token_weight": 0.5})
    network, row = random_network(config), Example(ROW, length, np.arange(20) >= given)
    with_head, without = (
        jax.jit(SimplexObjective(each, VOCAB).loss, static_argnums=3)(network, row, KEY, False)
        for each in (config, tiny_config(ONE_LAYER, NO_HEAD))
    )
    logits = jax.jit(lambda x: x.logits(x.encode_causally(ROW)[0]))(network)
    logs = [special.log_softmax(logits[n - 1])[ROW[n]] for n in range(max(given, 1), length)]
    np.testing.assert_allclose(with_head["loss_next_token"], [-sum(logs), len(logs)], rtol=1e-5)
    np.testing.assert_allclose(with_head["loss_denoising"], without["loss"], rtol=1e-5)
    if not given:
        assert mean(with_head["loss"]) == pytest.approx(mean(without["loss"]) - np.mean(logs) / 2)


def test_the_drafters_loss_trains_the_drafter_alone():
    config = tiny_config(ONE_LAYER)
    objective, row = SimplexObjective(config, VOCAB), example(ROW, 20)
    gradient = jax.grad(lambda x: objective.loss(x, row, KEY, True)["loss_draft"].sum)
    for name, values in weights_of(jax.jit(gradient)(random_network(config))).items():
        assert np.any(values) == (name.startswith("drafter.") and "error" not in name), name


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_head_is_on_by_default_only_with_a_causal_context(copied):
    def weight(config):
        return check_training_config(chosen_values(config)).diffusion.next_token_weight

    config = copied(ssd_jax.default_config())
    config.data.toy_documents = 10
    assert weight(config) == 1 and weight(ssd_jax.load_config("ssdlm_paper")) == 0
    config.diffusion.update(PUBLISHED["diffusion"])
    assert weight(config) == 0
    config.diffusion.next_token_weight = 1.0
    with pytest.raises(ssd_jax.InputError, match="show each token the next one"):
        weight(config)


def test_asking_a_stored_run_for_a_head_is_refused_and_not_ignored(tmp_path):
    run = shutil.copytree(TESTS / "stored/v1/run", tmp_path / "run")
    flags = config_flags(json.loads((run / "run.json").read_text())["config"])
    assert "--config.diffusion.next_token_weight=1.0" in flags
    with pytest.raises(ssd_jax.InputError, match="next_token_weight"):
        train.main([*flags, f"--workdir={run}"])


def test_a_model_with_a_head_can_start_a_run_without_one_and_the_reverse(tmp_path):
    random_model(tiny_config(sample={"verify": True})).save(tmp_path / "head")
    random_model(tiny_config(NO_HEAD)).save(tmp_path / "none")
    for name, change in [("head", NO_HEAD), ("none", {})]:
        start = {"model": {"init_from": str(tmp_path / name)}}
        config = check_training_config(merged(run_config(), start, change))
        found = family_of(config).start(config, None)
        assert not found.sample.verify and not any("drafter" in each for each in found.weights)


def test_a_stored_head_still_scores_and_drafts_as_it_did():
    expected = json.loads((TESTS / "stored/v2-head/expected.json").read_text())
    model = ssd_jax.load(TESTS / "stored/v2-head/export")
    assert model.log_prob(expected["prompt"])[0] == pytest.approx(expected["log_prob"], abs=1e-4)
    (sample,) = model.generate(expected["prompt"], verify=True, draft_length=7, stop_at_end=False)
    assert [sample.tokens, sample.network_calls] == expected["verified"]
