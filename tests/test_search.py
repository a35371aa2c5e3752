"""Rewards, particles, and the checks that draw a steered sample again."""

import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    SEPARATE,
    all_logits,
    network_of,
    random_model,
    read_rows,
    tiny_config,
)
from scipy import special

import ssd_jax
from ssd_jax import extend, sample
from ssd_jax.api import model_of
from ssd_jax.protocols import Continuation
from ssd_jax.sampling import batching
from ssd_jax.sampling.plan import make_plan
from ssd_jax.sampling.search.particles import standardized, systematic_resample
from ssd_jax.sampling.search.scores import Scores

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
    weights = np.exp(standardized(rewards))
    for scaled in (1e-200 * rewards, 1e200 * rewards, rewards + 100):
        np.testing.assert_allclose(np.exp(standardized(scaled)), weights)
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
        (
            {"best_of": 2, "rank_by": "classifier", "guides": [ssd_jax.Guide(abs)]},
            "scores one block",
        ),
        ({"search": extend.Particles()}, "Set particles to 2"),
        ({"search": "beam"}, "is an instance"),
        ({"rewards": [len], "search": extend.Particles(pressure=-1.0)}, "pressure must be"),
        ({"template": "a ___", "search": extend.BestOf()}, "Set best_of to 2"),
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
    for name, message in {"mine.py": "as in mine.py:score", "mine.py:x": "has no x"}.items():
        with pytest.raises(ssd_jax.InputError, match=message):
            sample.main([*flags, f"--reward={tmp_path}/{name}"])


def scores_of(model, prompt, texts, **arguments):
    scorer = make_plan(model_of(model), prompt, **arguments).scorer
    return Scores(scorer, "reward", [Continuation(0, 0, each, ended=True) for each in texts])


def test_surprise_is_the_loss_that_exceeds_the_entropy():
    model = random_model(tiny_config(ONE_LAYER, SEPARATE))
    context, tokens = model.encode("a b"), [5, 9, 4, 11]
    row = np.array([*context, *tokens, model.tokenizer.end_id])
    logits = np.asarray(all_logits(network_of(model), row))[len(context) - 1 : -1]
    log_probs = special.log_softmax(logits, axis=1)
    excess = (np.exp(log_probs) * log_probs).sum(axis=1) - log_probs[range(5), row[-5:]] - 0.5
    assert excess.min() < 0 < excess.max()

    scores = scores_of(model, "a b", [tokens], require="c", search=extend.Retry(max_surprise=0.5))
    assert scores.surprises == pytest.approx([np.maximum(excess, 0).sum()], abs=1e-4)
    assert scores.losses == pytest.approx([-log_probs[range(5), row[-5:]].sum()], abs=1e-4)


def judge_fluency_by(surprise, monkeypatch):
    def surprises(scores):
        return np.array([float(surprise(each)) for each in scores._candidates])

    monkeypatch.setattr(Scores, "surprises", property(surprises))


def test_only_a_sample_that_fails_its_check_is_drawn_again(model, monkeypatch):
    judge_fluency_by(lambda text: text.tokens[0] >= 11, monkeypatch)
    settings = {"require": "c", "beams": 1, "length": (6, 8), "num_samples": 8, **EVENLY}
    first, checked = model.generate(attempts=1, **settings), model.generate(**settings)
    assert {each.info["passed"] for each in first} == {True, False}
    for before, after in zip(first, checked, strict=True):
        assert after.tokens[0] < 11 and after.info["passed"] is True
        assert (before == after) == before.info["passed"] == (after.info["attempts"] == 1)
        assert before == after or after.network_calls > before.network_calls
    assert model.generate(batch_size=1, **settings) == checked


def test_the_closest_attempt_is_kept_and_the_command_counts_it(
    model, monkeypatch, tmp_path, caplog
):
    seen = {}

    def never_passes(text):
        seen.setdefault(text.sample, text.tokens)
        return (3, 1, 2)[list(seen).index(text.sample)]

    judge_fluency_by(never_passes, monkeypatch)
    model.save(tmp_path / "model")
    flags = [f"--{name}={value}" for name, value in EVENLY.items()] + ["--length", "6", "8"]
    flags += [f"--model={tmp_path}/model", f"--output={tmp_path}/out.jsonl"]
    with caplog.at_level("INFO", "ssd_jax"):
        sample.main([*flags, "--require=c", "--attempts=3"])
    (row,) = read_rows(tmp_path / "out.jsonl")
    assert [each == row["tokens"] for each in seen.values()] == [False, True, False]
    assert row["info"] == {"decoder": "next_token", "attempts": 3, "passed": False, "scores": {}}
    assert caplog.text.count("Decoder: next_token") == 1 and "1 of 1 samples missed" in caplog.text


