"""Rewards, particles, and the checks that draw a steered sample again."""

import dataclasses

import numpy as np
import pytest
from helpers import NO_HEAD, ONE_LAYER, all_logits, network_of, random_model, read_rows, tiny_config
from scipy import special

import ssd_jax
from ssd_jax import sample
from ssd_jax.api import model_of
from ssd_jax.protocols import Continuation
from ssd_jax.sampling import checks
from ssd_jax.sampling.checks import rambles
from ssd_jax.sampling.particles import log_weights, systematic_resample
from ssd_jax.sampling.pipeline import assemble
from ssd_jax.sampling.request import check_request

pytestmark = pytest.mark.usefixtures("shared_shapes")
EVENLY = {"temperature": 20.0, "top_p": 1.0, "min_p": 0.0, "next_token": True}


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


def early_letters(texts):
    return [sum(word in "abcd" for word in text.split()) for text in texts]


def texts_of(samples):
    return [each.prompt + each.text for each in samples]


def test_particles_gain_more_reward_than_ranking_as_many_samples(model):
    def mean_reward(**settings):
        samples = model.generate(num_samples=8, length=(8, 8), **EVENLY, **settings)
        return np.mean(early_letters(texts_of(samples)))

    ranked = mean_reward(rewards=[early_letters], best_of=16)
    assert mean_reward(rewards=[early_letters]) > ranked + 1 and ranked > mean_reward() + 1


@pytest.mark.parametrize("mode", [{}, EVENLY], ids=["diffusion", "head"])
def test_particles_follow_the_seed_and_not_the_batch(model, mode):
    def generate(prompts=("a", "e f g", ""), **settings):
        return model.generate(prompts, rewards=[early_letters], particles=3, **mode, **settings)

    assert generate() == generate(batch_size=1) != generate(seed=1)
    assert generate()[:1] == generate(["a"])


def test_verification_changes_no_particle(model):
    plain, verified = (
        model.generate("a", rewards=[early_letters], particles=4, num_samples=3, **{mode: True})
        for mode in ("next_token", "verify")
    )
    assert texts_of(plain) == texts_of(verified)


def test_constraints_hold_when_particles_are_copied(model):
    rules = {"require": ["q p"], "ban": "a", "length": (6, 8)}
    samples = model.generate(rewards=[early_letters], num_samples=4, **rules, **EVENLY)
    for each in samples:
        assert "q p" in each.text and "a" not in each.text.split() and 6 <= len(each.tokens) <= 8


def test_a_reward_reads_prompts_and_unfinished_texts_at_the_chosen_period(model):
    lengths = set()

    def record(texts):
        assert all(text.startswith("q") for text in texts)
        lengths.update(len(text.split()) - 1 for text in texts)
        return early_letters(texts)

    model.generate("q", rewards=[record], resample_every=3, template="a b c d e f g ___", **EVENLY)
    assert {3, 6} <= lengths <= {3, 6, 8}


def test_rewards_are_summed_and_minus_infinity_rules_a_text_out(model):
    def no_a(texts):
        return (-np.inf if "a" in text.split() else 0 for text in texts)

    samples = model.generate(rewards=[early_letters, no_a], num_samples=4, **EVENLY)
    assert "a" not in " ".join(texts_of(samples)).split()
    assert min(early_letters(texts_of(samples))) >= 3


@pytest.mark.parametrize("seed", range(5))
def test_each_particle_has_its_share_of_copies_at_any_scale_of_reward(seed):
    rng = np.random.default_rng(seed)
    rewards = np.append(rng.normal(size=11), -np.inf)
    weights = np.exp(log_weights(rewards))
    for scaled in (1e-200 * rewards, 1e200 * rewards, rewards + 100):
        np.testing.assert_allclose(np.exp(log_weights(scaled)), weights)
    copies = np.bincount(systematic_resample(weights, 12, rng.random()), minlength=12)
    assert (np.abs(copies - 12 * weights / weights.sum()) < 1).all() and copies[-1] == 0
    assert systematic_resample(np.ones(12), 12, rng.random()).tolist() == [*range(12)]


