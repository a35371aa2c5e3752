"""Words in every script: in the metrics, in new tokenizers and in stored ones."""

import json
import random
import re
import unicodedata

import pytest
import regex
import sacrebleu
import tokenizers
from helpers import CASES
from rouge_score import rouge_scorer

import ssd_jax
from ssd_jax import evaluate
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import words
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.data.toy import toy_corpus
from ssd_jax.sampling.search.scores import agreement

MARKS = (CASES / "marks.txt").read_text(encoding="utf-8").splitlines()
ENGLISH = [*toy_corpus(30), "It's £20-25, isn't it?  Ask a_b (or Mr. O'Neil): 3.5/5...", '"Go!"']
# The first and the last letter of a stretch of Latin, Greek, Cyrillic, Hebrew, Arabic, Devanagari,
# Bengali, Tamil, Thai, Tibetan, Myanmar, Ethiopic, Khmer, kana, Han, Hangul, emoji and punctuation.
RANGES = [
    "aɏ",
    "Αω",
    "Ая",
    "ְת",
    "ءْ",
    "ँॿ",
    "ঁ্",
    "அ்",
    "ก์",
    "ཀྼ",
    "က်",
    "ሀፚ",
    "ក្",
    "ぁヿ",
    "一龥",
    "가힣",
    "😀🙏",
    "!/",
]


def scores(texts, gold=None):
    found = ssd_jax.Evaluator(judge=None).score(texts, gold=gold)["scores"]
    return {name: each["value"] for name, each in found.items()}


def random_texts(count):
    rng = random.Random(0)
    for _ in range(count):
        ranges = rng.sample(RANGES, rng.choice([1, 1, 3]))
        letters = [
            chr(rng.randint(*map(ord, rng.choice(ranges)))) for _ in range(rng.randint(1, 25))
        ]
        assigned = (x for x in letters if unicodedata.category(x) != "Cn")
        yield "".join(x + " " * (rng.random() < 0.2) for x in assigned).strip() or "x"


@pytest.mark.parametrize("name, length", [("same_hindi", 8), ("same_chinese", 13)])
def test_identical_texts_score_100_and_the_report_says_how_they_were_cut(
    name, length, tmp_path, capsys
):
    output = tmp_path / "scores.json"
    evaluate.main([f"--samples={CASES / name}.jsonl", "--judge=none", f"--output={output}"])
    found = json.loads(output.read_text())["results"][f"{CASES / name}.jsonl"]["scores"]
    values = [found[each]["value"] for each in ("bleu", "rouge_l", "length")]
    assert values == pytest.approx([100, 100, length])
    assert ("each character counts as a word" in capsys.readouterr().out) == ("chinese" in name)


def test_any_text_scores_100_against_itself_in_either_normal_form():
    for text in random_texts(200):
        found = scores([text], [unicodedata.normalize("NFD", text)])
        assert [found["bleu"], found["rouge_l"]] == pytest.approx([100, 100]), text


def test_chinese_is_scored_as_sacrebleu_scores_it():
    text, gold = "这家小店的面条，又便宜又好吃。", "这家小店的饺子，又贵又好吃。"
    expected = sacrebleu.corpus_bleu([text], [[gold]], tokenize="zh").score
    assert 10 < expected == pytest.approx(scores([text], [gold])["bleu"])
    assert agreement([text, gold, "明天下雨"]).argmin() == 2
    assert scores(["面条面条"])["dist_1"] == 50


def test_other_scripts_punctuation_is_no_part_of_a_word():
    assert scores(["यह घर है।"], ["यह घर है ।"])["bleu"] == pytest.approx(100)
    assert 30 < scores(["ང་བོད་སྐད་སློབ་ཀྱི་ཡིན།"], ["ང་བོད་ཡིག་སློབ་ཀྱི་ཡིན།"])["bleu"] < 100


def test_english_is_scored_as_the_libraries_score_it():
    gold, rouge = ENGLISH[1:] + ENGLISH[-2:-1], rouge_scorer.RougeScorer(["rougeL"])
    found, pairs = scores(ENGLISH, gold), zip(gold, ENGLISH, strict=True)
    each = [100 * rouge.score(*pair)["rougeL"].fmeasure for pair in pairs]
    assert found["rouge_l"] == pytest.approx(sum(each) / len(each))
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(ENGLISH, [gold]).score)
    for text in ENGLISH:
        assert list(words.lower_words(text)) == re.findall(r"\w+|[^\w\s]", text.lower())


@pytest.mark.parametrize("kind", ["word", "treebank"])
def test_a_word_keeps_its_marks_and_chinese_is_cut_into_characters(kind):
    tokenizer = build_tokenizer(TokenizerConfig(kind=kind), MARKS)
    assert list(map(len, tokenizer.encode(MARKS))) == [scores([x])["length"] for x in MARKS]
    assert list(map(len, tokenizer.encode(MARKS))) == [5, 3, 8]
    decoded = [tokenizer.decode(ids).strip() for ids in tokenizer.encode(MARKS)]
    assert decoded == list(map(words.composed, MARKS))


def test_bpe_can_learn_a_word_with_marks():
    tokenizer = build_tokenizer(TokenizerConfig(), MARKS)
    assert list(map(len, tokenizer.encode(MARKS[:2]))) == [5, 3]


def test_any_text_comes_back_from_a_new_tokenizer():
    texts = list(map(words.composed, random_texts(300)))
    bpe, word, treebank = (
        build_tokenizer(TokenizerConfig(kind=kind, vocab_size=9000), texts)
        for kind in ("bpe", "word", "treebank")
    )
    for text in texts:
        assert bpe.decode(bpe.encode(text)) == word.decode(word.encode(text)) == " " + text
        assert treebank.decode(treebank.encode(text)).replace(" ", "") == text.replace(" ", "")
        assert treebank.split_words(text) == words.split_words(text)


@pytest.mark.parametrize("kind", ["bpe", "word"])
def test_english_is_cut_as_gpt2_cuts_it(kind):
    definition = build_tokenizer(TokenizerConfig(kind=kind), ENGLISH).definition
    ours = tokenizers.Tokenizer.from_str(definition).pre_tokenizer
    theirs = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    for text in [*ENGLISH, " a  b\n\nc "]:
        cut, expected = ([x for x, _ in each.pre_tokenize_str(text)] for each in (ours, theirs))
        assert cut == expected


def test_a_stored_treebank_tokenizer_keeps_its_own_rule():
    definition = json.loads(build_tokenizer(TokenizerConfig(kind="treebank"), MARKS).definition)
    definition["pre_tokenizer"]["pattern"]["Regex"] = r"\w+|\S"
    assert Tokenizer(json.dumps(definition), 0, 1).split_words(MARKS[2]) == [MARKS[2]]


@pytest.mark.parametrize("kind", ["word", "treebank"])
def test_unk_in_a_corpus_is_the_unknown_token(kind):
    lines = [*(CASES / "unk.txt").read_text().splitlines(), "<unk> ( <unk> )"]
    tokenizer = build_tokenizer(TokenizerConfig(kind=kind), lines)
    encoded = tokenizer.encode(lines)
    assert [(len(x), x.count(tokenizer.unknown_id)) for x in encoded] == [(7, 1), (6, 1), (4, 2)]
    assert all(tokenizer.pieces) and not regex.search("unk(?!>)", tokenizer.decode(range(99)))
