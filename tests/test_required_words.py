"""Alternatives, constraints that differ by prompt, and the search for a sentence."""

import itertools
import json

import numpy as np
import pytest
from helpers import AUTOREGRESSIVE, ONE_LAYER, random_model, read_rows, tiny_config

import ssd_jax
from ssd_jax import extend
from ssd_jax.api import model_of
from ssd_jax.cli import sample
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.families.token_losses import losses_after

pytestmark = pytest.mark.usefixtures("shared_shapes")
QUICK = {"beams": 4, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE))


@pytest.fixture(scope="module")
def with_stops():
    """A model of few tokens, one of which ends a sentence."""
    tokenizer = build_tokenizer(TokenizerConfig(kind="word"), ["a b c ."])
    return random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE), tokenizer)


def test_any_one_alternative_will_do(model):
    rules = {"require": "a b|b c|zebra", "ban": "d|e", "length": (2, 2), "temperature": 5.0}
    samples = model.generate(num_samples=32, attempts=1, **rules)
    assert {each.text for each in samples} == {"a b", "b c"}
    free = model.generate(num_samples=32, **rules | {"require": ()})
    assert not any(set("de") & set(each.text) for each in free)


def test_an_escaped_bar_is_a_word():
    tokenizer = build_tokenizer(TokenizerConfig(kind="word"), ["a b c |"])
    model = random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE), tokenizer)
    assert model.generate(require=r"\|", length=(1, 1), beams=4)[0].text == "|"


def test_each_prompt_has_its_own_constraints(model):
    rules = {"require": [["p"], ["q", "o"]], "ban": [["q"], ["p"]], "length": [(2, 2), (5, 5)]}
    for prompts in (["a", "b"], "a"):
        samples = model.generate(prompts, num_samples=2, beams=4, **rules)
        found = [("p" in x.text, "q" in x.text and "o" in x.text, len(x.tokens)) for x in samples]
        assert found == [(True, False, 2)] * 2 + [(False, True, 5)] * 2


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", 'prompt,Words\na,"p, o|n"\nb,\n'),
        ("a.tsv", 'prompt\twords\na\t["p", "o|n"]\nb\t[]\n'),
        ("a.jsonl", '{"prompt": "a", "words": ["p", "o|n"]}\n{"prompt": "b", "words": null}'),
    ],
)
def test_a_column_gives_each_prompt_its_words(tiny_judge, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    flags = f"--model {tiny_judge} --prompts {tmp_path / name} --output {tmp_path}/out.jsonl"
    sample.main([*flags.split(), "--require_column=words", "--require=q", "--beams=4"])
    words = [["q", "p", "o|n"], ["q"]]
    expected = ssd_jax.load(tiny_judge).generate(["a", "b"], require=words, beams=4)
    assert [x["text"] for x in read_rows(tmp_path / "out.jsonl")] == [x.text for x in expected]


@pytest.mark.parametrize(
    "cell, flags, message",
    [
        (["a"], "--require_column=other", "line 1 has no column 'other'"),
        (3, "--ban_column=own", "line 1: 'own' must be words with commas"),
        ("['a', 'b']", "--require_column=own", "a JSON list of strings"),
        ("7", "--length_column=own", "the fewest tokens and the most"),
        ([2, 3], "--length_column=own --length 1 2", "not both"),
        (None, "--template_column=own", "with ___ for each gap"),
        (["zebra"], "--require_column=own", "Prompt 1: .* doesn't know 'zebra'"),
    ],
)
def test_a_bad_cell_names_its_place(tiny_judge, tmp_path, cell, flags, message):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "own": cell}))
    with pytest.raises(ssd_jax.InputError, match=message):
        sample.main(f"--model {tiny_judge} --prompts {path} {flags}".split())


def test_wide_beams_find_the_likeliest_sentence(with_stops):
    model, search = with_stops, extend.Beams(draws=8, token_bonus=0.0)
    rules = {"require": ["a", "c"], "stop": ".", "max_new_tokens": 4, "temperature": 0.0}
    (found,) = model.generate("b", beams=256, search=search, ban=["<unk>"], **rules)
    sizes = (itertools.product("abc", repeat=size) for size in (2, 3))
    texts = [" " + " ".join(x) for x in itertools.chain(*sizes) if {"a", "c"} <= set(x)]
    log_probs = model.log_prob([text + " ." for text in texts], "b")
    # The search may also end at an end token or use <s>, so it can only do better than these.
    assert -found.info["scores"]["loss"] >= log_probs.max() - 1e-4 and found.ended
    narrow = model.generate("b", beams=1, **rules)[0]
    assert found.info["scores"]["loss"] < narrow.info["scores"]["loss"]


