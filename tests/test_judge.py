import jax
import numpy as np
import pytest
from helpers import TESTS, WORDS
from scipy import special

import ssd_jax
from ssd_jax.evaluation.judge import Judge

run_network = jax.jit(lambda network, tokens: network(tokens))


@pytest.fixture(scope="module")
def judge(tiny_judge):
    return Judge(tiny_judge)


def loss_of_last(judge, ids):
    padded = np.pad(ids, (0, judge.window - len(ids)))
    return -special.log_softmax(run_network(judge._model.network, padded)[len(ids) - 2])[ids[-1]]


def losses_after(judge, prompt, text):
    ids = [judge.tokenizer.start_id, *judge.tokenizer.encode([prompt + text])[0]]
    return [loss_of_last(judge, ids[: n + 1]) for n in range(1 + len(prompt.split()), len(ids))]


def test_perplexities_follow_their_definitions_and_empty_samples_are_counted(judge, tiny_judge):
    pairs = [("a b", " c d e"), ("", "f"), ("g", " zebra h"), ("a", " "), ("", "")]
    samples = [ssd_jax.Sample(*pair, [], True, 0, 8) for pair in pairs]
    found = ssd_jax.Evaluator(judge=tiny_judge, human=["q p o"]).score(samples)
    losses = [losses_after(judge, *pair) for pair in pairs[:3]]
    expected = {
        "perplexity": np.exp(np.concatenate(losses).mean()),
        "mean_perplexity": np.mean([np.exp(np.mean(each)) for each in losses]),
        "log_perplexity_distance": abs(
            np.concatenate(losses).mean() - np.mean(losses_after(judge, "", "q p o"))
        ),
    }
    assert {x: found["scores"][x]["value"] for x in expected} == pytest.approx(expected, rel=1e-4)
    counts = {"samples": 5, "empty": 2, "past_the_window": 0, "with_unknown_words": 1}
    assert found["counts"] == counts and "needs 100" in found["not_computed"]["mauve"]


@pytest.mark.parametrize("prompt_words", [0, 5, 30])
def test_past_the_window_each_token_is_scored_once_with_half_a_window_or_more(judge, prompt_words):
    words = np.random.default_rng(0).choice(WORDS.split(), 55)
    prompt, text = " ".join(words[:prompt_words]), " " + " ".join(words[prompt_words:])
    (verdict,) = judge.read([prompt], [text])
    ids = [judge.tokenizer.start_id, *judge.tokenizer.encode([" ".join(words)])[0]]
    assert verdict.overflowed and verdict.tokens == ids[1 + prompt_words :]
    for n, found in enumerate(verdict.losses, start=1 + prompt_words):
        possible = [loss_of_last(judge, ids[max(n - seen, 0) : n + 1]) for seen in range(10, 20)]
        assert np.abs(np.array(possible) - found).min() < 1e-4


def test_a_diffusion_model_without_a_head_is_no_judge():
    with pytest.raises(ssd_jax.InputError, match="can't be the judge.*no next-token head"):
        Judge(TESTS / "stored/v1/export")


@pytest.mark.torch
def test_gpt2s_losses_and_features_match_transformers(record_property):
    import torch
    import transformers

    name = "openai-community/gpt2"
    prompts = ["\n\nOnce upon a time", "", "The café", "It was", "One, two. " * 30]
    texts = [" there was a fox.", "Hello there, all of you!", " — closed 🙂", " late." * 130, " Go"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    worst = 0
    for prompt, text, ours in zip(prompts, texts, Judge(name).read(prompts, texts), strict=True):
        opening = prompt or tokenizer.bos_token
        ids, first = torch.tensor(tokenizer.encode(opening + text)), len(tokenizer.encode(opening))
        with torch.no_grad():
            theirs = model(ids[None], output_hidden_states=True)
        losses = torch.nn.functional.cross_entropy(theirs.logits[0, :-1], ids[1:], reduction="none")
        worst = max(worst, np.abs(ours.losses - losses[first - 1 :].numpy()).max())
        features = theirs.hidden_states[-1][0, :256][-1].numpy()
        np.testing.assert_allclose(ours.features, features, atol=1e-2)
    record_property("difference", float(worst))
    assert worst < 1e-3
