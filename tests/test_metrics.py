"""Each metric against a case worked out by other means."""

import numpy as np
import pytest
import sacrebleu

import ssd_jax
from ssd_jax.evaluation import diversity, references
from ssd_jax.evaluation.bootstrap import estimate, ratio


def scores(texts, gold=None, **settings):
    found = ssd_jax.Evaluator(judge=None, **settings).score(texts, gold=gold)["scores"]
    return {name: each["value"] for name, each in found.items()}


def value(metric):
    return estimate(metric, None).value


def random_texts(seed, count, fewest=1):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(list("abc"), rng.integers(fewest, 12))) for _ in range(count)]


def test_dist_is_over_each_prompts_words():
    texts, groups = ["a b a b", "a b c", "x x x", ""], [[0, 1], [2], [3]]
    found = [value(diversity.dist(texts, groups, n)) for n in (1, 2, 3)]
    # {a, b, c}, {ab, ba, bc} and {aba, bab, abc} of 7 words; one of each of 3 words.
    assert found == pytest.approx([100 * (3 / 7 + 1 / 3) / 2] * 3)
    assert value(diversity.dist(["a b c d"], [[0]], 3)) == 50
    # As in the authors' code, a space at the start makes an empty word.
    assert value(diversity.dist([" a a a"], [[0]], 1)) == 50


def test_distinct_trigrams_ignore_case_and_split_off_punctuation():
    assert scores(["A b, c", "a B, d"])["distinct_trigrams"] == 75


def test_zipf_is_the_exponent_of_a_power_law_over_the_commonest_5000():
    assert diversity.zipf([[rank] * (3600 // rank**2) for rank in range(1, 7)]) == pytest.approx(2)
    assert diversity.zipf([list(range(5000)) * 2, [-1, -2]]) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "tokens, loops",
    [
        ("xabcabc", True),
        ("abcabcx", False),
        ("xababab", False),  # the ending with the most copies has only 2 tokens
        ("xabbabb", False),  # "b" ties with "abb", and is shorter
        ("a" * 50, False),
        ("a" * 51, True),
        (list(range(90)) * 2, True),
        (list(range(91)) * 2, False),
        ("", False),
    ],
)
def test_repetition(tokens, loops):
    assert diversity.ends_in_a_loop(tokens) == loops


def test_entropy_is_the_mean_of_each_samples_own():
    assert scores(["a a b c", "x x", ""])["entropy"] == pytest.approx(1.5 * np.log(2) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_self_bleu_equals_sacrebleus_against_all_the_others(seed):
    texts = random_texts(seed, 2 + 4 * seed)
    each = [sacrebleu.sentence_bleu(x, texts[:i] + texts[i + 1 :]) for i, x in enumerate(texts)]
    assert scores([*texts, ""])["self_bleu"] == pytest.approx(np.mean([x.score for x in each]))


def test_copies_and_known_4grams():
    found = scores(["A b c d e", "b c d e f", "z", ""], training_set=["a b  c d E", "y z"])
    assert (found["copied"], found["known_4grams"], found["length"]) == (25, 75, 11 / 4)


def test_bleu_and_rouge_of_a_worked_case():
    found = scores(["a b c d x e"], gold=["a b c d e f g h"])
    precisions = 5 / 6 * 3 / 5 * 2 / 4 * 1 / 3
    assert found["bleu"] == pytest.approx(100 * np.exp(1 - 8 / 6) * precisions**0.25)
    assert found["rouge_l"] == pytest.approx(100 * 2 * 5 / (6 + 8))
    assert scores(["a b"], gold=[["c", "a b"]])["rouge_l"] == 100


def test_bleu_is_of_the_corpus_with_several_references():
    texts, *golds = (random_texts(seed, 20, fewest) for seed, fewest in enumerate([0, 1, 1]))
    found = scores(texts, gold=list(zip(*golds, strict=True)))["bleu"]
    assert found == pytest.approx(sacrebleu.corpus_bleu(texts, golds).score)


def test_mauve_of_disjoint_texts_is_the_area_under_a_known_curve():
    one, other = np.eye(8)[:2, None] + np.random.default_rng(0).normal(size=(2, 100, 8)) / 100
    # With no cluster in common the curve is (λ⁵, (1 - λ)⁵), whose area is 1/252.
    assert references.mauve(one, other) == pytest.approx(100 / 252, rel=0.05)
    assert references.mauve(one, one) == pytest.approx(100)
    with pytest.raises(references.NotComputed, match="needs 100.*there are 99 and 100"):
        references.mauve(one[1:], other)


def test_an_interval_is_that_of_the_normal_approximation_and_keeps_a_prompt_whole():
    values = np.random.default_rng(0).normal(size=400)
    error = 1.96 * values.std() / 20
    for copies in (1, 4):  # copies within a prompt add no certainty
        units = np.arange(400 * copies).reshape(400, copies).tolist()
        found = estimate(ratio(np.repeat(values, copies)), units).as_dict()
        expected = [values.mean(), values.mean() - error, values.mean() + error]
        np.testing.assert_allclose(list(found.values()), expected, atol=0.15 * error)
