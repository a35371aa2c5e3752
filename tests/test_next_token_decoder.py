"""Verified sampling, on a small trained model of three words whose window is 10 tokens."""

import collections
import gc
import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    WORDS,
    all_logits,
    forked,
    network_of,
    random_model,
    read_rows,
    tiny_config,
    tiny_values,
)
from scipy import special, stats

import ssd_jax
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.extend import Rule
from ssd_jax.nn import few_positions

pytestmark = pytest.mark.usefixtures("shared_shapes")
WINDOW = 10
PROMPTS = ["", "a", "b c a", "a b c a b c a b", "c c a b c a b a b c a b c"]
LONG = {"max_new_tokens": 24, "stop_at_end": False, "num_samples": 3}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """In its text, each word is usually followed by the next one of the cycle a, b, c."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("cycle")
    walks = (rng.choice(3, rng.integers(2, 12), p=[0.15, 0.7, 0.15]).cumsum() for _ in range(2000))
    (folder / "text.txt").write_text("\n".join(" ".join("abc"[n % 3] for n in x) for x in walks))
    config = tiny_values(
        ONE_LAYER,
        data={"path": str(folder / "text.txt"), "pack": True},
        tokenizer={"kind": "word"},
        model={"max_length": WINDOW},
        diffusion={"block_size": 2, "self_conditioning": False},
        optimizer={"name": "adamw", "learning_rate": 0.02, "warmup_steps": 5},
        train={"steps": 200, "batch_size": 16, "eval_samples": 0, "log_every": 50},
        sample={"verify": True, "draft_length": 3},
    )
    ssd_jax.fit(config, folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def model(workdir):
    return ssd_jax.load(workdir)


def test_the_losses_fall_and_are_logged(workdir):
    first, *_, last = read_rows(workdir / "metrics.jsonl")
    for name in ("denoising", "joint", "next_token"):
        assert last[f"train/loss_{name}"] < first[f"train/loss_{name}"]
    assert (
        last["held_out/loss"] > last["held_out/loss_denoising"] + last["held_out/loss_next_token"]
    )


def with_bad_drafter(model):
    """It drafts one token again and again."""
    bias = 1000 * np.random.default_rng(0).normal(size=16).astype(np.float32)
    return model.with_params(model.params | {"drafter.output.bias": bias})


def next_logits(model, ids):
    """With no cache. The window drops its older half whenever it is full."""
    while len(ids) >= WINDOW:
        ids = ids[WINDOW // 2 :]
    logits = all_logits(network_of(model), np.pad(ids, (0, WINDOW - len(ids))))
    return np.asarray(logits, float)[len(ids) - 1]


def next_probs(model, ids, temperature, top_p, min_p):
    probs = special.softmax(next_logits(model, ids))
    probs = np.where(probs >= min_p * probs.max(), probs, 0) ** (1 / temperature)
    probs /= probs.sum()
    probs *= np.array([probs[probs > each].sum() < top_p for each in probs])
    return probs / probs.sum()


def enumerated(model, ids, length, **settings):
    """The probability of every continuation, with its end token if it has one."""
    found = {}
    for token, prob in enumerate(next_probs(model, ids, **settings)):
        if prob:
            is_last = length == 1 or token == model.tokenizer.end_id
            rest = {(): 1} if is_last else enumerated(model, [*ids, token], length - 1, **settings)
            found |= {(token, *tail): prob * share for tail, share in rest.items()}
    return found


def tokens_a_call(samples):
    return sum(len(x.tokens) + x.ended for x in samples) / sum(x.network_calls for x in samples)


def tokens_of(samples):
    return [each.tokens for each in samples]


@pytest.mark.parametrize("drafter", ["good", "bad"])
@pytest.mark.parametrize(
    "prompt, settings",
    [
        ("a", {"temperature": 1, "top_p": 1, "min_p": 0}),
        ("a b c a b c", {"temperature": 1.5, "top_p": 0.8, "min_p": 0.05}),  # the window slides
    ],
    ids=["free", "truncated"],
)
def test_whole_sequences_have_the_heads_distribution(
    model, drafter, prompt, settings, record_property
):
    count, end = 8192, [model.tokenizer.end_id]
    drafting = model if drafter == "good" else with_bad_drafter(model)
    samples = drafting.generate(
        prompt, num_samples=count, batch_size=1024, max_new_tokens=5, **settings
    )
    seen = collections.Counter(tuple(each.tokens + end * each.ended) for each in samples)
    probs = enumerated(model, model.encode(prompt), 5, **settings)
    assert seen.keys() <= probs.keys()
    pairs = np.array([(seen[tokens], count * prob) for tokens, prob in probs.items()])
    is_rare = pairs[:, 1] < 5
    pairs = np.vstack([pairs[~is_rare], *[pairs[is_rare].sum(axis=0)] * bool(is_rare.any())])
    record_property("p", p := float(stats.chisquare(*pairs.T).pvalue))
    record_property("cells", len(pairs))
    record_property("tokens_a_call", tokens_a_call(samples))
    assert len(pairs) > 30 and p > 0.001


def test_drafts_change_the_calls_and_never_the_text(model):
    plain = model.generate(PROMPTS, next_token=True, **LONG)
    good, bad = (each.generate(PROMPTS, **LONG) for each in (model, with_bad_drafter(model)))
    assert tokens_of(good) == tokens_of(bad) == tokens_of(plain)
    assert tokens_a_call(plain) == 1 <= tokens_a_call(bad) < 1.5 and tokens_a_call(good) > 2


@pytest.mark.parametrize("mode", ["verify", "next_token"])
def test_at_temperature_0_it_equals_a_plain_loop_past_the_window(model, mode):
    samples = model.generate(PROMPTS, temperature=0, **LONG | {"num_samples": 1, mode: True})
    for prompt, found in zip(PROMPTS, samples, strict=True):
        ids = model.encode(prompt)
        for _ in range(24):
            ids.append(int(next_logits(model, ids).argmax()))
        assert found.tokens == ids[-24:]
    assert [each.prompt_tokens_cut for each in samples] == [0, 0, 0, 0, 5]


@pytest.mark.exact_shapes
def test_a_few_tokens_after_a_long_prompt_are_those_that_log_prob_prefers():
    model = random_model(tiny_config(ONE_LAYER, model={"max_length": 64}))
    words = WORDS.split()
    bias = np.where(np.arange(model.vocab_size) < 3, -100, 0).astype(np.float32)  # no special token
    model = model.with_params(model.params | {"head.bias": bias})
    prompts = [" ".join(np.random.default_rng(n).choice(words, n)) for n in (60, 61, 62, 100)]
    for each in model.generate(prompts, verify=True, temperature=0, max_new_tokens=4):
        text = each.prompt
        for _ in range(4):
            text += " " + words[model.log_prob([f" {word}" for word in words], text).argmax()]
        assert each.prompt + each.text == text


@pytest.mark.exact_shapes
def test_samples_and_their_calls_do_not_depend_on_the_batch(model):
    settings = {"num_samples": 3, "max_new_tokens": 16}
    alone, together = (model.generate(PROMPTS, batch_size=n, **settings) for n in (1, 16))
    assert alone == together and len({each.network_calls for each in alone}) > 2


def test_three_devices_write_what_one_does(model, workdir, tmp_path):
    """Particles are gathered across the devices, and pause in the middle of their drafts."""
    (tmp_path / "mine.py").write_text("def size(texts):\n    return [x.count('a') for x in texts]")
    flags = [f"--model={workdir}", "--num_samples=7", f"--output={tmp_path}/out.jsonl"]
    flags += [f"--reward={tmp_path}/mine.py:size", "--particles=4", "--resample_every=4"]
    result = forked("-m", "ssd_jax.sample", *flags, JAX_NUM_CPU_DEVICES="3")
    assert result.returncode == 0, result.stderr
    rewards = [lambda texts: [x.count("a") for x in texts]]
    expected = model.generate(num_samples=7, rewards=rewards, particles=4, resample_every=4)
    found = [(row["tokens"], row["network_calls"]) for row in read_rows(tmp_path / "out.jsonl")]
    assert found == [(each.tokens, each.network_calls) for each in expected]


def test_a_large_vocabulary_drafts_from_a_shortlist_and_a_new_document_restarts():
    words = " ".join(f"w{n}" for n in range(2100))
    tokenizer = build_tokenizer(TokenizerConfig(kind="word"), [words])
    model = random_model(tiny_config(model={"positions": "learned"}), tokenizer)
    # A few likely tokens, the end among them, so that an untrained drafter is often right.
    bias = np.zeros(model.vocab_size, np.float32)
    bias[[tokenizer.end_id, 700, 1400, 2099]] = 28, 30, 30, 30
    model = model.with_params(model.params | {"head.bias": bias})
    settings = LONG | {"temperature": 3, "max_new_tokens": 32}
    plain = model.generate(["", "w5 w6"], next_token=True, **settings)
    verified = model.generate(["", "w5 w6"], verify=True, draft_length=9, **settings)
    assert tokens_of(verified) == tokens_of(plain) and tokens_a_call(verified) > 1.3
    assert any(tokenizer.end_id in each.tokens[:-1] for each in verified)


def test_guides_and_constraints_act_as_in_plain_decoding(model):
    c = model.encode("c")[-1]
    guide = ssd_jax.Guide(lambda draft: draft.probs[:, c].sum(), strength=3, rule=Rule())
    settings = {"guides": [guide], "ban": "b", "length": (5, 12), "num_samples": 16}
    verified = model.generate(verify=True, **settings)
    assert tokens_of(verified) == tokens_of(model.generate(next_token=True, **settings))
    assert all(x.ended and re.fullmatch(r"[ac]( [ac]){4,11}", x.text) for x in verified)
    assert np.mean(np.concatenate(tokens_of(verified)) == c) > 0.7


def test_a_trajectory_has_each_calls_draft_and_tokens(model):
    expected = model.generate(PROMPTS, best_of=2, **LONG)
    recorded = model.generate(PROMPTS, best_of=2, trajectory=True, **LONG)
    assert tokens_of(recorded) == tokens_of(expected)
    for each in recorded:
        blocks = each.trajectory.blocks
        assert [token for block in blocks for token in block[-1]] == each.tokens
        assert len(blocks[0]) == 1 and len(blocks) < each.network_calls
        for draft, written in (block for block in blocks if len(block) == 2):
            assert len(draft) == 3 and written[:-1] == draft[: len(written) - 1]
        assert ElementTree.fromstring(each.trajectory.svg()).findall("{*}text")


def test_transposed_weights_are_kept_only_while_their_model_lives():
    gc.collect()
    model = random_model(tiny_config(ONE_LAYER))
    earlier = set(few_positions._copies)
    copies = [few_positions.for_few_positions(network_of(model), 1) for _ in range(2)]
    assert copies[0] is copies[1]
    assert len(few_positions._copies.keys() - earlier) == (jax.default_backend() == "cpu")
    del model, copies
    gc.collect()
    assert few_positions._copies.keys() <= earlier


def test_damage_to_the_head_is_reported_and_damage_to_the_drafter_is_harmless(model):
    def with_nan(name):
        return model.with_params(model.params | {name: model.params[name] * np.nan})

    found = with_nan("drafter.output.bias").generate(**LONG)
    assert tokens_of(found) == tokens_of(model.generate(**LONG))
    with pytest.raises(ssd_jax.InputError, match="not finite"):
        with_nan("head.bias").generate(**LONG)
