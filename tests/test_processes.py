"""Real processes, which meet on loopback."""

import shutil
import signal

import numpy as np
import pytest
from helpers import (
    column,
    config_flags,
    finish,
    free_port,
    read_rows,
    run_config,
    start_python,
    wait_until,
)

import ssd_jax
from ssd_jax import sample
from ssd_jax.storage.run import RunDirectory


def start_pair(command, *flags):
    """Two processes with two devices each."""
    job = [*flags, f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return [
        start_python("-m", f"ssd_jax.{command}", *job, f"--process_id={index}", **devices)
        for index in (0, 1)
    ]


def finish_pair(pair, status=0):
    results = [finish(process) for process in pair]
    assert [each.returncode for each in results] == [status] * 2, [x.stderr for x in results]
    return results


def start_training(workdir, **train):
    return start_pair("train", *config_flags(run_config(train=train)), f"--workdir={workdir}")


def assert_same_losses(workdir, expected):
    assert column(workdir, "step") == column(expected, "step")
    for name in ("loss", "held_out/loss", "gradient_norm"):
        np.testing.assert_allclose(column(workdir, name), column(expected, name), atol=1e-4)


def test_whole_weights_give_the_losses_and_samples_of_one_device(finished_run, tmp_path):
    """The batch of 6 doesn't divide among the devices."""
    first, second = finish_pair(start_training(tmp_path))
    assert_same_losses(tmp_path, finished_run)
    assert "on 4 × cpu in 2 processes" in first.stderr and "step 2/12" not in second.stderr
    samples = column(finished_run, "samples")[-1]
    assert first.stdout.splitlines()[-2:] == samples and samples[0] not in second.stdout


def test_sharded_weights_take_over_a_run_from_one_device_and_hand_it_back(run, finished_run):
    shutil.rmtree(run / "checkpoints/12")
    shutil.rmtree(run / "checkpoints/8")
    finish_pair(start_training(run, shard_weights=True, rows_at_once=1, eval_samples=0))
    assert_same_losses(run, finished_run)
    shutil.rmtree(run / "checkpoints/12")
    ssd_jax.fit(run_config(), run)
    assert_same_losses(run, finished_run)


def test_a_repeated_command_is_refused_and_a_signal_to_one_process_saves_and_stops_both(
    finished_run, tmp_path
):
    train = {"steps": 10**6, "checkpoint_every": 10**6, "eval_samples": 0}
    pair = start_training(tmp_path, shard_weights=True, rows_at_once=1, **train)
    wait_until((tmp_path / "metrics.jsonl").exists, *pair)
    repeated = finish(start_python(*pair[1].args[1:]))
    assert "error: A job that is running here has this process's place" in repeated.stderr
    pair[1].send_signal(signal.SIGTERM)
    first, _ = finish_pair(pair, status=143)
    (step,) = RunDirectory(tmp_path).checkpoints.steps()
    assert f"Saved step {step}." in first.stderr
    # The first two steps, before the longer schedule tells.
    assert column(tmp_path, "loss")[0] == pytest.approx(column(finished_run, "loss")[0], abs=1e-4)


def test_a_mistake_that_one_process_finds_ends_both(run):
    with RunDirectory(run).claimed():
        results = finish_pair(start_training(run), status=1)
    assert all("error: Another process is training" in each.stderr for each in results)


def test_a_prompt_file_spreads_over_processes(finished_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("A shy\nAt dusk, a fox found a key\nThe\nOne\nA\n")
    flags = [f"--model={finished_run}", f"--prompts={tmp_path}/prompts.txt", "--num_samples=3"]
    pair = start_pair("sample", *flags, "--batch_size=6", f"--output={tmp_path}/pair.jsonl")
    sample.main([*flags, f"--output={tmp_path}/one.jsonl"])
    finish_pair(pair)
    rows = read_rows(tmp_path / "pair.jsonl")
    assert len(rows) == 15 and rows == read_rows(tmp_path / "one.jsonl")


def test_the_flags_go_together():
    with pytest.raises(ssd_jax.InputError, match="go together"):
        sample.main(["--num_processes=2"])
