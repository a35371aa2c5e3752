"""Masked diffusion, against its authors' numbers and against enumeration."""

import collections
import itertools
import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AUTOREGRESSIVE, MASKED, REFERENCE, column, network_of, random_model, tiny_config
from scipy import stats

import ssd_jax
from ssd_jax import InputError
from ssd_jax.api import model_of
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.evaluation import likelihood
from ssd_jax.families.masked.objective import MaskedBound
from ssd_jax.protocols import NO_TOKEN, Example

EXPECTED = dict(np.load(REFERENCE / "bd3lm/expected.npz"))
UNCUT = {"top_p": 1.0, "stop_at_end": False}


@pytest.fixture(scope="module")
def theirs():
    return ssd_jax.load(REFERENCE / "bd3lm")


def copy_of_reference(folder, **changes):
    shutil.copytree(REFERENCE / "bd3lm", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def assert_same_logits(ours, expected):
    np.testing.assert_allclose(ours[..., :320], expected[..., :320], atol=1e-4)


def test_block_logits_with_the_cache_are_the_authors(theirs):
    assert theirs.config.model.family == "masked" and theirs.process.mask_id == 320
    for start in range(0, 16, 4):
        block = slice(start, start + 4)
        ours = theirs.denoise(EXPECTED["clean"][:, :start], EXPECTED["noisy"][:, block], [0.5] * 3)
        assert_same_logits(ours, EXPECTED["block_logits"][:, block])
        assert np.isneginf(ours[..., 320]).all()


def test_block_logits_with_no_cache_are_the_authors(theirs):
    network = network_of(theirs)
    logits = jax.jit(jax.vmap(lambda *rows: network.logits(network(*rows))))
    assert_same_logits(logits(EXPECTED["clean"], EXPECTED["noisy"]), EXPECTED["block_logits"])


@pytest.mark.parametrize("changes", [{"cross_attn": False}, {"model_type": "mdlm"}])
def test_full_logits_are_the_authors(tmp_path, changes):
    lm, noisy = ssd_jax.load(copy_of_reference(tmp_path / "m", **changes)), EXPECTED["noisy"]
    assert lm.config.masked.block_size == 0
    assert_same_logits(lm.denoise(None, noisy, [0.5] * 3), EXPECTED["full_logits"])
    later = lm.denoise(noisy[:, :5], noisy[:, 5:], [0.5] * 3)
    assert_same_logits(later, EXPECTED["full_logits"][:, 5:])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"time_conditioning": True}, "time_conditioning"),
        ({"vocab_size": 400}, "399 tokens and a mask"),
        ({"n_blocks": 3}, "lacks the tensor backbone.blocks.2"),
        ({"n_blocks": 1}, "more layers"),
        ({"block_size": 5}, "doesn't divide"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        ssd_jax.load(copy_of_reference(tmp_path / "m", **changes))


def test_a_checkpoint_is_exported_whole(theirs, tmp_path):
    theirs.save(tmp_path / "export")
    again = ssd_jax.load(tmp_path / "export")
    logits = again.denoise(EXPECTED["clean"][:, :4], EXPECTED["noisy"][:, 4:8], [0.5] * 3)
    assert_same_logits(logits, EXPECTED["block_logits"][:, 4:8])


def test_the_bound_converges_to_the_authors(theirs):
    bound, places = MaskedBound(network_of(theirs), pads=False), np.arange(16)
    marks, keys = (np.arange(2000) + 0.5) / 2000, jax.random.split(jax.random.key(0), 2000)
    draw = jax.jit(jax.vmap(bound, (None, 0, 0)))
    # Ours takes a row's first token as given, so the first block is left to the next test.
    for row, block in itertools.product(range(3), range(1, 4)):
        values = draw(Example(EXPECTED["clean"][row], 16, places // 4 == block), marks, keys)
        error = values.std() / math.sqrt(len(values))
        assert abs(values.mean() - EXPECTED["block_bounds"][row, block]) < 4 * error < 0.8


def log_probs_of(lm, context, blocks):
    logits = lm.denoise([context] * len(blocks), blocks, [0.5] * len(blocks))
    return np.asarray(jax.nn.log_softmax(logits))


def enumerated_bound(lm, row, first, size):
    """The mean over all orders of each block's log-probability in that order."""
    total = 0.0
    for start in range(first - first % size, len(row), size):
        block, start = row[max(start, first) : start + size], max(start, first)
        subsets = list(itertools.product([False, True], repeat=len(block)))[1:]
        found = log_probs_of(lm, row[:start], np.where(subsets, lm.process.mask_id, block))
        for is_masked, own in zip(subsets, found[:, range(len(block)), block], strict=True):
            count = sum(is_masked)
            total += own @ is_masked / count / math.comb(len(block), count)
    return total


@pytest.fixture(scope="module")
def lm():
    return random_model(tiny_config(MASKED))


@pytest.mark.parametrize("prompt, text", [("", "a b c d e"), ("a b c d e", " f g h")])
def test_log_prob_bound_is_the_mean_over_orders(lm, prompt, text):
    row = [*lm.encode(prompt + text), lm.tokenizer.end_id]
    row += [lm.tokenizer.end_id] * (-len(row) % 4)
    expected = enumerated_bound(lm, row, len(lm.encode(prompt)), 4)
    found = likelihood.bounded(model_of(lm), [text], [prompt], draws=2048)
    assert found.log_probs[0] == pytest.approx(expected, rel=0.02)
    assert lm.log_prob_bound(text, prompt, draws=2048) == found.log_probs


def test_the_standard_error_is_the_spread_over_seeds(lm):
    texts = [" ".join(each) for each in itertools.permutations("abcd")]
    found = [likelihood.bounded(model_of(lm), texts, draws=4, seed=seed) for seed in range(40)]
    spread = np.std([each.log_probs.sum() for each in found], ddof=1)
    assert np.mean([each.error for each in found]) == pytest.approx(spread, rel=0.35)


def test_a_long_text_is_bounded_in_strides(lm):
    short, long = lm.log_prob_bound(["a b c " * 5, "a b c " * 20], draws=4)
    assert 2.5 < long / short < 6


@pytest.fixture(scope="module", params=[2, 0], ids=["blocks", "whole row"])
def tiny(request):
    """It has five tokens, and packed rows, so that it writes on after an end token."""
    changes = {"model": {"max_length": 4}, "masked": {"block_size": request.param}}
    config = tiny_config(MASKED, changes, data={"pack": True})
    return random_model(config, build_tokenizer(TokenizerConfig(kind="word"), ["a b"]))


def enumerated_block(lm, context, size, steps):
    """The chance of each block, if a step reveals each mask with probability (t - s)/t."""
    mask = lm.process.mask_id
    chances = {(mask,) * size: 1.0}
    for left in range(steps, 0, -1):
        found, after = np.exp(log_probs_of(lm, context, list(chances))), collections.Counter()
        for (block, chance), probs in zip(chances.items(), found, strict=True):
            ways = [
                {token: 1.0}
                if token != mask
                else dict(enumerate(own / left)) | {mask: 1 - 1 / left}
                for token, own in zip(block, probs, strict=True)
            ]
            for way in itertools.product(*(each.items() for each in ways)):
                after[tuple(x for x, _ in way)] += chance * math.prod(p for _, p in way)
        chances = {block: chance for block, chance in after.items() if chance}
    return chances


def test_sampled_frequencies_match_enumeration(tiny):
    start, steps, count = tiny.encode(""), 3, 6000
    if tiny.config.masked.block_size:  # the start token is half of the first block
        chances = {
            first + second: p * q
            for first, p in enumerated_block(tiny, start, 1, steps).items()
            for second, q in enumerated_block(tiny, [*start, *first], 2, steps).items()
        }
    else:
        chances = enumerated_block(tiny, start, 3, steps)
    samples = tiny.generate(
        num_samples=count, batch_size=2048, max_new_tokens=3, steps=steps, **UNCUT
    )
    counts = collections.Counter(tuple(each.tokens) for each in samples)
    common = [block for block, chance in chances.items() if chance * count >= 5]
    seen, expected = [counts[x] for x in common], [count * chances[x] for x in common]
    assert len(common) > 8 and counts.keys() <= chances.keys()
    seen, expected = ([*each, count - sum(each)] for each in np.array([seen, expected], float))
    assert stats.chisquare(seen, expected).pvalue > 0.001


def test_confidence_reveals_the_most_certain_mask_with_an_exact_cache(lm):
    """Greedy, at a token a step, from a prompt that ends inside a block."""
    row, mask, ends = lm.encode("a b c d e"), lm.process.mask_id, lm.tokenizer.end_id
    never_ends = lm.with_params(lm.params | {"head.bias": lm.params["head.bias"].at[ends].set(-50)})
    while len(row) < 16:
        block = np.full(4 - len(row) % 4, mask)
        while mask in block:
            log_probs = log_probs_of(never_ends, row, [block])[0]
            place = np.where(
                block == mask, stats.entropy(np.exp(log_probs), axis=1), np.inf
            ).argmin()
            block[place] = log_probs[place].argmax()
        row += block.tolist()
    settings = {"unmasking": "confidence", "tolerance": 0, "steps": 4, "temperature": 0}
    (sample,) = never_ends.generate("a b c d e", max_new_tokens=10, **settings)
    assert sample.tokens == row[6:]
    assert sample.network_calls == 10 + 3  # and one for each block's context


@pytest.mark.usefixtures("shared_shapes")
class TestSteering:
    def test_constraints_hold_past_the_window_and_off_the_grid(self, lm):
        prompts = ["", "a", "a b", "a b c"]
        arguments = {"require": ["q", "p o"], "ban": ["a", "b"], "length": (22, 26)}
        for sample in lm.generate(prompts, num_samples=4, **arguments):
            words = sample.text.split()
            assert "q" in words and "p o" in " ".join(words) and not {"a", "b"} & set(words)
            assert sample.ended and 22 <= len(sample.tokens) <= 26

    def test_a_guide_and_a_reward_raise_their_word(self, lm):
        def share(**arguments):
            samples = lm.generate(num_samples=32, top_p=1.0, **arguments)
            return np.mean(["q" in each.text for each in samples])

        guide = ssd_jax.Guide(
            lambda draft: draft.probs[:, draft.params].sum(),
            params=lm.encode("q")[-1],
            rule=ssd_jax.extend.Rule(),
        )
        plain = share()
        assert share(guides=[guide]) > plain + 0.3
        assert share(rewards=[lambda texts: ["q" in x for x in texts]]) > plain + 0.3

    def test_watching_shows_whole_blocks_of_the_grid(self, lm):
        (sample,) = lm.generate("a", trajectory=True, length=(7, 7))
        blocks = [steps[-1] for steps in sample.trajectory.blocks]
        assert list(map(len, blocks)) == [2, 4, 4] and sum(blocks, [])[:7] == sample.tokens


def test_a_template_is_kept_and_a_guide_chooses_its_fill(lm):
    guide = ssd_jax.Guide(
        lambda draft: draft.probs[:, draft.params].max(), params=lm.encode("q")[-1]
    )
    arguments = {
        "template": "a ___ b c ___ d",
        "num_samples": 6,
        "max_new_tokens": 14,
        "top_p": 1.0,
    }
    plain, guided = (
        lm.generate(**arguments, trajectory=True),
        lm.generate(guides=[guide], **arguments),
    )
    for sample in plain + guided:
        assert sample.text == "a {} b c {} d".format(*sample.gaps) and all(sample.gaps)
        assert len(sample.tokens) < 14
    assert [lm.decode(x[-1]).strip() for x in plain[0].trajectory.blocks] == plain[0].gaps
    assert sum("q" in x.text for x in guided) > sum("q" in x.text for x in plain)


def test_the_reader_gives_the_denoisers_distribution(theirs):
    rows = EXPECTED["clean"][:2, :11].copy()
    rows[:, 9] = NO_TOKEN
    model = model_of(theirs)
    found = model.family.mask_reader(model)(rows.tolist(), [[9], [9]])
    logits = theirs.denoise(rows[:, :8], np.where(rows < 0, 320, rows)[:, 8:], [0.5] * 2)
    np.testing.assert_allclose(np.vstack(found), jax.nn.log_softmax(logits)[:, 1, :320], atol=1e-4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"tolerance": 2.0}, "unmasking=confidence"),
        ({"cfg_scale": 2.0}, "no setting cfg_scale"),
        ({"block_size": 2}, "no setting block_size"),
        ({"projection": "joint"}, "no projection joint"),
    ],
)
def test_a_setting_that_would_not_act_is_refused(lm, arguments, message):
    with pytest.raises(InputError, match=message):
        lm.generate(**arguments)