@pytest.mark.parametrize(
    "reward, message",
    [
        (lambda texts: 1 / 0, "raised ZeroDivisionError.*unfinished or empty"),
        (lambda texts: [np.nan] * len(texts), "gave nan for .*not NaN"),
        (lambda texts: [np.inf] * len(texts), "gave inf"),
        (lambda texts: [1.0] * (len(texts) + 1), "a number for each of its"),
        (lambda texts: 1.0, "a number for each of its"),
        (lambda texts: None, "a number for each of its"),
        (lambda texts: texts, "a number for each of its"),
        (ssd_jax.Guide(abs), "scores a draft, and a reward scores texts"),
        ("length", "A reward is a function"),
    ],
)
def test_a_bad_reward(model, reward, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.generate(rewards=[reward], **EVENLY)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"rewards": len}, "rewards is a list"),
        ({"rewards": [len], "particles": 1}, "Set particles or best_of"),
        ({"rewards": [len], "particles": 1001}, "1,000"),
        ({"rewards": [len], "attempts": 2}, "attempts or particles"),
        ({"rewards": [len], "verify": True, "temperature": 0}, "all be the same"),
        ({"particles": 4}, "something to choose by"),
        ({"resample_every": 4}, "is for particles"),
        ({"attempts": 4}, "needs a classifier"),
        ({"best_of": 2, "rank_by": "reward"}, "give some"),
        ({"best_of": 2, "rank_by": "classifier", "guides": [ssd_jax.Guide(abs)]}, "can't rank"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(model, settings, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.generate(**settings)


def test_the_command_takes_a_reward_from_a_file(model, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "mine.py").write_text("def size(texts):\n    return [len(x) for x in texts]\n")
    flags = [f"--model={tmp_path}/model", "--num_samples=2", "--particles=4"]
    sample.main([*flags, f"--reward={tmp_path}/mine.py:size", f"--output={tmp_path}/out.jsonl"])
    expected = model.generate(num_samples=2, particles=4, rewards=[lambda x: map(len, x)])
    assert [row["text"] for row in read_rows(tmp_path / "out.jsonl")] == texts_of(expected)
    for name, message in {"mine.py": "as in mine.py:score", "mine.py:x": "no function x"}.items():
        with pytest.raises(ssd_jax.InputError, match=message):
            sample.main([*flags, f"--reward={tmp_path}/{name}"])


def test_disfluency_is_the_surprise_that_exceeds_the_entropy(model, monkeypatch):
    monkeypatch.setattr(checks, "_USUAL_SURPRISE", 0.5)
    context, tokens = model.encode("a b"), [5, 9, 4, 11]
    row = np.array([*context, *tokens, model.tokenizer.end_id])
    logits = np.asarray(all_logits(network_of(model), row))[len(context) - 1 : -1]
    log_probs = special.log_softmax(logits, axis=1)
    excess = (np.exp(log_probs) * log_probs).sum(axis=1) - log_probs[range(5), row[-5:]] - 0.5
    assert excess.min() < 0 < excess.max()

    pipeline = assemble(model_of(model), check_request(model_of(model), "a b"))
    found = checks.disfluency(pipeline, [Continuation(0, 0, tokens, ended=True)])
    assert found == pytest.approx([np.maximum(excess, 0).sum()], abs=1e-4)


def test_only_a_sample_that_fails_its_check_is_drawn_again(model, monkeypatch):
    def late_letters(_, written):
        return np.array([float(each.tokens[0] >= 11) for each in written])

    monkeypatch.setattr(checks, "disfluency", late_letters)
    settings = {"require": "c", "length": (6, 8), "num_samples": 8, **EVENLY}
    first, checked = model.generate(attempts=1, **settings), model.generate(**settings)
    assert 0 < late_letters(None, first).sum() < 8 and not late_letters(None, checked).any()
    for before, after in zip(first, checked, strict=True):
        assert (before == after) == (before.tokens[0] < 11)
        assert before == after or after.network_calls > before.network_calls
    assert model.generate(batch_size=1, **settings) == checked


def test_the_attempt_that_falls_least_short_is_kept(model, monkeypatch):
    seen = []

    def never_passes(_, written):
        seen.append(dataclasses.replace(written[0]))
        return np.array([(3.0, 1.0, 2.0)[len(seen) - 1]])

    monkeypatch.setattr(checks, "disfluency", never_passes)
    (kept,) = model.generate(require="c", length=(6, 8), attempts=3, **EVENLY)
    assert [each.tokens == kept.tokens for each in seen] == [False, True, False]


def test_without_a_head_a_template_has_no_check():
    headless = random_model(tiny_config(ONE_LAYER, NO_HEAD))
    assert check_request(model_of(headless), template="a ___").attempts == 1
    with pytest.raises(ssd_jax.InputError, match="next-token head"):
        headless.generate(template="a ___", attempts=2)


def test_particles_draw_from_more_tokens_unless_the_user_chose_the_cut():
    model = model_of(random_model(tiny_config(ONE_LAYER, sample={"min_p": 0.08, "top_p": 0.6})))

    def cuts(**arguments):
        settings = check_request(model, rewards=[len], **arguments).settings
        return [round(settings.min_p, 6), round(settings.top_p, 6)]

    assert cuts() == [0.02, 0.9] and cuts(top_p=0.6) == cuts(best_of=4) == [0.08, 0.6]


def test_a_text_that_rambles_is_told_from_its_peers():
    demo = ssd_jax.load("demo")
    pipeline = assemble(model_of(demo), check_request(model_of(demo)))
    texts = [
        "Cotto is a pub.",
        "The Mill is a cheap coffee shop near The Sorrento in the riverside area.",
    ]
    texts.append("Cotto is a pub would leave it to mist and region of food was to find the by.")
    written = [Continuation(0, 0, demo.tokenizer.encode(text), ended=True) for text in texts]
    assert rambles(pipeline, written).tolist() == [False, False, True]


@pytest.mark.parametrize("search", [{}, {"best_of": 8, "rank_by": "mbr", "particles": 2}], ids=str)
def test_the_only_allowed_text_wins_however_unlikely_it_is(search):
    demo, allowed = ssd_jax.load("demo"), []

    def only_the_least_likely(texts):
        allowed.append(texts[demo.log_prob(texts).argmin()])
        return [0 if text == allowed[0] else -np.inf for text in texts]

    wild = {"temperature": 2.0, "min_p": 0.0, "next_token": True, "max_new_tokens": 16}
    search = search | {"resample_every": 16}  # so that each text is scored once, when it is whole
    (kept,) = demo.generate(rewards=[only_the_least_likely], **search, **wild)
    assert kept.text == allowed[0]