def test_the_loss_of_the_beams_is_the_model_s_even_as_the_window_moves(model):
    prompt = " ".join("abcdefghijklmnop")  # with the text, more than the window of 20
    rules = {"require": ["q", "p"], "length": (9, 9), "beams": 4}
    (found,) = model.generate(prompt, **rules)
    tokens = [*found.tokens, model.tokenizer.end_id]
    ((losses, _),) = losses_after(model_of(model), [model.encode(prompt)], [tokens])
    assert found.info["scores"]["loss"] == pytest.approx(losses.sum(), abs=1e-3)


def test_finalists_are_read_again_after_only_the_last_line(with_stops):
    """With every sentence a finalist, the second reading alone picks as for a one-line prompt."""

    def written(prompt, rereading):
        own = {"draws": 8, "token_bonus": 0.0, "margin": 1e3, "finalists": 1000}
        rules = {"require": ["a", "c"], "stop": ".", "max_new_tokens": 3, "temperature": 0.0}
        search = extend.Beams(rereading=rereading, **own)
        return with_stops.generate(prompt, beams=256, search=search, **rules)[0].tokens

    prompts = [f"{x} {x} {x} {x} {x} {x}\n{y}" for x in "abc" for y in "ab"]
    reread = [written(each, 1.0) for each in prompts]
    assert reread == [written(each[-1], 0.0) for each in prompts]
    assert reread != [written(each, 0.0) for each in prompts]


def test_the_text_goes_on_after_the_sentence_under_the_same_rules(with_stops):
    rules = {"require": "a .", "ban": "b", "length": (12, 12), "beams": 4, "temperature": 5.0}
    rules |= {"num_samples": 4, "search": extend.Beams(token_bonus=0.0)}
    samples = with_stops.generate("c", trajectory=True, **rules)
    for each in samples:
        assert "." in each.text[:-1] and "b" not in each.text and len(each.tokens) == 12
        assert [block[-1][0] for block in each.trajectory.blocks][:12] == each.tokens
    assert len({each.text for each in samples}) > 1
    assert [x.text for x in with_stops.generate("c", **rules)] == [x.text for x in samples]


def test_words_are_paced_and_do_not_pile_up_at_the_limit(model):
    """The model never chooses these words by itself, and never ends."""
    ids = model.tokenizer.encode("o p q")
    unwilling = ssd_jax.Guide(lambda draft: -draft.probs[:, np.array(ids)].sum(), strength=6)
    rules = {"require": list("opq"), "length": (16, 16), "attempts": 1, "num_samples": 16}
    samples = model.generate(guides=[unwilling], **rules)
    places = np.sort([[each.tokens.index(x) for x in ids] for each in samples], axis=1)
    assert (places.mean(axis=0) < [5, 9, 13]).all()


def test_ranking_by_likelihood_keeps_the_likeliest_tokens(model):
    settings = {"length": (5, 5), "temperature": 2.0}
    pool = model.generate("a", num_samples=4, **settings)
    (best,) = model.generate("a", best_of=4, rank_by="likelihood", **settings)
    texts = [[*each.tokens, model.tokenizer.end_id] for each in pool]
    losses = [x[0].sum() for x in losses_after(model_of(model), [model.encode("a")] * 4, texts)]
    assert best.text == pool[np.argmin(losses)].text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"require": "a|"}, "parts alternatives"),
        ({"require": "zebra|yak"}, "doesn't know 'zebra'"),
        ({"require": ["a", ["b", "c"]]}, "Alternatives are one string"),
        ({"prompts": list("abc"), "ban": [["a"], ["b"]]}, "2 ban lists and 3 prompts"),
        ({"require": [["a"]], "ban": [["b"], ["c"]]}, "as many entries"),
        ({"beams": 4}, "Give some"),
        ({"beams": 0, "require": "a"}, "from 1 to 256"),
        ({"beams": 4, "require": "a", "particles": 4}, "no guide, particles"),
        ({"beams": 1, "require": "a", "search": extend.Beams()}, "nothing to choose from"),
    ],
)
def test_bad_requests(model, arguments, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.generate(**arguments)


def test_beams_need_next_token_decoding():
    model = random_model(tiny_config(ONE_LAYER))
    with pytest.raises(ssd_jax.InputError, match="--next_token true"):
        model.generate(require="q", **QUICK)
    (each,) = model.generate(require="q", next_token=True, **QUICK)
    assert "q" in each.text and each.info["decoder"] == "next_token"