def test_info_has_the_scores_of_the_text_that_was_kept(model, shallow_classifier):
    classifier = ssd_jax.Classifier(shallow_classifier)
    for confidence in 0.001, 0.999:
        guide = classifier.guide(0, strength=0, confidence=confidence)
        (kept,) = model.generate(guides=[guide], rewards=[early_letters], best_of=4, **EVENLY)
        label = special.log_softmax(classifier.logits([kept.text])[0])[0]
        scores = {"reward": early_letters([kept.text])[0], "guide_1": label}
        assert kept.info["scores"] == pytest.approx(scores, abs=1e-5)
        assert kept.info["passed"] is (confidence < 0.5)
    assert model.generate(**EVENLY)[0].info["passed"] is None


@pytest.mark.parametrize("mode", [{}, EVENLY], ids=["diffusion", "head"])
def test_a_gathered_cache_gives_the_text_of_one_that_is_encoded_again(model, mode, monkeypatch):
    """The texts outgrow the window, each prompt's at another time."""
    settings = {"rewards": [early_letters], "particles": 4, "resample_every": 4, **mode}
    settings |= {"prompts": ["a", "e f g h i j"], "length": (24, 24)}
    gathered, take = model.generate(**settings), batching.Batch.take

    def take_and_forget(batch, parents):
        take(batch, parents)
        for row in batch._rows:
            row.is_encoded = False

    monkeypatch.setattr(batching.Batch, "take", take_and_forget)
    assert texts_of(model.generate(**settings)) == texts_of(gathered)


class KeepsAll(extend.Particles):
    def parents(self, scores, count, rng):
        return np.arange(len(scores.rewards))


def test_under_the_joint_projection_a_reward_reads_each_settled_token(model):
    seen = []

    def record(texts):
        seen.append(max(len(text.split()) for text in texts))
        return early_letters(texts)

    model.generate(rewards=[record], length=(8, 8), steps=8)
    assert seen[:8] == [1, 2, 3, 4, 5, 6, 7, 8]


def test_pausing_inside_a_block_shows_it_to_the_reward_and_changes_no_step(model):
    seen = []

    def record(texts):
        seen.append(max(len(text.split()) for text in texts))
        return early_letters(texts)

    settings = {"rewards": [record], "length": (8, 8), "projection": "sampling"}
    paused = model.generate(particles=16, search=KeepsAll(widening=0, finalists=1), **settings)
    assert seen[:6] == [4] * 3 + [8] * 3  # after each of two blocks' three steps
    assert texts_of(paused) == texts_of(model.generate(best_of=16, **settings))


def test_a_reward_sees_no_token_past_the_limit(model):
    def record(texts):
        assert max(len(text.split()) for text in texts) <= 1
        return early_letters(texts)

    assert model.generate(rewards=[record], max_new_tokens=1)


def test_a_loss_is_compared_over_the_tokens_that_it_covers(model):
    end = model.tokenizer.end_id
    scores = scores_of(model, "", [[5, end, 6, 7, 8], [5]], rewards=[early_letters])
    assert scores.lengths.tolist() == [2, 2] and scores.losses[0] == pytest.approx(scores.losses[1])


@pytest.mark.parametrize("parents", [[99], [0] * 17, [], [0.5]])
def test_a_search_that_gives_no_parents_is_refused(model, parents):
    class Wrong(extend.Particles):
        def parents(self, scores, count, rng):
            return parents

    with pytest.raises(ssd_jax.InputError, match="indices of unfinished"):
        model.generate(rewards=[early_letters], search=Wrong(), length=(8, 8), **EVENLY)


def test_a_text_that_has_lost_its_way_does_not_win_by_its_reward():
    demo = ssd_jax.load("demo")
    texts = [
        "Cotto is a pub.",
        "The Mill is a cheap coffee shop near The Sorrento in the riverside area.",
        "Cotto is a pub would leave it to mist and region of food was to find the by.",
    ]
    scores = scores_of(demo, "", demo.tokenizer.encode(texts), rewards=[lambda x: map(len, x)])
    assert scores.rewards.argmax() == 2 and extend.Particles().best(scores) == 1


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
