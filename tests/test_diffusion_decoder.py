import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    PUBLISHED,
    SEPARATE,
    VOCAB,
    WORDS,
    network_of,
    random_model,
    step_at,
    take_step,
    tiny_config,
)
from scipy import special, stats

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.config.sections import SampleConfig
from ssd_jax.extend import SimplexFamily
from ssd_jax.families.simplex.joint import JointSampler
from ssd_jax.families.simplex.sampler import SimplexSampler, denoise
from ssd_jax.guidance.projection import Projection
from ssd_jax.protocols import Context
from ssd_jax.sampling.loop import fold

pytestmark = pytest.mark.usefixtures("shared_shapes")
PROMPTS = ["", "a b c", "q p o n m l k j i", "d", "e f g h i j"]


@pytest.fixture(scope="module")
def model():
    """It has only the paper's projections, and writes on past an end token."""
    return random_model(tiny_config(ONE_LAYER, SEPARATE, data={"pack": True}))


@pytest.mark.parametrize(
    "recipe", [{}, SEPARATE, PUBLISHED], ids=["joint", "separate", "published"]
)
@pytest.mark.exact_shapes
def test_the_compiled_loop_equals_a_plain_one_with_no_cache(recipe):
    """Long enough that the cache grows, and then the window slides, for each row in its turn."""
    config = tiny_config(recipe, data={"pack": True})
    model = random_model(config)
    sampler = SimplexFamily().sampler(model_of(model), config.sample)

    @jax.jit
    def write(context, keys):
        state = sampler.init(fold(keys, 0))
        cache = sampler.prefill(context) if sampler.prefill_predicts else None
        for number in range(3):
            state = take_step(
                sampler, cache, state, step_at(number, fold(keys, number + 1), context)
            )
        return state.tokens[0]

    samples = model.generate(PROMPTS, max_new_tokens=26, stop_at_end=False, seed=5)
    for index, sample in enumerate(samples):
        text = model.encode(sample.prompt)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(5), index), 0)
        for block in range(7):
            seen = text[-16:]
            context = Context(jnp.array([seen + [0] * (16 - len(seen))]), jnp.array([len(seen)]))
            text += write(context, jax.random.fold_in(key, block)[None]).tolist()
        assert sample.tokens == text[-28:-2]


def test_a_sample_is_the_same_at_any_batch_size(model):
    def generate(batch_size):
        return model.generate(PROMPTS, num_samples=3, max_new_tokens=24, batch_size=batch_size)

    samples = generate(16)
    assert generate(2) == samples
    assert [sample.prompt for sample in samples] == [p for p in PROMPTS for _ in range(3)]
    assert len({tuple(sample.tokens) for sample in samples}) > 12


def test_stopping_cuts_the_same_text_at_its_end_token(model):
    settings = {"num_samples": 16, "max_new_tokens": 24, "temperature": 10.0, "top_p": 1.0}
    stopped, whole = model.generate(**settings), model.generate(stop_at_end=False, **settings)
    end = model.tokenizer.end_id
    assert {sample.ended for sample in stopped} == {True, False}
    for short, long in zip(stopped, whole, strict=True):
        assert len(long.tokens) == 24 and not long.ended
        assert short.ended == (end in long.tokens)
        assert short.tokens == long.tokens[: long.tokens.index(end) if short.ended else None]


def test_a_line_break_stands_between_documents(model):
    samples = model.generate(num_samples=16, max_new_tokens=24, temperature=10.0, stop_at_end=False)
    for sample in samples:
        first, *others = re.split("</?s>", model.decode(sample.tokens))
        assert sample.text.split("\n") == [first.removeprefix(" ")] + [
            each.removeprefix(" ") for each in others if each
        ]
    assert any("\n" in sample.text for sample in samples)


@pytest.mark.exact_shapes
def test_new_prompts_seeds_and_settings_compile_nothing(monkeypatch):
    traces, init = [], JointSampler.init
    monkeypatch.setattr(JointSampler, "init", lambda *a: traces.append(1) or init(*a))
    model = random_model(tiny_config(model={"layers": 1, "mlp_width": 10}))  # in no other test
    first = model.generate(["a b"] * 3, max_new_tokens=16)
    assert len(traces) == 1
    second = model.generate(
        PROMPTS[:4], seed=9, top_p=0.5, temperature=0.7, tolerance=0.5, max_new_tokens=11
    )
    assert len(traces) == 1 and first[0].tokens != second[0].tokens


def test_greedy_is_the_limit_of_the_other_projections(model):
    def generate(**settings):
        return model.generate(PROMPTS, num_samples=3, max_new_tokens=24, **settings)

    greedy = generate(projection="greedy")
    assert generate(top_p=0) == generate(projection="multi_hot", top_p=0) == greedy
    assert generate(temperature=0) == generate(temperature=1e-6) == greedy
    assert generate() != greedy and generate(projection="multi_hot") != greedy


