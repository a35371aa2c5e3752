"""Controls are judged by regular expressions on the decoded text, and by enumeration."""

import itertools
import re

import jax
import numpy as np
import pytest
from helpers import ONE_LAYER, random_model, step_at, tiny_config, write_wordpiece
from scipy import special, stats

import ssd_jax
from ssd_jax.config.sections import SampleConfig, TokenizerConfig
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.data.toy import toy_corpus
from ssd_jax.guidance.lexical import patterns
from ssd_jax.guidance.lexical.constraints import LexicalConstraints, build_constraint
from ssd_jax.guidance.projection import Projection, TokenPrediction

pytestmark = pytest.mark.usefixtures("shared_shapes")
BPE = build_tokenizer(TokenizerConfig(vocab_size=280), toy_corpus(50))


def has(word, text):
    phrase = r"\s+".join(map(re.escape, word.split()))
    return bool(re.search(rf"\b{phrase}\b", text, re.IGNORECASE))


def accepts(pattern, text):
    machine, state = patterns.all_of([pattern]), patterns.START
    for byte in text.encode():
        state = machine.moves[state, byte]
    return machine.accepting[state]


def test_the_machines_agree_with_regular_expressions():
    rules = [
        (patterns.Banned(["ab", "a b"]), lambda text: not (has("ab", text) or has("a b", text))),
        (patterns.Banned(["."]), lambda text: "." not in text),
        (patterns.Required([".b"]), lambda text: bool(re.search(r"\.b\b", text))),
        (patterns.Required(["a a", "b"]), lambda text: has("a a", text) and has("b", text)),
        (
            patterns.Template(["a", " b ", "."]),
            lambda text: bool(re.fullmatch(r" ?a\S.* b \S.*\.", text)),
        ),
    ]
    rng = np.random.default_rng(0)
    pieces = ["a", "A", "b", " ", " ", ".", " b ", "a "]
    texts = ["".join(rng.choice(pieces, size=rng.integers(9))) for _ in range(20_000)]
    for pattern, holds in rules:
        machine, verdicts = patterns.all_of([pattern]), []
        for text in texts:
            state = patterns.START
            for byte in text.encode():
                state = machine.moves[state, byte]
            verdicts.append(bool(machine.accepting[state]))
        assert verdicts == list(map(holds, texts)) and 5 < sum(verdicts) < len(texts) - 5


def test_letters_outside_ascii():
    assert not accepts(patterns.Banned(["café"]), "a CAFÉ.")
    assert not accepts(patterns.Banned(["pub"]), "the “pub’s” door")
    assert not accepts(patterns.Banned(["красная площадь"]), "Красная\nплощадь")
    assert accepts(patterns.Required(["école"]), "An École.")
    assert not accepts(patterns.Required(["caf"]), "a café.")


@pytest.mark.exact_shapes
def test_a_block_is_drawn_from_the_prediction_given_the_rules():
    tokenizer = build_tokenizer(TokenizerConfig(kind="word"), ["a b c"])
    controls = LexicalConstraints(require="a", ban="b a", length=(2, 3))
    constraint, _ = build_constraint(controls, tokenizer, SampleConfig(max_new_tokens=4), [""])
    logits = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32) / 2

    def text_of(block):
        return tuple(itertools.takewhile(lambda token: token != tokenizer.end_id, block))

    expected = {}
    for block in itertools.product(range(6), repeat=4):
        text = tokenizer.decode(text_of(block)).replace("<s>", "\n")  # as in a sample's text
        if 2 <= len(text_of(block)) <= 3 and has("a", text) and not has("b a", text):
            chance = special.softmax(logits.astype(float), axis=1)[range(4), block].prod()
            expected[text_of(block)] = expected.get(text_of(block), 0) + chance

    @jax.jit
    def draw(constraint, keys):
        rows, projection = len(keys), Projection.create(SampleConfig(top_p=1.0))
        prediction = TokenPrediction(jax.numpy.tile(logits, (rows, 1, 1)), 1.0, projection, keys)
        start = np.full(rows, patterns.START, np.int32)
        return constraint(prediction, step_at(0, keys, None), start)[0].choose().tokens

    keys = jax.random.split(jax.random.key(0), (20_000, 4))
    drawn = list(map(text_of, draw(constraint, keys).tolist()))
    assert set(drawn) == set(expected)
    chances = np.array(list(expected.values()))
    counts = [drawn.count(text) for text in expected]
    assert stats.chisquare(counts, len(drawn) * chances / chances.sum()).pvalue > 1e-3


