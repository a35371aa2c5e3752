import re

import jax
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    VOCAB,
    example,
    merged,
    network_of,
    random_model,
    read_rows,
    run_config,
    tiny_config,
)
from scipy import special, stats

import ssd_jax
from ssd_jax.families.autoregressive.objective import NextTokenObjective

pytestmark = pytest.mark.usefixtures("shared_shapes")
CONFIG = tiny_config(
    AUTOREGRESSIVE, model={"max_length": 12, "positions": "learned"}, data={"pack": True}
)
run_network = jax.jit(lambda network, tokens: network(tokens))


@pytest.fixture(scope="module")
def model():
    return random_model(CONFIG)


def next_logits(model, ids):
    """With no cache. The window drops its older half whenever it is full."""
    while len(ids) >= 12:
        ids = ids[6:]
    return np.asarray(run_network(network_of(model), np.pad(ids, (0, 11 - len(ids)))))[len(ids) - 1]


@pytest.mark.exact_shapes
def test_cached_sampling_equals_a_plain_loop_past_the_window(model):
    prompts = ["", "a b c", "d e f g h i j k l m n o p"]
    samples = model.generate(prompts, temperature=0, max_new_tokens=16, stop_at_end=False)
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = model.encode(prompt)
        for _ in range(16):
            ids.append(int(next_logits(model, ids).argmax()))
        assert (sample.tokens, sample.network_calls) == (ids[-16:], 16)


@pytest.mark.exact_shapes
def test_draws_follow_the_sorted_definition_of_top_p(model):
    probs = special.softmax(next_logits(model, model.encode("a b")).astype(float) / 3)
    order = np.argsort(-probs)
    nucleus = order[np.cumsum(probs[order]) - probs[order] < 0.8]
    settings = {"top_p": 0.8, "temperature": 3, "max_new_tokens": 1, "stop_at_end": False}
    samples = model.generate("a b", num_samples=2000, batch_size=2000, **settings)
    counts = np.bincount([sample.tokens[0] for sample in samples], minlength=VOCAB)[nucleus]
    assert counts.sum() == 2000 and 3 < len(nucleus) < VOCAB
    assert stats.chisquare(counts, 2000 * probs[nucleus] / probs[nucleus].sum()).pvalue > 0.001


def test_the_loss_is_that_of_each_token_given_only_those_before_it(model):
    tokens = np.random.default_rng(0).integers(VOCAB, size=12)
    loss = jax.jit(NextTokenObjective(CONFIG).loss, static_argnums=3)
    for length in (0, 7, 12):
        found = loss(network_of(model), example(tokens, length), jax.random.key(0), False)["loss"]
        logs = [
            special.log_softmax(next_logits(model, tokens[:n]))[tokens[n]] for n in range(1, length)
        ]
        np.testing.assert_allclose(found, [-sum(logs), len(logs)], rtol=1e-5)


@pytest.mark.exact_shapes
def test_controls_hold(model):
    for sample in model.generate(num_samples=8, require="q", ban=["a", "b"], length=(4, 6)):
        assert re.search(r"\bq\b", sample.text) and not re.search(r"\b[ab]\b", sample.text)
        assert sample.ended and 4 <= len(sample.tokens) <= 6


def test_it_trains_exports_and_starts_another_run(tmp_path):
    config = merged(run_config(), AUTOREGRESSIVE)
    trained = ssd_jax.fit(config, tmp_path / "run")
    losses = [row["loss"] for row in read_rows(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.3
    trained.save(tmp_path / "export")
    for name in ("run", "export"):
        assert ssd_jax.load(tmp_path / name).generate() == trained.generate()

    start = {"model": {"init_from": str(tmp_path / "export")}}
    ssd_jax.fit(merged(config, start, {"train": {"eval_samples": 0}}), tmp_path / "more")
    assert read_rows(tmp_path / "more/metrics.jsonl")[0]["loss"] < losses[0] - 0.3
    with pytest.raises(ssd_jax.InputError, match="set model.family=ssd-lm"):
        ssd_jax.fit(merged(config, {"model": {"init_from": "demo"}}), tmp_path / "other")


@pytest.mark.torch
@pytest.mark.exact_shapes
def test_gpt2_continues_greedily_as_transformers_does():
    import torch
    import transformers

    name, prompts = "openai-community/gpt2", ["The capital of France is", "Yes"]
    ours, theirs = ssd_jax.load(name), transformers.AutoModelForCausalLM.from_pretrained(name)
    samples = ours.generate(prompts, projection="greedy", max_new_tokens=12)
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = torch.tensor([ours.encode(prompt)])
        written = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12
        )
        assert sample.tokens == written[0, -12:].tolist()