def test_a_step_feeds_back_the_last_prediction_and_draws_at_the_temperature(model):
    settings = dataclasses.replace(tiny_config().sample, temperature=2.0, top_p=1.0)
    sampler, rows = SimplexSampler.create(network_of(model), settings), 3000
    keys = jax.random.split(jax.random.key(0), rows)
    context = Context(np.zeros((rows, 1), int), np.ones(rows, int))
    start = jax.jit(SimplexSampler.init)(sampler, keys[:1])
    start = jax.tree.map(lambda x: np.repeat(np.asarray(x), rows, axis=0), start)

    @jax.jit
    def logits_and_next(state, step):
        return sampler.predict(None, state, step).logits, take_step(sampler, None, state, step)

    logits, first = jax.device_get(logits_and_next(start, step_at(0, keys, context)))
    probs = special.softmax(np.asarray(logits[0, 0], np.float64) / 2)
    counts = np.bincount(first.tokens[:, 0], minlength=VOCAB)
    assert stats.chisquare(counts, rows * probs).pvalue > 1e-3

    def predict(state, t, feedback):
        time = jnp.full((rows, 1), sampler.levels.time[t])
        return denoise(network_of(model), context, None, state.noisy, time, feedback)

    np.testing.assert_allclose(logits, predict(start, 3, None), atol=2e-5)
    fed = predict(first, 2, jax.nn.softmax(logits))
    second_logits, _ = logits_and_next(first, step_at(1, keys, context))
    np.testing.assert_allclose(second_logits, fed, atol=2e-5)
    assert np.abs(fed - predict(first, 2, None)).max() > 0.1


def test_min_p_cuts_the_tail_before_the_temperature_flattens_it():
    logits = jnp.log(jnp.array([0.64, 0.16, 0.09, 0.06, 0.05]))
    keys = jax.random.split(jax.random.key(0), 5000)

    def project(projection):
        settings = SampleConfig(projection=projection, min_p=0.1, temperature=2.0, top_p=1.0)
        return jax.jit(jax.vmap(Projection.create(settings), (None, 0)))(logits, keys)

    counts = np.bincount(project("sampling")[1])
    assert stats.chisquare(counts, len(keys) * np.array([8, 4, 3]) / 15).pvalue > 1e-3
    assert project("multi_hot")[0][0].tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("block_size, steps", [(1, 1), (19, 2)])
@pytest.mark.exact_shapes
def test_steps_and_block_size_are_free(model, block_size, steps):
    (sample,) = model.generate(
        "a", block_size=block_size, steps=steps, max_new_tokens=30, stop_at_end=False
    )
    assert len(sample.tokens) == 30 and sample.text == re.sub(
        "(</?s>)+ ?", "\n", model.decode(sample.tokens)
    )


def test_a_long_prompt_keeps_its_end_and_is_reported(model, caplog):
    (long,) = model.generate(f"{WORDS} {WORDS}")
    assert long.prompt_tokens_cut == 35 - 16
    assert "cut to the last 16 tokens or fewer: number 1" in caplog.text
    assert long.tokens == model.generate(f"c c c {WORDS}")[0].tokens


def test_unknown_words_are_reported(model, caplog):
    model.generate("a zebra")
    assert "doesn't know" in caplog.text


def test_prompt_and_text_join_with_one_space(model):
    (bare,), (spaced,) = model.generate("a b"), model.generate("a b ")
    assert bare.text.startswith(" ") and (spaced.prompt + spaced.text).startswith("a b ")
    assert model.decode(spaced.tokens) == " " + spaced.text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"steps": 0}, "steps must be from 1"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"temperature": float("nan")}, "finite"),
        ({"projection": "beam"}, "joint, greedy, sampling, multi_hot"),
        ({"block_size": 20}, "below model.max_length"),
        ({"max_new_tokens": 10**9}, "65,536"),
        ({"num_samples": 0}, "num_samples"),
        ({"seed": -1}, "seed"),
        ({"batch_size": 0}, "batch_size"),
        ({"prompts": [3]}, "string"),
        ({"prompts": "\ud83d"}, "surrogate"),
    ],
)
def test_bad_settings(model, arguments, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.generate(**arguments)


@pytest.mark.parametrize(
    "context, vocab, message",
    [
        ([[1]], VOCAB + 1, "shapes"),
        ([[VOCAB]], VOCAB, "Token ids"),
        ([[1] * 17], VOCAB, "fit in 20"),
    ],
)
def test_bad_denoise_input(model, context, vocab, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.denoise(context, np.zeros((1, 4, vocab)), [0.5])
