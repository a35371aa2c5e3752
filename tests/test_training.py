import json
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import column, files_of, forked, read_rows, run_config, tiny_config, wrap_training_step

import ssd_jax
from ssd_jax.config.sections import OptimizerConfig
from ssd_jax.protocols import WeightedSum
from ssd_jax.storage.run import RunDirectory
from ssd_jax.training import budget
from ssd_jax.training.optimizer import build_optimizer, learning_rate
from ssd_jax.training.step import Gradients, Stepper

pytestmark = pytest.mark.usefixtures("shared_shapes")


def test_a_run_learns_and_reports(finished_run):
    assert column(finished_run, "step") == [2, 4, 6, 8, 10, 12]
    losses = column(finished_run, "loss")
    assert losses[-1] < losses[0] - 0.3
    last = read_rows(finished_run / "metrics.jsonl")[-1]
    bands = [value for name, value in last.items() if name.startswith("held_out/loss_noise")]
    assert len(bands) == 5 and min(bands) < last["held_out/loss"] < max(bands)
    assert last["tokens_per_second"] > 0
    reloaded = ssd_jax.load(finished_run).generate(num_samples=2)
    assert last["samples"] == [sample.text for sample in reloaded]
    events = b"".join(files_of(finished_run / "tensorboard").values())
    assert b"held_out/loss_noise_0_20" in events and last["samples"][0].encode() in events


def test_resuming_gives_the_same_state_bit_for_bit(run, finished_run):
    for step in (8, 12):
        shutil.rmtree(run / "checkpoints" / str(step))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')  # as a kill in mid-write leaves it
    ssd_jax.fit(run_config(), run)
    resumed, whole = (RunDirectory(path).checkpoints.open(12) for path in (run, finished_run))
    assert set(whole.checksums) == {"weights", "averaged", "optimizer"}
    for group in whole.checksums:
        np.testing.assert_equal(resumed.read(group), whole.read(group))
    for name in ("step", "loss", "held_out/loss", "samples"):
        assert column(run, name) == column(finished_run, name)


def test_a_finished_run_is_left_as_it_is(run):
    before = files_of(run)
    ssd_jax.fit(run_config(), run)
    assert files_of(run) == before


def test_a_run_can_be_made_longer_and_keeps_its_last_checkpoints(run, caplog):
    ssd_jax.fit(run_config(train={"steps": 14, "keep_checkpoints": 2}), run)
    assert RunDirectory(run).checkpoints.steps() == [12, 14]
    assert "train.steps was 12" in caplog.text


def test_four_devices_with_accumulation_give_the_losses_and_samples_of_one(finished_run, tmp_path):
    """Neither the batch of 6 nor the 5 prompts divide among the devices."""
    prompts = ["", "A shy", "At dusk, a fox found a key", "The", "One morning"]
    config = run_config(train={"accumulation": 2, "eval_samples": 5}, sample={"max_new_tokens": 24})
    result = forked(
        "-c",
        "import json, sys, jax, ssd_jax\n"
        "config, workdir, prompts = json.loads(sys.argv[1])\n"
        "samples = ssd_jax.fit(config, workdir).generate(prompts)\n"
        "print(json.dumps([jax.device_count(), [sample.tokens for sample in samples]]))",
        json.dumps([config, str(tmp_path), prompts]),
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="4",
    )
    assert result.returncode == 0, result.stderr
    for name in ("loss", "held_out/loss", "gradient_norm"):
        np.testing.assert_allclose(column(tmp_path, name), column(finished_run, name), atol=1e-4)
    on_one = ssd_jax.load(finished_run).generate(prompts, max_new_tokens=24)
    assert json.loads(result.stdout) == [4, [sample.tokens for sample in on_one]]


@pytest.mark.parametrize("bad_step", [7, 8])
def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, bad_step):
    def poisoned(take_step, state, batch):
        if int(state.step) + 1 == bad_step:
            state.weights["head.bias"] *= jnp.nan
        return take_step(state, batch)

    wrap_training_step(monkeypatch, poisoned)
    with pytest.raises(ssd_jax.InputError, match=f"not finite at step {bad_step}.* step 4 is kept"):
        ssd_jax.fit(run_config(), tmp_path)
    assert column(tmp_path, "step") == [2, 4, 6]
    assert np.isfinite(ssd_jax.load(tmp_path).params["head.bias"]).all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model": {"width": 32}}, "model.width was 16, and is now 32"),
        ({"optimizer": {"learning_rate": 0.5}}, "optimizer.learning_rate was"),
        ({"data": {"toy_documents": 201}}, "the text of the data has changed"),
        ({"train": {"steps": 8}}, "at step 12"),
    ],
)
def test_another_config_is_refused_and_changes_nothing(run, change, message):
    before = files_of(run)
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.fit(run_config(**change), run)
    assert files_of(run) == before


