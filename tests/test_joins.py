"""The join between a prompt and its text."""

import random
import re

import pytest
import regex
from helpers import CASES, DIFFUSION_LM, ONE_LAYER, random_model, tiny_config

import ssd_jax
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.prompts import read_prompts
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.guidance.lexical import patterns

pytestmark = pytest.mark.usefixtures("shared_shapes")
QUICK = {"max_new_tokens": 24, "attempts": 1, "next_token": True}  # verify's text, compiled sooner
LETTER = r"[\p{Latin}\p{Devanagari}\d]"


def found(word, text):
    """Where `word` ends, each time that it is whole in `text`."""
    edges = [bool(regex.match(LETTER, x)) for x in (word[0], word[-1])]
    phrase = r"\s+".join(map(regex.escape, word.split()))
    pattern = f"(?<!{LETTER})" * edges[0] + phrase + f"(?!{LETTER})" * edges[1]
    return [match.span() for match in regex.finditer(pattern, text, regex.I, overlapped=True)]


@pytest.fixture(scope="module")
def demo():
    return ssd_jax.load("demo")


def wholes(demo, prompt, **constraints):
    samples = demo.generate(prompt, num_samples=16, **QUICK, **constraints)
    return [each.prompt + each.text for each in samples]


def test_constraints_hold_across_the_join(demo):
    assert all(found("front", x) for x in wholes(demo, "Cotto is by the river", require="front"))
    assert not any("coffee shop" in x for x in wholes(demo, "Cotto is a coffee", ban="coffee shop"))
    filled = wholes(demo, "The Mill is", template="land ___.")
    assert all(x.startswith("The Mill is land ") for x in filled)


def test_a_final_space_is_followed_by_a_word(demo):
    prompt = "The Mill is near Burger King"
    assert any(re.match(r"[.,]", x.removeprefix(prompt)) for x in wholes(demo, prompt))
    assert all(re.match(r" \w", x.removeprefix(prompt)) for x in wholes(demo, prompt + " "))


def test_a_diffusion_lm_follows_a_final_space_with_a_word():
    tokenizer = build_tokenizer(TokenizerConfig(kind="treebank"), ["a . , ; : ! ? b"])
    model = random_model(tiny_config(DIFFUSION_LM, ONE_LAYER), tokenizer)
    samples = model.generate(["a", "a "], num_samples=16)
    marks = [bool(re.match(r"[.,;:!?]", each.text)) for each in samples]
    assert any(marks[:16]) and not any(marks[16:])


def test_a_final_line_break_is_kept_by_a_tokenizer_that_has_one(demo):
    model = random_model(tiny_config(ONE_LAYER), build_tokenizer(TokenizerConfig(), ["a"]))
    broken, plain = (each.text for each in read_prompts(CASES / "line_break.jsonl"))
    assert model.decode(model.encode(broken + " ")) == model.decode(model.encode(plain)) + "\n"
    assert demo.encode(broken) == demo.encode(plain)  # its tokenizer makes a space of one


@pytest.mark.torch
def test_distilgpt2_reads_a_final_line_break():
    model = ssd_jax.load("distilbert/distilgpt2")
    broken, plain = (model.encode(x.text) for x in read_prompts(CASES / "line_break.jsonl"))
    assert broken == [*plain, 198]


@pytest.mark.parametrize("words", [["ab", "a b"], ["é", "aé b"], ["है", "क"], ["图书", "£a"]])
def test_the_machines_agree_with_regular_expressions_after_any_prompt(words):
    rng, pieces = random.Random(0), [*words, *"".join(words), " ", " ", "’", "ं", "馆"]
    pairs = [
        ["".join(rng.choices(pieces, k=rng.randrange(k))) for k in (4, 7)] for _ in range(3000)
    ]
    prompts = [prompt for prompt, _ in pairs]

    def is_banned(prompt, text):
        in_whole = (end > len(prompt) for x in words for _, end in found(x, prompt + text))
        return any(in_whole) or any(found(x, text) for x in words)

    def has_all(prompt, text):
        return all(any(at >= len(prompt) for at, _ in found(x, prompt + text)) for x in words)

    for pattern, holds in [
        (patterns.Banned(words), lambda *pair: not is_banned(*pair)),
        (patterns.Required(words), has_all),
    ]:
        machine, accepted = patterns.all_of([pattern], prompts), 0
        for start, (prompt, text) in zip(machine.starts, pairs, strict=True):
            whole = in_bytes = start
            for symbol in patterns.symbols_of(text.encode()):
                whole, in_bytes = (
                    machine.moves[whole, symbol],
                    machine.moves[in_bytes, symbol % 256],
                )
            if not (prompt[-1:].isspace() and text[:1].isspace()):  # there it errs toward a ban
                assert machine.accepting[whole] == holds(prompt, text), (prompt, text)
            assert machine.accepting[in_bytes] <= holds(prompt, text), (prompt, text)
            accepted += machine.accepting[whole]
        assert 5 < accepted < len(pairs) - 5


def test_constraints_hold_on_prompt_plus_text_for_random_prompts(demo):
    rng, pieces = (
        random.Random(0),
        ["river", "coffee", "coff", "The", " ", " ", ".", "\n", "é", "("],
    )
    prompts = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(64)]
    banned = ["coffee shop", "riverside"]
    for each in demo.generate(prompts, require="side", ban=banned, **QUICK):
        whole, join = each.prompt + each.text, len(each.prompt)
        assert any(at >= join for at, _ in found("side", whole))
        assert not any(end > join for word in banned for _, end in found(word, whole))
    for each in demo.generate(prompts, template="side ___.", **QUICK):
        assert any(at >= len(each.prompt) for at, _ in found("side", each.prompt + each.text))


@pytest.mark.parametrize(
    "prompt, is_spaced",
    [
        ('"good"', True),
        ("food &", True),
        ("है।", True),
        ('is "', False),
        ("(", False),
        ("图", False),
    ],
)
def test_a_template_is_spaced_from_the_prompt_as_writing_is(prompt, is_spaced):
    machine = patterns.all_of([patterns.Template(["land ", "."])], [prompt])
    assert (machine.moves[machine.starts[0], ord("l")] == patterns.DEAD) == is_spaced


@pytest.mark.parametrize("count", [8, 200])
def test_too_many_required_words_are_refused_before_a_machine_is_built(demo, count, monkeypatch):
    words = ["cheap", "river", "family", "Italian", "coffee", "rating", "centre", "Burger"]
    monkeypatch.setattr(patterns, "all_of", None)
    with pytest.raises(ssd_jax.InputError, match="about 6 required words"):
        demo.generate(require=[*words, *(f"word{n}x" for n in range(count - 8))])
