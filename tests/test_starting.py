"""The authors' checkpoint, and runs that start from trained weights."""

import shutil
import sys

import jax
import numpy as np
import pytest
from helpers import PLAIN, PUBLISHED, REFERENCE, merged, run_config, tiny_values, write_wordpiece
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax import convert

EXPECTED = np.load(REFERENCE / "expected.npz")
TENSORS = load_file(REFERENCE / "ssdlm_tensors.safetensors")
WORD_TABLE = TENSORS["roberta.embeddings.word_embeddings.weight"]


def one_step_from(name, *changes):
    """Its model section has another shape than the weights, which must win."""
    return tiny_values(
        PLAIN,
        {
            "model": {"init_from": str(name), "layers": 1, "dropout": 0.1},
            "data": {"toy_documents": 20, "pack": True, "validation_fraction": 0.0},
            "optimizer": {"name": "adamw", "learning_rate": 1e-3, "warmup_steps": 0, "ema": 0.0},
            "train": {"steps": 1, "batch_size": 2, "eval_samples": 0},
        },
        *changes,
    )


def assert_one_step_away(found, start):
    # Adam's first step moves each weight by about the learning rate, at most.
    assert 5e-4 < np.abs(np.asarray(found) - np.asarray(start)).max() < 1.1e-3


@pytest.fixture
def roberta(tmp_path):
    pickles = shutil.ignore_patterns("*.pt", "*.bin")
    folder = shutil.copytree(REFERENCE / "ssdlm", tmp_path / "roberta", ignore=pickles)
    tensors = {name: x for name, x in TENSORS.items() if name.startswith(("roberta", "lm_head"))}
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_run_starts_from_a_masked_lm_and_resumes_without_it(roberta, tmp_path):
    config = one_step_from(roberta, PUBLISHED)
    params = ssd_jax.fit(config, tmp_path / "run").params
    assert_one_step_away(params["word_table"], WORD_TABLE)
    assert_one_step_away(params["simplex_table"], WORD_TABLE)
    shutil.rmtree(roberta)
    resumed = ssd_jax.fit(config, tmp_path / "run").params
    np.testing.assert_array_equal(resumed["word_table"], params["word_table"])


def test_a_run_starts_from_another_run(finished_run, tmp_path):
    before = ssd_jax.load(finished_run)
    after = ssd_jax.fit(one_step_from(finished_run), tmp_path)
    assert after.encode("A shy fox") == before.encode("A shy fox")
    assert_one_step_away(after.params["simplex_table"], before.params["simplex_table"])


def test_what_the_weights_can_not_do_is_refused(roberta, finished_run, tmp_path):
    with pytest.raises(ssd_jax.InputError, match="has 64 positions"):
        ssd_jax.fit(one_step_from(roberta, {"model": {"max_length": 65}}), tmp_path / "run")
    with pytest.raises(ssd_jax.InputError, match="set diffusion.simplex_scale=5"):
        changes = {"model": {"init_from": str(finished_run)}, "diffusion": {"simplex_scale": 2}}
        ssd_jax.fit(merged(run_config(), changes), tmp_path / "run")
    with pytest.raises(ssd_jax.InputError, match="for other tokens"):
        write_wordpiece(tmp_path)
        changes = {"tokenizer": {"kind": "hub", "name": str(tmp_path)}}
        ssd_jax.fit(one_step_from(roberta, changes), tmp_path / "run")
    with pytest.raises(ssd_jax.InputError, match="not a masked LM"):
        ssd_jax.fit(one_step_from(REFERENCE / "classifier"), tmp_path / "run")
    with pytest.raises(ssd_jax.InputError, match="not a masked LM"):
        ssd_jax.load(REFERENCE / "classifier")
    assert not (tmp_path / "run").exists()


def test_the_authors_pickles_need_torch_and_say_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ssd_jax.InputError, match="is a pickle.*`torch` extra"):
        ssd_jax.load(REFERENCE / "ssdlm")


@pytest.mark.torch
def test_the_authors_checkpoint_samples_and_converts(tmp_path, monkeypatch):
    model = ssd_jax.load(REFERENCE / "ssdlm")
    logits = model.denoise(EXPECTED["context"], 5 * EXPECTED["greedy_noise"][0, 0], [1.0])
    np.testing.assert_allclose(logits, EXPECTED["greedy_logits"][0, 0], atol=5e-5, rtol=0)
    samples = model.generate("The food", steps=2, stop_at_end=False)
    assert len(samples[0].tokens) == 50

    convert.main([f"--model={REFERENCE}/ssdlm", f"--output={tmp_path}/new"])
    monkeypatch.setitem(sys.modules, "torch", None)
    converted = ssd_jax.load(tmp_path / "new")
    assert converted.generate("The food", steps=2, stop_at_end=False) == samples
    np.testing.assert_equal(*(jax.device_get(x.params) for x in (converted, model)))


@pytest.mark.torch
def test_the_authors_checkpoint_fine_tunes(tmp_path):
    params = ssd_jax.fit(one_step_from(REFERENCE / "ssdlm"), tmp_path).params
    assert_one_step_away(params["simplex_table"], TENSORS["embed_sum_layer.weight"].T)
    assert_one_step_away(params["time_bias"], TENSORS["timestep_layer.bias"])
