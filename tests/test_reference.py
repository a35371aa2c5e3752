"""Against the numbers that the SSD-LM authors' code computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REFERENCE, guide_states, guided_logits, logit_guidance, network_of, step_at
from safetensors.numpy import load_file

import ssd_jax
from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.simplex import schedule
from ssd_jax.families.simplex.noise import to_simplex
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.guidance.gradient import LogitGuidance
from ssd_jax.guidance.projection import Projection
from ssd_jax.protocols import Context
from ssd_jax.storage import authors, source

EXPECTED = dict(np.load(REFERENCE / "expected.npz"))
TENSORS = load_file(REFERENCE / "ssdlm_tensors.safetensors")
SETTINGS = SampleConfig(steps=6, block_size=4, placement="uniform", projection="greedy")
prefill, predict = jax.jit(SimplexSampler.prefill), jax.jit(SimplexSampler.predict)
guide = jax.jit(LogitGuidance.__call__)


@pytest.fixture(scope="module")
def model():
    """The authors' layout, with the pickles' tensors taken from safetensors, to need no torch."""

    def read_tensors(path):
        prefixes = (f"{path.stem}.",) if path.suffix == ".pt" else ("roberta.", "lm_head.")
        found = {name: x for name, x in TENSORS.items() if name.startswith(prefixes)}
        return {name.removeprefix(f"{path.stem}."): x for name, x in found.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(authors, "read_tensors", read_tensors)
        patch.setattr(source, "read_tensors", read_tensors)
        return ssd_jax.load(REFERENCE / "ssdlm")


@pytest.fixture(scope="module")
def guided(model):
    guide = ssd_jax.Classifier(REFERENCE / "classifier").guide(2, weight=2000, context=False)
    return logit_guidance([guide], model.tokenizer, steps=6)


def among_others(row, batch, others):
    """A batch whose last row is `row`."""
    return jax.device_put(np.concatenate([others((batch - 1, *row.shape[1:])), row]))


def replay(model, monkeypatch, noise, guidance=None, batch=1):
    """Runs the sampler's own steps on recorded noise. Returns the row's logits and tokens."""
    rng, recorded = np.random.default_rng(0), iter(noise.reshape(-1, 1, 4, 320))
    monkeypatch.setattr(
        SimplexSampler,
        "_unit_noise",
        lambda *_: among_others(next(recorded), batch, rng.standard_normal),
    )
    sampler = SimplexSampler.create(network_of(model), SETTINGS)
    keys = jax.random.split(jax.random.key(0), batch)
    text, logits = EXPECTED["context"][0].tolist(), []
    for _ in range(2):
        padded = np.array([text + [9] * (16 - len(text))])
        tokens = among_others(padded, batch, lambda shape: rng.integers(320, size=shape))
        lengths = among_others(np.array([len(text)]), batch, lambda n: rng.integers(1, 17, n))
        context = Context(tokens, lengths)
        cache, state = prefill(sampler, context), sampler.init(keys)
        for number in range(6):
            step = step_at(number, keys, context)
            prediction = predict(sampler, cache, state, step)
            logits.append(np.asarray(prediction.logits)[-1])
            if guidance:
                prediction, _ = guide(guidance, prediction, step, guide_states((batch, 4, 320)))
            state = sampler.transition(state, prediction, step)
        text += sampler.tokens(state)[-1].tolist()
    return np.reshape(logits, (2, 6, 1, 4, 320)), text[-8:]


def test_the_samplers_steps_give_the_authors_logits_and_tokens(model, monkeypatch):
    logits, tokens = replay(model, monkeypatch, EXPECTED["greedy_noise"])
    np.testing.assert_allclose(logits, EXPECTED["greedy_logits"], atol=5e-5, rtol=0)
    assert tokens == EXPECTED["greedy_tokens"][0].tolist()


@pytest.mark.parametrize("batch", [1, 3])
def test_guided_steps_give_the_authors_tokens(model, guided, monkeypatch, batch):
    _, tokens = replay(model, monkeypatch, EXPECTED["guided_noise"], guided, batch)
    assert tokens == EXPECTED["guided_tokens"][0].tolist()
    assert tokens != replay(model, monkeypatch, EXPECTED["guided_noise"], batch=batch)[1]


@pytest.mark.parametrize("batch", [1, 3])
def test_one_guidance_update(guided, batch):
    logits = among_others(EXPECTED["step_logits"], batch, np.random.default_rng(0).standard_normal)
    context = Context(jnp.zeros((batch, 1), int), jnp.ones(batch, int))
    found = jax.jit(guided_logits)(guided, logits, context)[-1:]
    np.testing.assert_allclose(found, EXPECTED["step_guided_logits"], atol=1e-4, rtol=0)


def test_denoise_gives_the_authors_first_logits(model):
    logits = model.denoise(EXPECTED["context"], 5 * EXPECTED["greedy_noise"][0, 0], [1.0])
    np.testing.assert_allclose(logits, EXPECTED["greedy_logits"][0, 0], atol=5e-5, rtol=0)


def test_schedule():
    signal = schedule.levels(5000, "uniform", 320).signal[1:].astype(np.float64)
    np.testing.assert_allclose(signal**2, EXPECTED["alpha_bar_5000"], atol=3e-7, rtol=0)


@pytest.mark.parametrize("top_p", [0.2, 0.9])
def test_multi_hot(top_p):
    logits = EXPECTED["step_logits"][0]
    projection = Projection.create(SampleConfig(projection="multi_hot", top_p=top_p))
    chosen, tokens = jax.jit(jax.vmap(lambda row: projection(row, None)))(logits)
    np.testing.assert_array_equal(to_simplex(chosen, 5.0), EXPECTED[f"step_multi_hot_{top_p}"][0])
    np.testing.assert_array_equal(tokens, logits.argmax(-1))