@pytest.fixture(scope="module")
def model():
    """Random weights, so it wants none of what is asked, and words span tokens and blocks."""
    return random_model(tiny_config(ONE_LAYER), BPE)


@pytest.mark.parametrize("projection", ["joint", "sampling", "multi_hot"])
def test_required_words_appear(model, projection):
    words = ["zebra", "café au lait"]
    samples = model.generate(require=words, max_new_tokens=23, projection=projection, num_samples=8)
    assert all(has(word, sample.text) for word in words for sample in samples)


def test_there_is_room_for_the_banned_words_that_the_refusal_promises():
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (700, 8))
    words = list(map("".join, letters))
    with pytest.raises(ssd_jax.InputError, match="500 banned ones of 8 English letters"):
        build_constraint(LexicalConstraints(ban=words), BPE, SampleConfig(), [""])
    rule, _ = build_constraint(LexicalConstraints(ban=words[:500]), BPE, SampleConfig(), [""])
    for number, word in enumerate(words):
        state = patterns.START
        for token in BPE.encode(f"The {word.title()}."):
            state = rule.moves[1, state, rule.kinds[token]]
        assert (state == patterns.DEAD) == (number < 500)


def test_banned_words_never_appear():
    model = random_model(tiny_config(ONE_LAYER))
    settings = {"num_samples": 32, "max_new_tokens": 22, "temperature": 3.0}
    free = " ".join(sample.text for sample in model.generate(**settings))
    pair = re.search(r"\b[a-q] [a-q]\b", free)[0]
    banned = [pair.upper(), re.search(rf"\b(?![{pair}])[a-q]\b", free)[0]]
    assert all(has(word, free) for word in banned)
    for sample in model.generate(ban=banned, **settings):
        assert not any(has(word, sample.text) for word in banned)


@pytest.mark.parametrize("length", [(0, 0), (5, 7), (8, 8), (21, 23)])
def test_the_text_ends_within_its_length(model, length):
    for sample in model.generate(["", "The fox"], length=length, num_samples=4):
        assert sample.ended and length[0] <= len(sample.tokens) <= length[1]


@pytest.mark.exact_shapes
def test_controls_hold_together(model):
    controls = {"template": "The ___ saw ___!", "require": "owl", "ban": "the fox"}
    for sample in model.generate(num_samples=8, length=(18, 19), **controls):
        assert re.fullmatch(r"The \S.* saw \S.*!", sample.text, re.DOTALL)
        assert has("owl", sample.text) and sample.ended and len(sample.tokens) in (18, 19)


@pytest.mark.exact_shapes
def test_a_template_is_spelled_as_an_uncased_tokenizer_can(tmp_path):
    write_wordpiece(tmp_path)
    model = random_model(tiny_config(ONE_LAYER), from_hub(str(tmp_path)))
    for sample in model.generate(template="The ___ was Cold.", num_samples=4, max_new_tokens=16):
        assert re.fullmatch(r"the \S.* was cold\.", sample.text)


@pytest.mark.exact_shapes
def test_a_template_of_whole_words_with_gaps_side_by_side():
    tokenizer = build_tokenizer(TokenizerConfig(kind="word"), toy_corpus(50))
    model = random_model(tiny_config(ONE_LAYER), tokenizer)
    for sample in model.generate(template="The ___ ___ left it.", num_samples=4, length=(0, 6)):
        assert re.fullmatch(r"The \S+ \S+ left it\.", sample.text)


def test_pieces_join_into_the_text():
    text = "A fox, a café\nand 日本."
    assert b"".join(BPE.pieces[id_] for id_ in BPE.encode([text])[0]).decode() == " " + text


@pytest.mark.parametrize(
    "controls, message",
    [
        ({"template": "a b_c"}, "no gap"),
        ({"template": "zebra ___"}, "doesn't know 'zebra'"),
        ({"require": "zebra"}, "doesn't know 'zebra'"),
        ({"require": "a", "ban": "A"}, "conflict"),
        ({"require": ["a", "b", "c"], "max_new_tokens": 2}, "need more tokens"),
        ({"require": list("abcdefghijklm")}, "4,096 states"),
        ({"require": None}, "must be a string"),
        ({"ban": [" "]}, "can't be empty"),
        ({"length": (5, 4)}, "greatest length must be from 5"),
        ({"length": 5}, "the fewest tokens and the most"),
        ({"length": (1, 4), "max_new_tokens": 9}, "not both"),
        ({"length": (1, 4), "stop_at_end": False}, "stop_at_end=true"),
    ],
)
def test_bad_controls(controls, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        random_model(tiny_config()).generate(**controls)
