"""Real processes, which meet on loopback."""

import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from forks import Fork
from helpers import (
    column,
    config_flags,
    finish,
    forked,
    free_port,
    read_rows,
    run_config,
    start_python,
    wait_until,
)

import ssd_jax
from ssd_jax import sample
from ssd_jax.storage.run import RunDirectory

pytestmark = pytest.mark.usefixtures("shared_shapes")

# Runs a command of the job, and then a second one with the programs that the first compiled.
# In the second, process 1 waits after three steps until it gets SIGTERM.
TWO_RUNS = """
import pathlib, signal, sys, time
from ssd_jax import parallel, train
from ssd_jax.cli.common import run
from ssd_jax.training.metrics import Reporter

def wait_for_a_signal(*_, steps=iter(range(1, 13))):
    if next(steps) == 3 and not parallel.is_first():
        handler, heard = signal.getsignal(signal.SIGTERM), []
        signal.signal(signal.SIGTERM, lambda *given: heard.append(handler(*given)))
        pathlib.Path(waiting).touch()
        while not heard:
            time.sleep(0.01)

waiting, second_workdir, *flags = sys.argv[1:]
run(lambda: train.main(flags))
Reporter.show = wait_for_a_signal
run(lambda: train.main([*flags[:-3], f"--workdir={second_workdir}"]))
"""


def start_pair(*arguments, second=Fork):
    """Two processes with two devices each. Their last three flags make them one job."""
    job = [*arguments, f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return [start(*job, f"--process_id={n}", **devices) for n, start in enumerate([Fork, second])]


def finish_pair(pair, status=0):
    results = [finish(process) for process in pair]
    assert [each.returncode for each in results] == [status] * 2, [x.stderr for x in results]
    return results


def small_run(**train):
    """It compiles in a third of an SSD-LM's time, which test_training.py spreads over devices."""
    config = run_config(model={"family": "autoregressive"}, train=train)
    return config | {"diffusion": {}, "sample": {"max_new_tokens": 8}}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    ssd_jax.fit(small_run(), workdir := tmp_path_factory.mktemp("one device") / "run")
    return workdir


def training_flags(workdir, **train):
    return [*config_flags(small_run(**train)), f"--workdir={workdir}"]


def assert_same_losses(workdir, expected):
    assert column(workdir, "step") == column(expected, "step")
    for name in ("loss", "held_out/loss", "gradient_norm"):
        np.testing.assert_allclose(column(workdir, name), column(expected, name), atol=1e-4)


def test_whole_weights_give_the_losses_and_samples_of_one_device(finished_run, tmp_path):
    """The batch of 6 doesn't divide among the devices. Two forks would share a hash seed."""
    pair = start_pair("-m", "ssd_jax.train", *training_flags(tmp_path), second=start_python)
    first, second = finish_pair(pair)
    assert_same_losses(tmp_path, finished_run)
    assert "on 4 × cpu in 2 processes" in first.stderr and "step 2/12" not in second.stderr
    samples = column(finished_run, "samples")[-1]
    assert first.stdout.splitlines()[-2:] == samples and samples[0] not in second.stdout


def test_sharded_weights_take_over_a_run_and_a_signal_to_one_process_saves_and_stops_both(
    run, finished_run, tmp_path
):
    """One pair finishes a run from one device, and then begins a run of its own."""
    shutil.rmtree(run / "checkpoints/12")
    shutil.rmtree(run / "checkpoints/8")
    waiting, stopped = tmp_path / "waiting", tmp_path / "stopped"
    sharded = {"shard_weights": True, "rows_at_once": 1, "eval_samples": 0, "checkpoint_every": 8}
    flags = training_flags(run, **sharded)
    pair = start_pair("-c", TWO_RUNS, waiting, stopped, *flags)
    try:
        wait_until(waiting.exists, *pair)
        repeated = forked("-m", "ssd_jax.train", *flags, *pair[1].args[-3:])
    finally:
        pair[1].send_signal(signal.SIGTERM)
    assert "error: A job that is running here has this process's place" in repeated.stderr
    first, _ = finish_pair(pair, status=143)
    assert RunDirectory(stopped).checkpoints.steps() == [4] and "Saved step 4." in first.stderr
    np.testing.assert_allclose(column(stopped, "loss"), column(finished_run, "loss")[:2], atol=1e-4)

    assert_same_losses(run, finished_run)
    shutil.rmtree(run / "checkpoints/12")  # so one device takes the run back at step 8
    ssd_jax.fit(small_run(), run)
    assert_same_losses(run, finished_run)


def test_a_mistake_that_one_process_finds_ends_both(run):
    with RunDirectory(run).claimed():
        results = finish_pair(start_pair("-m", "ssd_jax.train", *training_flags(run)), status=1)
    assert all("error: Another process is training" in each.stderr for each in results)


def test_a_prompt_file_and_its_particles_spread_over_processes(finished_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("A shy\nAt dusk, a fox found a key\nThe\nOne\nA\n")
    flags = [f"--model={finished_run}", f"--prompts={tmp_path}/prompts.txt", "--num_samples=3"]
    (tmp_path / "mine.py").write_text("def long(texts): return list(map(len, texts))")
    flags += [f"--reward={tmp_path}/mine.py:long", "--particles=2"]
    pair = start_pair(
        "-m", "ssd_jax.sample", *flags, "--batch_size=6", f"--output={tmp_path}/pair.jsonl"
    )
    sample.main([*flags, f"--output={tmp_path}/one.jsonl"])
    finish_pair(pair)
    rows = read_rows(tmp_path / "pair.jsonl")
    assert len(rows) == 15 and rows == read_rows(tmp_path / "one.jsonl")


def test_the_flags_go_together():
    with pytest.raises(ssd_jax.InputError, match="go together"):
        sample.main(["--num_processes=2"])


@pytest.mark.parametrize("seconds, is_found", [(61, True), (1000, False)])
def test_a_host_waits_out_a_stale_lookup_of_the_run(seconds, is_found, tmp_path, monkeypatch):
    run, slept = RunDirectory(tmp_path), []

    def sleep(time):
        slept.append(time)
        if sum(slept) >= seconds:
            run.record.touch()

    monkeypatch.setattr("ssd_jax.storage.run.time", SimpleNamespace(sleep=sleep))
    assert run.appears() == is_found