def test_it_learns_pairs_from_a_causal_model(tmp_path):
    random_model(tiny_config(AUTOREGRESSIVE, model={"layers": 1})).save(tmp_path / "causal")
    pairs = [{"prompt": f"{x} {y}", "text": f"{y} {y} {x}"} for x in "abc" for y in "def"]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    config = {
        "data": {"path": str(path), "prompt_column": "prompt", "validation_fraction": 0.0},
        "model": {"family": "masked", "max_length": 12, "init_from": str(tmp_path / "causal")},
        "masked": {"block_size": 4},
        "optimizer": {"name": "adamw", "learning_rate": 0.02, "warmup_steps": 5},
        "train": {"steps": 800, "batch_size": 18, "eval_samples": 0},
    }
    lm = ssd_jax.fit(config, tmp_path / "run")
    prompts, texts = ([each[name] for each in pairs] for name in ("prompt", "text"))
    assert column(tmp_path / "run", "loss")[-1] < 0.1
    assert [each.text for each in lm.generate(prompts, temperature=0)] == texts
    right, wrong = (lm.log_prob_bound(x, prompts, draws=4) for x in (texts, texts[::-1]))
    assert (right > -1).all() and np.median(wrong) < -5


def test_the_training_loss_is_the_bound_for_each_token(lm):
    texts = ["a b c d e"] * 512
    expected = -lm.log_prob_bound(texts[0], draws=2048)[0] / 6  # with the end token
    assert float(lm.loss(texts)) == pytest.approx(expected, rel=0.03)
    assert jnp.isfinite(lm.loss(["a"]))
