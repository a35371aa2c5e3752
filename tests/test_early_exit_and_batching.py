"""Early exit from a block, and the shapes of batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    PUBLISHED,
    WORDS,
    random_model,
    random_network,
    tiny_config,
    write_block,
)

import ssd_jax
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.protocols import Context, EarlyExit
from ssd_jax.sampling import batching
from ssd_jax.sampling.decoders.diffusion import Diffusion, State
from ssd_jax.sampling.loop import Limits, Rows, decode
from ssd_jax.utils.rows import update_rows

STEPS_RUN = []


class Scripted(NamedTuple):
    """A sampler whose one-token blocks follow a script."""

    script: np.ndarray  # [batch, steps]
    early_exit: EarlyExit
    block_size, caches_context, refresh_every = 1, False, None

    @property
    def steps(self):
        return self.script.shape[1]

    def prefill(self, context, earlier):
        return None

    def init(self, keys):
        return jnp.full((len(keys), 1), -1)

    def predict(self, cache, state, step):
        jax.debug.callback(STEPS_RUN.append, step.number)
        return self.script[:, step.number, None]

    def transition(self, state, prediction, step):
        return prediction

    def tokens(self, state):
        return state

    def settled(self, state):
        return None


def follow(scripts, ended, early_exit):
    STEPS_RUN.clear()
    sampler = Scripted(np.array([list(map(int, each)) for each in scripts]), early_exit)
    ones = np.ones((len(scripts), 1), np.int32)
    rows = Rows.after(Context(ones, ones[:, 0]), 1).replace(stopped=np.array(ended, bool))
    limits = Limits(np.uint32(0), 1, np.array([-1]), np.array([0, 10]))
    rows, *_ = jax.jit(decode)(Diffusion(sampler), (), limits, (rows, State((None,), None), ()))
    jax.effects_barrier()
    return rows.tokens[:, 1].tolist(), rows.calls.tolist(), len(STEPS_RUN)


def test_each_row_settles_by_itself_and_then_keeps_its_tokens():
    scripts = ["1112345678", "1223334567", "1122112211"]
    assert follow(scripts, [0, 0, 0], EarlyExit(2, 1)) == ([1, 3, 1], [3, 6, 10], 10)
    assert follow(scripts[:2], [0, 0], EarlyExit(2, 1)) == ([1, 3], [3, 6], 6)


def test_standing_still_in_the_first_steps_does_not_count():
    assert follow(["1111222222"], [0], EarlyExit(2, 3)) == ([2], [7], 7)


def test_a_row_that_has_ended_needs_no_step():
    assert follow(["1112345678", "1234567890"], [0, 1], EarlyExit(2, 1))[1:] == ([3, 0], 3)
    assert follow(["1234567890"], [1], EarlyExit(2, 1))[1:] == ([0], 0)


@pytest.fixture(scope="module")
def demo():
    return ssd_jax.load("demo")


SETTLING = {
    "steps": 20,
    "max_new_tokens": 8,
    "num_samples": 32,
    "stop_at_end": False,
    "projection": "sampling",
}


def test_early_exit_saves_calls_and_seldom_changes_a_block(demo):
    early, whole = (demo.generate(early_exit=share, **SETTLING) for share in (0.1, 0))
    assert {sample.network_calls for sample in whole} == {20 + 1}  # one reads the context
    assert len({sample.network_calls for sample in early}) > 1
    assert sum(a.tokens == b.tokens for a, b in zip(early, whole, strict=True)) >= 24
    assert demo.generate(early_exit=0.1, **SETTLING | {"num_samples": 9}) == early[:9]


def test_no_block_ends_before_its_guide_has():
    model = random_model(tiny_config(ONE_LAYER))
    pull = ssd_jax.Guide(lambda draft: draft.probs[:, 5].sum(), strength=1e3, during=(0, 0.8))
    (sample,) = model.generate(
        guides=[pull], attempts=1, steps=20, max_new_tokens=4, early_exit=0.1
    )
    assert sample.network_calls >= 16 + 2


@pytest.fixture
def batches(monkeypatch):
    """The lengths and the capacity of the contexts in each batch."""
    seen, call = [], batching.Batch._call

    def record(self, *arguments):
        lengths = [len(row.window) for row in self._rows]
        call(self, *arguments)
        seen.append((lengths, self._capacity))

    monkeypatch.setattr(batching.Batch, "_call", record)
    return seen


def test_prompts_of_like_length_share_a_batch_and_come_back_in_order(batches):
    model = random_model(tiny_config(ONE_LAYER, model={"max_length": 100}))
    prompts = [" ".join([WORDS] * 4), "a", " ".join([WORDS] * 5), "b c"]
    samples = model.generate(prompts, batch_size=2)
    assert batches == [([2, 3], 64), ([69, 86], 96)]
    assert samples[1] == model.generate(prompts[:2], batch_size=2)[1]  # now beside a long one


@pytest.mark.parametrize("settings", [{}, {"next_token": True}])
def test_a_batch_is_refilled_as_its_rows_end_and_no_sample_changes(settings, batches):
    model = random_model(tiny_config(ONE_LAYER, model={"max_length": 40}))
    prompts = ["a ", "", "b c d", WORDS]  # the first has a state of guidance that the others lack
    settings = settings | {"num_samples": 24, "max_new_tokens": 32, "temperature": 5}
    samples = model.generate(prompts, batch_size=64, **settings)
    assert batches[1][0] != batches[0][0] and {len(lengths) for lengths, _ in batches} == {64}
    assert model.generate(prompts, batch_size=1, **settings) == samples


@pytest.mark.parametrize("count", [1, 3, 7])
def test_each_due_row_is_updated_once_and_no_other(count):
    rng = np.random.default_rng(count)
    is_due, steps, sizes = rng.random((20, 7)) < 0.7, np.arange(1, 8), rng.integers(9, size=7)

    def updated(is_due):
        state = jnp.zeros(7), jnp.zeros(())
        return update_rows(lambda x, y: (y[0] + x, y[1] + 1), steps, state, is_due, count, sizes)

    rows, shared = jax.jit(lambda x: jax.lax.map(updated, x))(is_due)
    np.testing.assert_array_equal(rows, is_due * steps)
    np.testing.assert_array_equal(shared, is_due.any(axis=1))


def test_a_context_that_cannot_be_cached_grows_with_the_text(batches, monkeypatch):
    model = random_model(tiny_config(PUBLISHED, model={"max_length": 52, "layers": 1}))
    settings = {"length": (20, 20), "require": ["q q p"], "num_samples": 2}
    staged = model.generate(["a b", WORDS], attempts=1, **settings)
    assert sorted({capacity for _, capacity in batches}) == [32, 40]

    monkeypatch.setattr(batching, "close_bucket", lambda _: 40)
    assert model.generate(["a b", WORDS], **settings) == staged
    assert all("q q p" in sample.text for sample in staged)


def test_memory_does_not_grow_with_the_steps():
    def working_bytes(steps):
        config = tiny_config(ONE_LAYER, sample={"steps": steps})
        sampler = SimplexSampler.create(random_network(config), config.sample)
        context = Context(np.zeros((8, 4), int), np.ones(8, int))
        compiled = jax.jit(write_block).lower(sampler, context).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working_bytes(1000) - working_bytes(10) <= 1000 * 8  # the steps' numbers
