"""The weights, streaming, the diffusion process, callbacks and sweeps over seeds."""

import inspect
import json

import jax
import numpy as np
import pytest
from helpers import (
    DIFFUSION_LM,
    ONE_LAYER,
    VOCAB,
    column,
    random_word_model,
    read_rows,
    step_at,
    tiny_config,
)
from ml_collections import ConfigDict
from scipy import stats
from toy_family import toy_config

import ssd_jax
from ssd_jax import InputError, diffusion, sweep
from ssd_jax.api import model_of
from ssd_jax.families.embedding.sampler import ANYTHING
from ssd_jax.protocols import Context, Example
from ssd_jax.sampling import batching

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.fixture(scope="module")
def models():
    families = {"ssd-lm": {}, "diffusion-lm": DIFFUSION_LM}
    families["autoregressive"] = {"model": {"family": "autoregressive"}}
    return {k: random_word_model(tiny_config(x, ONE_LAYER)) for k, x in families.items()}


def test_the_config_is_read_only_and_a_copy_of_it_is_the_runs(toy, toy_run):
    with pytest.raises(AttributeError):
        toy.config.sample.top_p = 0.1
    stored = json.loads((toy_run / "run.json").read_text())["config"]
    assert ConfigDict(toy.config).to_dict() == stored


def test_changed_params_sample_and_leave_the_first_model_alone(toy):
    before, (fox,) = toy.generate(num_samples=2), toy.tokenizer.encode("fox")
    changed = toy.with_params({"logits": toy.params["logits"].at[..., fox].set(99.0)})
    assert [each.tokens for each in changed.generate(num_samples=2)] == [[fox] * 8] * 2
    assert toy.generate(num_samples=2) == before
    for params, message in [({}, "lacks the tensor logits"), ({"logits": np.ones(3)}, r"\(3,\)")]:
        with pytest.raises(InputError, match=message):
            toy.with_params(params)


def test_the_loss_and_its_gradient_have_their_closed_form(toy):
    """Under uniform logits, the gradient of cross-entropy is 1/V less the target's indicator."""
    zeros, size = jax.tree.map(np.zeros_like, toy.params), toy.vocab_size
    loss, gradient = jax.value_and_grad(lambda x: toy.with_params(x).loss(["fox"]))(zeros)
    (start, fox), end = toy.encode("fox"), toy.tokenizer.end_id
    expected = np.zeros((size, 2, size))
    for token, offset, target in [(start, 0, fox), (start, 1, end), (fox, 0, end)]:
        expected[token, offset] = (1 / size - np.eye(size)[target]) / 3
    assert loss == pytest.approx(np.log(size))
    np.testing.assert_allclose(gradient["logits"], expected, atol=1e-7)
    for texts, message in [("fox", "a list"), (["fox " * 30], "takes 32 tokens.* window is 20")]:
        with pytest.raises(InputError, match=message):
            toy.loss(texts)


@pytest.mark.parametrize("family", ["ssd-lm", "diffusion-lm", "autoregressive"])
def test_two_halves_of_a_loss_mask_add_up_to_the_whole(models, family):
    model = model_of(models[family])
    objective, window = model.family.objective(model.config, VOCAB), model.config.model.max_length
    tokens, first = np.arange(window) % VOCAB, np.arange(window) < 6

    def loss(mask):
        example = Example(jax.numpy.asarray(tokens), window, mask)
        return objective.loss(model.network, example, jax.random.key(0), False)["loss"]

    sums, weights = jax.jit(jax.vmap(loss))(np.stack([first, ~first, first | True]))
    assert 0 < weights[0] < weights[1] + 1e-6 and sums[0] / weights[0] != sums[1] / weights[1]
    np.testing.assert_allclose([sums[:2].sum(), weights[:2].sum()], [sums[2], weights[2]], 1e-5)


@pytest.mark.exact_shapes
def test_stream_checks_at_once_and_then_samples_as_it_is_read(toy, monkeypatch):
    assert inspect.signature(toy.stream).parameters == inspect.signature(toy.generate).parameters
    for arguments, message in [
        ({"require": "zebra"}, "know 'zebra'"),
        ({"top_q": 1}, "mean top_p"),
    ]:
        with pytest.raises(InputError, match=message):
            toy.stream(**arguments)
    batches, write_batch = [], batching.Batch.write
    monkeypatch.setattr(
        batching.Batch, "write", lambda *x, **y: batches.append(write_batch(*x, **y))
    )
    stream = toy.stream(num_samples=6, batch_size=2)
    assert not batches
    first = next(stream)
    assert len(batches) == 1 and [first, *stream] == toy.generate(num_samples=6, batch_size=2)


