import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    PUBLISHED,
    WORDS,
    all_logits,
    example,
    network_of,
    random_model,
    random_word_model,
    tiny_config,
)
from scipy import special, stats

import ssd_jax
from ssd_jax import evaluate
from ssd_jax.api import model_of
from ssd_jax.evaluation.likelihood import perplexity_column
from ssd_jax.families.embedding.bound import VariationalBound
from ssd_jax.families.embedding.network import Prediction
from ssd_jax.families.embedding.schedule import alpha_bars

TEXTS = ["a b c", "q", " ".join(np.random.default_rng(0).choice(WORDS.split(), 47)), "d e"]


@pytest.fixture(scope="module", params=[{}, AUTOREGRESSIVE], ids=["ssd-lm", "autoregressive"])
def model(request):
    return random_model(tiny_config(request.param))


@pytest.fixture(scope="module")
def diffusion_lm():
    return random_word_model(tiny_config(DIFFUSION_LM))


def token_by_token(model, text):
    """Each token's log-probability. The window of 20 drops its older half whenever it is full."""
    (*seen,), found = model.encode(""), []
    for token in model.encode(text)[1:]:
        logits = all_logits(network_of(model), np.pad(seen, (0, 20 - len(seen))))[len(seen) - 1]
        found.append(special.log_softmax(np.asarray(logits, float))[token])
        seen = [*seen, token][10 if len(seen) == 19 else 0 :]
    return found


def test_log_prob_sums_each_tokens_in_strides_whatever_the_batch(model):
    expected = [sum(token_by_token(model, text)) for text in TEXTS]
    np.testing.assert_allclose(model.log_prob(TEXTS), expected, rtol=1e-5)
    np.testing.assert_allclose(model.log_prob(TEXTS[2]), expected[2:3], rtol=1e-5)
    assert model.log_prob([""]).tolist() == [0] and model.log_prob([]).shape == (0,)


def test_prompts_obey_the_chain_rule(model):
    words = TEXTS[2].split()
    prompts = [" ".join(words[:n]) for n in (0, 3, 19, 30)]
    rests = [TEXTS[2].removeprefix(prompt) for prompt in prompts]
    parts = model.log_prob(prompts) + model.log_prob(rests, prompts)
    np.testing.assert_allclose(parts, model.log_prob(TEXTS[2])[0], rtol=1e-5)


def test_the_next_words_probabilities_sum_to_1_with_the_special_tokens(model):
    words = np.exp(model.log_prob([f" {word}" for word in WORDS.split()], "a b"))
    logits = all_logits(network_of(model), np.pad(model.encode("a b"), (0, 17)))[2]
    others = special.softmax(logits)[sorted(model.tokenizer.special_ids)]
    assert words.sum() + others.sum() == pytest.approx(1, abs=1e-5)


def test_bad_input_is_refused_and_unknown_words_are_named(model, caplog):
    for arguments, message in [
        ((["a", "b"], ["a"]), "a prompt for each of the 2"),
        ((["a", None],), "Each of the texts"),
        ((3,), "a string or a list"),
    ]:
        with pytest.raises(ssd_jax.InputError, match=message):
            model.log_prob(*arguments)
    with pytest.raises(ssd_jax.InputError, match="Use log_prob"):
        model.log_prob_bound("a")
    model.log_prob(["a zebra", "a"])
    assert "doesn't know: 1" in caplog.text


def test_a_model_that_cannot_score_says_why(diffusion_lm):
    with pytest.raises(ssd_jax.InputError, match="no next-token head.*init_from"):
        random_model(tiny_config(PUBLISHED)).log_prob("a")
    with pytest.raises(ssd_jax.InputError, match="no exact likelihood.*log_prob_bound"):
        diffusion_lm.log_prob("a")