def test_a_second_trainer_is_refused(run):
    with RunDirectory(run).claimed():
        before = files_of(run)
        with pytest.raises(ssd_jax.InputError, match="Another process"):
            ssd_jax.fit(run_config(train={"steps": 14}), run)
        assert files_of(run) == before


def test_a_users_own_files_are_not_written_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    for workdir in (tmp_path, tmp_path / "metrics.jsonl"):
        with pytest.raises(ssd_jax.InputError, match="another --workdir"):
            ssd_jax.fit(run_config(), workdir)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    "decay, rates",
    [("linear", [0.75, 0]), ("cosine", [(1 + 0.5**0.5) / 2, 0]), ("none", [1, 1])],
)
def test_learning_rate(decay, rates):
    schedule = learning_rate(OptimizerConfig(learning_rate=1, warmup_steps=10, decay=decay), 50)
    found = [schedule(step) for step in (0, 5, 10, 20, 50)]
    np.testing.assert_allclose(found, [0, 0.5, 1, *rates], atol=1e-6)


def first_update(gradients, **settings):
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=0, **settings)
    optimizer, weights = build_optimizer(config, 10), jax.tree.map(jnp.ones_like, gradients)
    return jax.jit(optimizer.update)(gradients, optimizer.init(weights), weights)[0]


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_only_matrices_decay(name):
    zeros = {
        "a.kernel": np.zeros((2, 2)),
        "word_table": np.zeros((2, 2)),
        "time_slope": np.zeros(2),
    }
    update = first_update(zeros, name=name, weight_decay=0.5)
    assert {key: pytest.approx(float(x.mean())) for key, x in update.items()} == {
        "a.kernel": -0.05,
        "word_table": -0.05,
        "time_slope": 0,
    }


def test_muon_orthogonalises_kernels_and_leaves_tables_to_adam():
    gradient = np.random.default_rng(0).normal(size=(8, 8)) * np.logspace(0, -1, 8)
    update = first_update({"a.kernel": gradient, "word_table": gradient}, weight_decay=0)
    assert np.linalg.cond(update["a.kernel"]) < 2 and np.linalg.cond(gradient) > 20
    np.testing.assert_allclose(update["word_table"], -0.1 * np.sign(gradient), atol=1e-3)


def test_clipping_and_averaging():
    class OneWeight(nnx.Module):
        def __init__(self, rngs):
            self.w = nnx.Param(jnp.zeros(1))

    optimizer = {"name": "adamw", "warmup_steps": 0, "learning_rate": 1, "decay": "none"}
    stepper = Stepper(OneWeight, None, tiny_config(optimizer=optimizer | {"ema": 0.15}))
    state = stepper.init({})
    # Both are clipped to 1, and Adam steps by the learning rate when the gradient is constant.
    for gradient in (10.0, 1000.0):
        summed = Gradients(WeightedSum(6.0, 2.0), {"w": jnp.array([2 * gradient])})
        state, report = stepper.apply_gradients(state, summed)
        assert (report.loss, report.gradient_norm) == (3, gradient)
    assert state.weights["w"][0] == pytest.approx(-2, abs=1e-4)
    assert state.averaged["w"][0] == pytest.approx(0.15 * -0.9 + 0.85 * -2, abs=1e-4)


def test_a_time_budget_decays_the_rate_and_ends_a_run_across_a_resume(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def in_six_seconds(take_step, state, rows):
        now[0] += 6
        return take_step(state, rows)

    wrap_training_step(monkeypatch, in_six_seconds)
    train = {"minutes": 1.0, "steps": 10**6, "log_every": 1, "eval_samples": 0}
    config = run_config(train=train, optimizer={"warmup_steps": 0, "ema": 0.0})
    ssd_jax.fit(config, tmp_path, callbacks=[lambda x: x.stop() if x.step == 4 else None])
    now[0] += 1000  # between the jobs
    timed = ssd_jax.fit(config, tmp_path)
    ssd_jax.fit(config, tmp_path)
    rates = 0.02 * np.linspace(1, 0.1, 10)
    np.testing.assert_allclose(column(tmp_path, "learning_rate"), rates, rtol=1e-5)

    config["train"] |= {"minutes": 0.0, "steps": 10}
    for name, x in ssd_jax.fit(config, tmp_path / "by-steps").params.items():
        np.testing.assert_allclose(timed.params[name], x, atol=2e-3, err_msg=name)