@pytest.mark.parametrize("family", ["ssd-lm", "diffusion-lm"])
def test_denoise_gives_the_samplers_own_predictions_with_self_conditioning(models, family):
    lm, keys, is_latent = models[family], jax.random.split(jax.random.key(0), 1), family != "ssd-lm"
    model = model_of(lm)
    settings = {"allow_unknown": True, "projection": "sampling"}
    sampler = model.family.sampler(model, tiny_config(sample=settings).sample)
    tokens = np.full((1, 12), ANYTHING) if is_latent else np.array([[0, 5, 6]])
    context, given = Context(tokens, np.array(tokens.shape[1:])), None if is_latent else tokens

    @jax.jit
    def take_step(state, number):
        step = step_at(0, keys, jax.device_put(context))._replace(number=number)
        prediction = sampler.predict(None, state, step)
        return prediction[0], sampler.transition(state, prediction, step)

    state, previous = sampler.init(keys), None
    for number, time in enumerate(lm.process.times(3)):
        unconditioned = lm.denoise(given, state[0], [time])
        previous = lm.denoise(given, state[0], [time], previous)
        expected, state = take_step(state, number)
        np.testing.assert_allclose(previous, expected, atol=1e-4)
        assert (np.abs(previous - unconditioned).max() > 1e-2) == (number > 0)
    tokens = np.arange(VOCAB)[None]
    np.testing.assert_array_equal(lm.process.round(lm.process.embed(tokens)), tokens)


@pytest.mark.parametrize(
    "family, arguments, message",
    [
        ("ssd-lm", ([[0]], np.zeros((1, 4, VOCAB)), [2500]), "from 0 to 1"),
        ("ssd-lm", ([[0]], np.zeros((1, 4, VOCAB)), [np.nan]), "from 0 to 1"),
        ("ssd-lm", ([[0.5]], np.zeros((1, 4, VOCAB)), [1]), "whole numbers"),
        ("ssd-lm", ([[0], [0, 1]], np.zeros((2, 4, VOCAB)), [1, 1]), "array of numbers"),
        ("ssd-lm", (None, np.zeros((1, 4, VOCAB)), [1]), "takes shapes"),
        ("ssd-lm", ([[0]], np.zeros((1, 4, VOCAB)), [1], np.zeros(3)), "x_t's shape"),
        ("diffusion-lm", (None, np.zeros((1, 12, 4)), [-0.1]), "from 0 to 1"),
        ("diffusion-lm", ([[0]], np.zeros((1, 12, 4)), [1]), "None as the context"),
        ("diffusion-lm", (None, np.zeros((1, 9, 4)), [1]), r"\[b, 12, 4\]"),
        ("autoregressive", ([[0]], np.zeros((1, 4, VOCAB)), [1]), "Only a diffusion model"),
    ],
)
def test_what_denoise_refuses(models, family, arguments, message):
    with pytest.raises(InputError, match=message):
        models[family].denoise(*arguments)


def test_project_draws_each_position_from_its_nucleus():
    logits = np.broadcast_to(np.log([0.5, 0.3, 0.15, 0.05]), (2, 1000, 4))
    chosen, tokens = diffusion.project(logits, jax.random.key(0), top_p=0.7)
    assert (
        stats.binomtest(int((tokens == 0).sum()), 2000, 5 / 8).pvalue > 1e-3 and tokens.max() == 1
    )
    np.testing.assert_array_equal(diffusion.to_simplex(chosen, 5.0), 10 * np.eye(4)[tokens] - 5)


def test_callbacks_see_each_row_add_metrics_and_stop_a_run_that_then_resumes(toy_run, tmp_path):
    seen = []

    def watch(progress):
        seen.append(progress)
        if progress.step == 15:
            progress.stop()
            return {"largest": progress.model.params["logits"].max()}
        return {"largest": np.nan}  # which is left out

    stopped = ssd_jax.fit(toy_config(), tmp_path, callbacks=[watch])
    assert [each.metrics for each in seen] == read_rows(tmp_path / "metrics.jsonl")
    assert column(tmp_path, "largest") == [stopped.params["logits"].max()] and len(seen) == 3
    with pytest.raises(InputError, match="Read progress.model inside the callback"):
        print(seen[0].model)

    with pytest.raises(ZeroDivisionError):  # which loses no step
        ssd_jax.fit(
            toy_config(), tmp_path, callbacks=[lambda progress: 1 / (progress.step - 25) and None]
        )
    assert (tmp_path / "checkpoints/25").is_dir()
    for returned, message in [({"loss": 1.0}, "has already"), ({"x": "high"}, "must be a number")]:
        with pytest.raises(InputError, match=message):
            ssd_jax.fit(toy_config(), tmp_path, callbacks=[lambda _, row=returned: row])
    ssd_jax.fit(toy_config(), tmp_path)
    assert column(tmp_path, "loss") == column(toy_run, "loss")


def test_a_sweep_over_seeds_gives_their_mean_and_deviation(toy, toy_run, tmp_path, capsys):
    flags = [f"--model={toy_run}", f"--output={tmp_path}", "--judge=none", "--num_samples=2"]
    sweep.main([*flags, "--seed", "3", "4", "5", "--temperature", "1", "9"])
    means = json.loads((tmp_path / "scores.json").read_text())["over_seeds"]
    assert list(means) == ["temperature=1", "temperature=9"] and " ± " in capsys.readouterr().out
    evaluator, settings = ssd_jax.Evaluator(judge=None), {"num_samples": 2, "temperature": 9}
    each = [evaluator.score(toy.generate(seed=seed, **settings)) for seed in (3, 4, 5)]
    values = [column["scores"]["entropy"]["value"] for column in each]
    expected = {"value": np.mean(values), "deviation": np.std(values, ddof=1)}
    assert means["temperature=9"]["scores"]["entropy"] == pytest.approx(expected)
    assert expected["deviation"] > 0
