"""The launchers, against stand-ins for Python, Slurm and gcloud that run here."""

import os
import subprocess

import pytest
from helpers import TESTS, wait_until

AWKWARD = '--config.data.path=my $HOME\'s `id` "text"; *\nJOB\n.txt'
TRAINER = ["-m", "ssd_jax.train", "--workdir", "runs/a b", "--config", "e2e", AWKWARD]
NOTE = 'printf "%s\\0" "$@" >"$NOTES/draft.$$" && mv "$NOTES/draft.$$" "$NOTES/${0##*/}.$$"\n'
STAND_INS = {
    "python": 'if [[ $2 == venv ]]; then mkdir "$3"; cp -r "${0%/*}" "$3"; exit; fi\n'
    + NOTE
    + 'exit "${STATUS:-0}"',
    "pip": NOTE,
    "sbatch": NOTE + "SLURM_JOB_ID=7 bash",
    "srun": 'shift; "$@"',
    "scontrol": NOTE,
    "gcloud": NOTE + 'last=${!#}; bash -c "${last#--command=}"',
}


@pytest.fixture
def launch(tmp_path):
    for name, body in STAND_INS.items():
        (path := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)

    def run(script, *options, **more):
        more |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "NOTES": str(tmp_path)}
        command = [TESTS.parent / "launch" / script, *options, *TRAINER[3:]]
        settings = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run(command, env=os.environ | more | {"PYTHON": "python"}, **settings)

    return run


def calls(folder, name, count=1):
    wait_until(lambda: len(list(folder.glob(f"{name}.*"))) == count)
    return sorted(path.read_text().split("\0")[:-1] for path in folder.glob(f"{name}.*"))


def test_one_host_starts_each_process(launch, tmp_path):
    assert launch("one_host.sh", "--processes", "2", "--port=5000").returncode == 0
    job = ["--coordinator", "127.0.0.1:5000", "--num_processes", "2", "--process_id"]
    assert calls(tmp_path, "python", 2) == [[*TRAINER, *job, index] for index in "01"]
    assert (tmp_path / "runs/a b.log").exists()


@pytest.mark.parametrize("status, requeues", [(0, False), (1, False), (143, True)])
def test_slurm_requeues_only_a_run_that_was_stopped(launch, tmp_path, status, requeues):
    options = "--nodes", "4", "--gpus", "8", "--partition", "long"
    assert launch("slurm.sh", *options, STATUS=str(status)).returncode == status
    (submitted,) = calls(tmp_path, "sbatch")
    assert {"--nodes=4", "--ntasks-per-node=8", "--partition=long", "--requeue"} < set(submitted)
    assert calls(tmp_path, "python") == [[*TRAINER, "--distributed"]]
    assert calls(tmp_path, "scontrol", requeues) == [["requeue", "7"]] * requeues


def test_tpu_installs_and_starts_on_every_host(launch, tmp_path):
    options = "--name=pod", "--zone=z", "--python=python", "--repository=file:///a&b"
    (stale := tmp_path / "ssd_jax_venv/stale").mkdir(parents=True)
    assert launch("tpu.sh", *options).returncode == 0 and not stale.exists()
    assert "uv venv" in launch("tpu.sh", "--print", *options[:2], options[3]).stdout.replace(
        "\\", ""
    )
    assert all({"pod", "--zone=z", "--worker=all"} < set(x) for x in calls(tmp_path, "gcloud", 2))
    assert calls(tmp_path, "pip")[0][-1] == "ssd_jax[tpu,datasets] @ git+file:///a&b"
    assert calls(tmp_path, "python") == [[*TRAINER, "--distributed"]]


@pytest.mark.parametrize(
    "script, options", [("one_host.sh", []), ("slurm.sh", []), ("tpu.sh", ["--name=a", "--zone=z"])]
)
def test_print_runs_nothing_and_a_mistake_is_named(launch, tmp_path, script, options):
    printed = launch(script, "--print", *options)
    assert printed.returncode == 0 and "ssd_jax.train" in printed.stdout
    assert "ssd_jax.train" in launch(script, *options, "runs/b", "--print").stdout
    assert "before WORKDIR" in launch(script, *options, "runs/b", "--python=x").stderr
    mistaken = launch(script, "--nodez=2", *options)
    assert mistaken.returncode == 2 and "no option --nodez" in mistaken.stderr
    assert "--print" in launch(script, "--help").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]
