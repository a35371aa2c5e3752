"""The paths that matter on an accelerator, run on a CPU."""

import platform
import threading

import jax
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    PLAIN,
    SHORT_WINDOW,
    VOCAB,
    python,
    random_model,
    random_network,
    run_config,
    tiny_config,
    wrap_training_step,
)

import ssd_jax
from ssd_jax import parallel
from ssd_jax.families import token_losses
from ssd_jax.families.simplex.drafts import DiffusionDrafts
from ssd_jax.protocols import Context
from ssd_jax.sampling.decoders.next_token import NextToken

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.mark.exact_shapes
def test_bfloat16_only_rounds_a_model_and_a_classifier(tmp_path, shallow_classifier):
    random_model(tiny_config(PLAIN, ONE_LAYER, SHORT_WINDOW)).save(tmp_path / "model")
    models = [ssd_jax.load(tmp_path / "model", dtype=dtype) for dtype in (None, "bfloat16")]
    noisy = np.random.default_rng(0).normal(0, 5, (1, 2, VOCAB))
    exact, rounded = (model.denoise([[1, 5, 6]], noisy, [0.3]) for model in models)
    assert rounded.dtype == np.float32 and 0 < np.abs(exact - rounded).max() < 0.3

    models[1].save(tmp_path / "again")
    np.testing.assert_array_equal(
        ssd_jax.load(tmp_path / "again").denoise([[1, 5, 6]], noisy, [0.3]), exact
    )

    judges = [ssd_jax.Classifier(shallow_classifier, dtype=x) for x in ("float32", "bfloat16")]
    exact, rounded = (judge.logits(["the food was cold"]) for judge in judges)
    assert 0 < np.abs(exact - rounded).max() < 0.1 * np.abs(exact).max()
    (sample,) = models[1].generate(guides=[judges[1].guide(0, context=False)], stop_at_end=False)
    assert len(sample.tokens) == 8


def test_an_unknown_dtype_is_refused():
    with pytest.raises(ssd_jax.InputError, match="float32, bfloat16"):
        ssd_jax.load("demo", dtype="float16")


def test_batches_are_made_ahead_and_come_in_order():
    ahead = threading.Event()

    def make_rows(number, part):
        if number == 5:
            ahead.set()
        return np.full(4, number)[part]

    batches = parallel.DeviceLayout(4, microbatches=2).prefetch(make_rows, range(3, 9))
    first = next(batches)
    assert ahead.wait(60)
    for number, on_devices in enumerate([first, *batches], start=3):
        assert on_devices.shape[1] == 2 and int(on_devices.sum()) == 4 * number
    assert number == 8


def test_training_reuses_its_buffers_and_reads_results_only_to_log(tmp_path, monkeypatch):
    events, leads = [], []

    class Pending:
        """A result that notes any read of it, and any wait for it."""

        def __init__(self, array):
            self.array, self.step = array, events.count("s")

        def __array__(self):
            events.append(" ")
            return np.asarray(self.array)

        def block_until_ready(self):
            leads.append(events.count("s") - self.step)

    def watched(take_step, state, rows):
        after, report = take_step(state, rows)
        events.append("s" if all(x.is_deleted() for x in state.weights.values()) else "kept")
        return after, jax.tree.map(Pending, report)

    wrap_training_step(monkeypatch, watched)
    ssd_jax.fit(run_config(train={"log_every": 6, "checkpoint_every": 12}), tmp_path)
    assert "".join(events).split() == ["ssssss", "ssssss"]
    assert set(leads) == {1}  # so the devices have work queued whenever the host waits


def test_scores_and_verification_ask_for_full_precision_on_any_device():
    network = random_network(tiny_config(ONE_LAYER))
    drafts, tokens = DiffusionDrafts(network, network.pure_noise()), np.ones((2, 8), int)
    decoder = NextToken(network, None, drafts, draft_length=3)

    def precisions(function, *arguments):
        with jax.default_matmul_precision("default"):
            text = jax.jit(function).lower(*arguments).as_text()
        return {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line}

    assert precisions(token_losses._hidden, network, tokens) == {True}
    assert precisions(NextToken.begin, decoder, Context(tokens, tokens[:, 0])) == {True}
    assert precisions(lambda x: x.encode_causally(tokens[0]), network) == {False}


PAGE_FAULTS = """
import resource, jax, numpy as np
from ssd_jax import parallel

parallel.tune_for_training()
step = jax.jit(lambda x: (x[:, None] + x[None]) @ (x[:, None] * x[None, :8]))

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(np.ones(8000, np.float32)).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

usual = min(faults() for _ in range(3))
with parallel.keeping_freed_memory():
    for _ in range(20):  # small allocations often split the first few freed blocks
        if (kept := faults()) < usual / 2:
            break
    during = resident()
print(usual, kept, during - resident())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_steps_on_a_cpu_reuse_their_working_memory_and_then_give_it_back():
    result = python("-c", PAGE_FAULTS, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    usual, kept, freed = map(int, result.stdout.split())
    assert kept < usual / 2 and freed > 0.8 * 4 * 8000**2
