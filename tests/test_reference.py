"""Against the numbers that the SSD-LM authors' code computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PUBLISHED, REFERENCE, merged, tiny_config, tiny_values
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax.data.tokenizer import from_hub
from ssd_jax.families.base import Context
from ssd_jax.families.simplex import schedule
from ssd_jax.families.simplex.process import to_simplex
from ssd_jax.families.simplex.projections import multi_hot
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.storage.roberta import convert_roberta
from ssd_jax.storage.stored import StoredModel

EXPECTED = dict(np.load(REFERENCE / "expected.npz"))
TENSORS = load_file(REFERENCE / "ssdlm_tensors.safetensors")
SHAPE = {"model": {"layers": 2, "width": 32, "heads": 4, "mlp_width": 64, "max_length": 64}}
CONFIG = tiny_config(
    PUBLISHED, SHAPE, sample={"steps": 6, "placement": "uniform", "projection": "greedy"}
)


@pytest.fixture(scope="module")
def model():
    weights = convert_roberta(TENSORS, CONFIG.model) | {
        "simplex_table": TENSORS["embed_sum_layer.weight"].T,
        "time_slope": TENSORS["timestep_layer.weight"][:, 0],
        "time_bias": TENSORS["timestep_layer.bias"],
    }
    return ssd_jax.LanguageModel(StoredModel(CONFIG, from_hub(str(REFERENCE / "ssdlm")), weights))


def test_the_samplers_steps_give_the_authors_logits_and_tokens(model, monkeypatch):
    recorded = iter(EXPECTED["greedy_noise"].reshape(-1, 1, 4, 320))
    monkeypatch.setattr(SimplexSampler, "_unit_noise", lambda *_: jnp.asarray(next(recorded)))
    sampler = SimplexSampler.create(model._network, CONFIG.sample)
    keys = jax.random.split(jax.random.key(0), 1)
    text = EXPECTED["context"][0].tolist()
    for block_logits in EXPECTED["greedy_logits"]:
        padded = jnp.array([text + [9] * (16 - len(text))])
        memory = sampler.read(Context(padded, jnp.array([len(text)])))
        state = sampler.start(keys)
        for index, logits in enumerate(block_logits):
            state = sampler.step(memory, state, index, keys)
            np.testing.assert_allclose(state.logits, logits, atol=5e-5, rtol=0)
        text += sampler.finish(state)[0].tolist()
    assert text[-8:] == EXPECTED["greedy_tokens"][0].tolist()


def test_denoise_gives_the_authors_first_logits(model):
    logits = model.denoise(EXPECTED["context"], 5 * EXPECTED["greedy_noise"][0, 0], [1.0])
    np.testing.assert_allclose(logits, EXPECTED["greedy_logits"][0, 0], atol=5e-5, rtol=0)


def test_schedule():
    signal = schedule.levels(5000, "uniform", 320).signal[1:].astype(np.float64)
    np.testing.assert_allclose(signal**2, EXPECTED["alpha_bar_5000"], atol=3e-7, rtol=0)


@pytest.mark.parametrize("top_p", [0.2, 0.9])
def test_multi_hot(top_p):
    logits = EXPECTED["step_logits"][0]
    chosen, tokens = jax.vmap(lambda row: multi_hot(row, top_p, None))(logits)
    np.testing.assert_array_equal(to_simplex(chosen, 5.0), EXPECTED[f"step_multi_hot_{top_p}"][0])
    np.testing.assert_array_equal(tokens, logits.argmax(-1))


@pytest.fixture
def from_roberta(tmp_path):
    folder = tmp_path / "roberta"
    folder.mkdir()
    (folder / "config.json").write_text((REFERENCE / "ssdlm/config.json").read_text())
    save_file(TENSORS, folder / "model.safetensors")
    return tiny_values(
        PUBLISHED,
        merged(SHAPE, {"model": {"init_from": str(folder), "dropout": 0.1}}),
        data={"toy_documents": 20, "pack": True, "validation_fraction": 0.0},
        tokenizer={"kind": "hub", "name": str(REFERENCE / "ssdlm")},
        optimizer={"name": "adamw", "learning_rate": 1e-3, "warmup_steps": 0, "ema": 0.0},
        train={"steps": 1, "batch_size": 2, "eval_samples": 0},
    )


def test_the_published_recipe_trains_from_roberta(from_roberta, tmp_path):
    ssd_jax.fit(from_roberta, tmp_path / "run")
    network = ssd_jax.load(tmp_path / "run")._network
    # Adam's first step moves each weight by about the learning rate, at most.
    for table in (network.word_table, network.simplex_table):
        moved = np.abs(table[...] - TENSORS["roberta.embeddings.word_embeddings.weight"]).max()
        assert 5e-4 < moved < 1.1e-3


def test_a_config_that_is_not_robertas_shape_is_refused(from_roberta, tmp_path):
    with pytest.raises(ssd_jax.InputError, match="set model.layers=2, model.norm=post"):
        ssd_jax.fit(merged(from_roberta, {"model": {"layers": 1, "norm": "pre"}}), tmp_path / "run")
