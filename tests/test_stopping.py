"""A stopped sample is the unstopped one, cut before its first stop string."""

import functools
import re

import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    MASKED,
    ONE_LAYER,
    random_model,
    random_word_model,
    read_rows,
    tiny_config,
)

import ssd_jax
from ssd_jax.cli import sample
from ssd_jax.cli.output import Output
from ssd_jax.guidance.lexical import patterns
from ssd_jax.sampling.stopping import stop_in

pytestmark = pytest.mark.usefixtures("shared_shapes")
EVENLY = {"num_samples": 8, "temperature": 3.0, "max_new_tokens": 24}


@functools.cache
def model_of_kind(kind):
    changes = {"ssd-lm": {}, "masked": MASKED, "autoregressive": AUTOREGRESSIVE}[kind]
    return random_model(tiny_config(ONE_LAYER, changes))


def cut(text, stops):
    """By another way than the package's: one character at a time."""
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))]
    return text


def test_the_first_string_to_be_completed_decides():
    assert stop_in("xabc", ["abc", "b"]) == 2 and stop_in("xabc", ["bc", "abc"]) == 1
    assert stop_in("xabc", ["y"]) is None


@pytest.mark.parametrize(
    "kind, decoder",
    [("ssd-lm", {}), ("ssd-lm", {"verify": True}), ("masked", {}), ("autoregressive", {})],
)
def test_a_stop_string_cuts_the_text_and_saves_the_calls(kind, decoder):
    model, settings = model_of_kind(kind), EVENLY | decoder | {"stop_at_end": False}
    free = model.generate("a b", **settings)
    # One spans tokens and ends inside one, since a token is a space and a letter.
    stops = [re.search(r"[a-q] [a-q] ", free[0].text[2:])[0], free[1].text[3:6]]
    stopped = model.generate("a b", stop=stops, **settings)
    assert [x.text for x in stopped] == [cut(x.text, stops) for x in free]
    for whole, part in zip(free, stopped, strict=True):
        assert part.ended == (part.text != whole.text)
        assert part.tokens == whole.tokens[: len(part.tokens)]
    assert all(len(stopped[n].tokens) < 10 for n in (0, 1))
    assert all(stopped[n].network_calls < free[n].network_calls for n in (0, 1))


def test_a_diffusion_lm_s_text_is_cut():
    model = random_word_model(tiny_config(ONE_LAYER, DIFFUSION_LM))
    free = model.generate("a", num_samples=8)
    stop = max(free, key=lambda x: len(x.words)).words[2]
    stopped = model.generate("a", num_samples=8, stop=stop)
    assert [x.text for x in stopped] == [cut(x.text, [stop]) for x in free]
    assert all(x.words == x.text.split() and len(x.tokens) == len(x.words) for x in stopped)
    with pytest.raises(ssd_jax.InputError, match="takes no stop string"):
        model.generate(targets=["length=4"], stop="a")


@pytest.mark.parametrize("search", [{"particles": 4}, {"best_of": 4}])
def test_a_search_reads_only_the_text_before_the_stop(search):
    seen = []

    def longest(texts):
        seen.extend(texts)
        return list(map(len, texts))

    model, stops = model_of_kind("autoregressive"), list("cdef")
    samples = model.generate("a b", stop=stops, rewards=[longest], **EVENLY | search)
    assert len(set(seen)) > 8 and not any(set(stops) & set(text) for text in seen)
    assert all(x.info["scores"]["reward"] == len(x.whole) for x in samples)


def test_watching_changes_no_stopped_sample():
    model, settings = model_of_kind("autoregressive"), EVENLY | {"stop": list("cdef")}
    watched = model.generate("a b", trajectory=True, **settings)
    assert [x.text for x in watched] == [x.text for x in model.generate("a b", **settings)]
    for each in watched:
        shown = [block[-1][0] for block in each.trajectory.blocks]
        assert shown[: len(each.tokens)] == each.tokens and len(shown) <= len(each.tokens) + 4


def test_the_automaton_judges_the_text_before_the_stop():
    stops, rng = ["b.", ". .", "aab"], np.random.default_rng(0)
    machine = patterns.all_of([patterns.Required([["a", "bb"]])], stops=stops)
    verdicts = []
    for _ in range(3000):
        text, state = "".join(rng.choice(list("aab. "), rng.integers(9))), patterns.START
        for byte in text.encode():
            state = machine.moves[state, byte]
        verdicts.append(bool(re.search(r"\b(a|bb)\b", cut(text, stops))))
        assert machine.accepting[state] == verdicts[-1], text
        assert (state == patterns.DONE) == (verdicts[-1] and cut(text, stops) != text)
    assert 100 < sum(verdicts) < 2900


@pytest.mark.parametrize("beams", [1, 4])
def test_no_text_stops_before_it_has_its_words_and_its_length(beams):
    rules = {"require": ["q", "p o"], "length": (6, 16), "stop": list("abcd"), "attempts": 1}
    samples = model_of_kind("autoregressive").generate(num_samples=8, beams=beams, **rules)
    for each in samples:
        assert "q" in each.text and "p o" in each.text and not set("abcd") & set(each.text)
        assert each.ended and len(each.tokens) >= 6
    assert min(len(each.tokens) for each in samples) < 16


def test_a_stopped_job_resumes_only_with_its_stop_strings(tiny_judge, tmp_path, monkeypatch):
    def run(name, *stops):
        flags = f"--model {tiny_judge} --num_samples 6 --temperature 3 --output {tmp_path / name}"
        sample.main([*flags.split(), *(f"--stop={each}" for each in stops)])
        return read_rows(tmp_path / name)

    def write_two(self, row):
        if row == whole[2]:
            raise KeyboardInterrupt
        write(self, row)

    stops, write = ("a", "b", "c", r"\n"), Output.write
    whole = run("a.jsonl", *stops)
    assert [x["text"] for x in whole] == [cut(x["text"], "abc\n") for x in run("free.jsonl")]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "write", write_two)
        run("b.jsonl", *stops)
    with pytest.raises(ssd_jax.InputError, match="--stop"):
        run("b.jsonl", "a")
    assert run("b.jsonl", *stops) == whole


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"stop": ""}, "1 to 1,000 characters"),
        ({"stop": [3]}, "must be a string"),
        ({"stop": "\ud800"}, "surrogate"),
        ({"stop": "a", "template": "b ___"}, "takes no stop string"),
        ({"stop": "a", "require": "a"}, "conflict"),
        ({"stop": "a", "ban": "b", "stop_at_end": False}, "stop_at_end=true"),
    ],
)
def test_bad_stops(arguments, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model_of_kind("autoregressive").generate(**arguments)
