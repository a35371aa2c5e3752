"""The launchers, against stand-ins for Python, Slurm and gcloud that run here."""

import os
import shutil
import subprocess

import pytest
from helpers import TESTS, wait_until

AWKWARD = '--config.data.path=my $HOME\'s `id` "text"; *\nJOB\n.txt'
TRAINER = ["-m", "ssd_jax.train", "--workdir", "runs/a b", "--config", "e2e", AWKWARD]
NOTE = 'printf "%s\\0" "$@" >"$NOTES/draft.$$" && mv "$NOTES/draft.$$" "$NOTES/${0##*/}.$$"\n'
STAND_INS = {
    "python": 'if [[ $2 == venv ]]; then mkdir "$3"; cp -r "${0%/*}" "$3"; exit; fi\n'
    + NOTE
    + 'echo "$XDG_CACHE_HOME:$HF_HOME:$TFDS_DATA_DIR" >"$NOTES/places.$$"\n'
    + 'for x in $SAVES; do mkdir -p "$4/checkpoints/$x"; : >"$4/checkpoints/$x/$MARK"; done\n'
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

    def run(script, *options, trainer=TRAINER[3:], **more):
        more = {"MARK": "commit_success.txt"} | more
        more |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "NOTES": str(tmp_path)}
        command = [TESTS.parent / "launch" / script, *options, *trainer]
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


@pytest.mark.parametrize(
    "status, saves, requeues",
    [(0, "10", 0), (1, "10", 0), (143, "10", 1), (143, "", 0), (143, "10.orbax-checkpoint-tmp", 0)],
)
def test_slurm_requeues_only_a_run_that_was_stopped_after_progress(
    launch, tmp_path, status, saves, requeues
):
    (earlier := tmp_path / "runs/a b/checkpoints/9").mkdir(parents=True)
    (earlier / "commit_success.txt").touch()
    options = "--nodes", "4", "--gpus", "8", "--partition", "long"
    done = launch("slurm.sh", *options, STATUS=str(status), SAVES=saves)
    assert done.returncode == status
    assert ("not requeued" in done.stderr) == (status == 143 and not requeues)
    (submitted,) = calls(tmp_path, "sbatch")
    assert {"--nodes=4", "--ntasks-per-node=8", "--partition=long", "--requeue"} < set(submitted)
    assert calls(tmp_path, "python") == [[*TRAINER, "--distributed"]]
    assert calls(tmp_path, "scontrol", requeues) == [["requeue", "7"]] * requeues


def test_slurm_does_not_requeue_a_new_run_that_crashes_at_its_start(launch, tmp_path):
    assert "not requeued" in launch("slurm.sh", STATUS="143").stderr
    assert not list(tmp_path.glob("scontrol.*"))


def test_slurm_refuses_a_time_within_the_grace(launch):
    for time in ("5", "6", "05:59", "0:06:00", "0-0:06", "0-00:05:09", "soon"):
        refused = launch("slurm.sh", "--print", "--time", time)
        assert refused.returncode == 2 and "--time" in refused.stderr
    for time in ("7", "08:09", "1:00:00", "1-0", "0-1", "0-0:07", "0", "UNLIMITED"):
        assert f"--time={time}" in launch("slurm.sh", "--print", "--time", time).stdout
    assert launch("slurm.sh", "--print", "--time=5", "--grace=60").returncode == 0


def test_tpu_takes_a_place_for_the_data(launch, tmp_path):
    options, paper = ["--name=pod", "--zone=z"], ["runs/a", "--config", "ssdlm_paper"]
    assert "Give --data" in launch("tpu.sh", *options, trainer=paper).stderr
    shutil.copytree(tmp_path / "bin", tmp_path / "ssd_jax_venv/bin")
    assert launch("tpu.sh", *options, "--data=big $disk", trainer=paper).returncode == 0
    wait_until(lambda: any(path.read_text() for path in tmp_path.glob("places.*")))
    places = next(tmp_path.glob("places.*")).read_text().split(":")
    assert len(places) == 3 and all(x.startswith(f"{tmp_path}/big $disk") for x in places)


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