def test_evaluate_reports_own_perplexities_and_names_a_bound(model, diffusion_lm, tmp_path, capsys):
    texts = [TEXTS[0], TEXTS[3]]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    model.save(exact := tmp_path / "exact"), diffusion_lm.save(bounded := tmp_path / "bounded")
    flags = ["--model", str(exact), str(bounded), f"--data={tmp_path}/texts.txt"]
    evaluate.main([*flags, f"--output={tmp_path}/scores.json"])
    columns = json.loads((tmp_path / "scores.json").read_text())["results"]
    is_head = model_of(model).family.name != "autoregressive"
    names = "the next-token head" if is_head else "next-token prediction", "the variational bound"
    assert tuple(each["scored_by"] for each in columns.values()) == names
    assert re.search(r"Scored by *\| {} *\| {}".format(*names), capsys.readouterr().out)
    for folder, name, log_probs in [
        (exact, "own_perplexity", model.log_prob(texts)),
        (bounded, "bits_per_byte_bound", diffusion_lm.log_prob_bound(texts)),
    ]:
        found = columns[str(folder)]["scores"][name]["value"]
        nats = 5 * np.log(found) if folder == exact else 8 * np.log(2) * found  # tokens, or bytes
        assert nats == pytest.approx(-log_probs.sum(), rel=1e-5)
    for wrong, message in [([*flags, "--judge=none"], "takes no --judge"), (flags[:2], "--data")]:
        with pytest.raises(ssd_jax.InputError, match=message):
            evaluate.main(wrong)


def test_a_bound_leaves_out_and_counts_texts_that_are_too_long(diffusion_lm):
    column = perplexity_column(model_of(diffusion_lm), TEXTS)
    assert column["counts"] == {"texts": 3, "tokens": 6, "too_long": 1, "draws": 128}


def test_a_judge_gives_its_own_probabilities(model, tmp_path):
    model.save(tmp_path / "judge")
    column = ssd_jax.Evaluator(judge=tmp_path / "judge").score(["a b c"])
    assert ("next-token head" in column["judge"]) == (
        model_of(model).family.name != "autoregressive"
    )
    found = column["scores"]["perplexity"]
    assert found["value"] == pytest.approx(np.exp(-model.log_prob("a b c")[0] / 3), rel=1e-4)


def test_the_bound_is_the_likelihood_itself_for_a_perfect_denoiser(diffusion_lm, monkeypatch):
    """For independent words with known chances, the best denoiser is Bayes' rule."""
    network = network_of(diffusion_lm)
    table, signal = network.embeddings.table, jnp.asarray(alpha_bars(network.config))
    log_chances = special.log_softmax(np.random.default_rng(0).normal(size=len(table)))

    def bayes(self, x_t, t, *_):
        distances = ((x_t[:, None] - jnp.sqrt(signal[t]) * table[None]) ** 2).sum(axis=2)
        logits = log_chances[None] - distances / (2 * (1 - signal[t]))
        return Prediction(x_0=jax.nn.softmax(logits) @ table, logits=logits)

    monkeypatch.setattr(type(network), "__call__", bayes)
    tokens = np.arange(3, 15)
    estimate = jax.vmap(lambda *draw: VariationalBound(network)(example(tokens, 12), *draw))
    marks = (np.arange(30_000) + 0.5) / 30_000
    found = jax.jit(estimate)(marks, jax.random.split(jax.random.key(0), len(marks)))
    # Steps of a finite size leave the bound a little below the likelihood.
    gap = log_chances[tokens].sum() - found.mean()
    assert -3 * stats.sem(found) < gap < 0.03 * -log_chances[tokens].sum()


@pytest.mark.torch
def test_distilgpt2s_log_prob_is_that_of_transformers(record_property):
    import torch
    import transformers

    name, prompt, text = "distilbert/distilgpt2", "The quick brown", " fox jumps over the lazy dog."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(prompt + text)])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(name)(ids[None]).logits[0]
    each = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).numpy()
    ours = ssd_jax.load(name).log_prob([prompt + text, text], ["", prompt])
    record_property("difference", worst := np.abs(ours - [each.sum(), each[3:].sum()]).max().item())
    assert worst < 0.01
