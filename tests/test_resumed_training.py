"""Kills, signals, full disks and damage. benchmarks/kills.py has the longer trial."""

import errno
import resource
import shutil
import signal
import threading
import time

import fsspec
import numpy as np
import pytest
from forks import Fork
from fsspec.implementations.memory import MemoryFileSystem
from helpers import column, config_flags, files_of, finish, run_config, wait_until
from tensorboardX.record_writer import RecordWriter

import ssd_jax
from ssd_jax.config.sections import check_config
from ssd_jax.storage import checkpoints, lease
from ssd_jax.storage.merits import Scores, best_steps, merit_of
from ssd_jax.storage.run import RunDirectory
from ssd_jax.training import loop
from ssd_jax.training.metrics import Reporter
from ssd_jax.utils.files import append_text

pytestmark = pytest.mark.usefixtures("shared_shapes")


def assert_same_run(workdir, expected):
    found, wanted = (RunDirectory(path).checkpoints.open(12) for path in (workdir, expected))
    for group in wanted.checksums:
        np.testing.assert_equal(found.read(group), wanted.read(group))
    assert column(workdir, "step") == column(expected, "step")


def steps(workdir):
    return RunDirectory(workdir).checkpoints.steps()


def test_kills_during_saves_change_nothing(finished_run, tmp_path):
    flags = config_flags(run_config(train={"eval_samples": 0, "keep_checkpoints": 1}))
    for step in (4, 12):
        process = Fork("-m", "ssd_jax.train", *flags, f"--workdir={tmp_path}")
        wait_until((tmp_path / f"checkpoints/{step}.orbax-checkpoint-tmp").exists, process)
        process.kill()
        assert finish(process).returncode == -signal.SIGKILL
    ssd_jax.fit(run_config(), tmp_path)
    assert_same_run(tmp_path, finished_run)
    assert not list(tmp_path.glob("checkpoints/*tmp"))


@pytest.mark.parametrize(
    "number, ending", [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_the_step_that_it_came_in(
    finished_run, tmp_path, monkeypatch, number, ending
):
    calls, handler = iter(range(1, 13)), signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(
            Reporter,
            "show",
            lambda *_: next(calls) == 7 and signal.raise_signal(number),
        )
        ssd_jax.fit(run_config(), tmp_path)
    assert steps(tmp_path) == [4, 7] and signal.getsignal(number) is handler
    ssd_jax.fit(run_config(), tmp_path)
    assert_same_run(tmp_path, finished_run)


def test_training_goes_on_during_a_save_and_nothing_is_removed_until_it_ends(tmp_path, monkeypatch):
    trained_on, finish_save, seen = threading.Event(), checkpoints.Saver._finish, []

    def slow(self, step, *rest):
        if step == 8:
            seen.append((trained_on.wait(60), 4 in steps(tmp_path)))
        finish_save(self, step, *rest)

    monkeypatch.setattr(checkpoints.Saver, "_finish", slow)
    monkeypatch.setattr(Reporter, "write", lambda _, row: row["step"] == 10 and trained_on.set())
    ssd_jax.fit(run_config(train={"keep_checkpoints": 1, "eval_samples": 0}), tmp_path)
    assert seen == [(True, True)] and steps(tmp_path) == [12]


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(run, monkeypatch):
    best = ssd_jax.load(run).generate(num_samples=2)
    monkeypatch.setattr(loop.Trainer, "_scores", lambda _, __, step: {"held_out/loss": step})
    ssd_jax.fit(
        run_config(
            train={"steps": 14, "checkpoint_every": 1, "keep_checkpoints": 1, "eval_samples": 0}
        ),
        run,
    )
    assert steps(run) == [12, 14]
    for name in ("best", "12"):
        assert ssd_jax.load(run / "checkpoints" / name).generate(num_samples=2) == best
    with pytest.raises(ssd_jax.InputError, match="no checkpoint 8. It has: best, 12, 14"):
        ssd_jax.load(run / "checkpoints/8")


def test_a_save_that_finds_no_room_loses_no_checkpoint(run, finished_run, monkeypatch):
    """A limit on the size of files makes the real writes fail, as a full disk would."""
    shutil.rmtree(run / "checkpoints/12")
    before, save = files_of(run / "checkpoints"), checkpoints.Saver.save
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_no_room(self, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            save(self, *arguments)
            self.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(ssd_jax.InputError, match="12.*too large"):
        patch.setattr(checkpoints.Saver, "save", save_with_no_room)
        ssd_jax.fit(run_config(train={"keep_checkpoints": 1}), run)
    assert steps(run) == [4, 8] and before.items() <= files_of(run / "checkpoints").items()
    ssd_jax.fit(run_config(), run)
    assert_same_run(run, finished_run)


def damage(checkpoint):
    for path in (checkpoint / "optimizer").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-50])


def test_a_damaged_latest_checkpoint_is_set_aside(run, finished_run, caplog):
    damage(run / "checkpoints/12")
    ssd_jax.fit(run_config(), run)
    assert_same_run(run, finished_run)
    assert "12 is damaged: " in caplog.text and (run / "checkpoints/12.damaged").is_dir()


def test_a_failure_that_may_pass_is_not_taken_for_damage(run, monkeypatch):
    def fail(*_):
        raise ValueError("Can't read") from ValueError("UNAVAILABLE: the server is busy")

    monkeypatch.setattr(checkpoints._orbax(), "load_checkpointables", fail)
    with pytest.raises(ssd_jax.InputError, match="12 can't be read just now: UNAVAILABLE"):
        ssd_jax.fit(run_config(), run)


def test_a_run_outlives_tensorboard(run, monkeypatch, caplog):
    def fill_the_disk(_, event):
        if b"loss" in event:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RecordWriter, "write", fill_the_disk)
    ssd_jax.fit(run_config(train={"steps": 14, "eval_samples": 0}), run)
    assert steps(run)[-1] == 14 and caplog.text.count("TensorBoard gets no more") == 1


def test_a_run_with_no_sound_checkpoint_is_left_as_it_is(run):
    for step in steps(run):
        damage(run / "checkpoints" / str(step))
    before = files_of(run)
    with pytest.raises(ssd_jax.InputError, match="12 is damaged"):
        ssd_jax.fit(run_config(), run)
    assert files_of(run) == before


@pytest.mark.parametrize("lacking", [[12], [4, 8, 12]])
def test_a_partial_copy_of_a_run_is_refused_and_left_as_it_is(run, lacking):
    for step in lacking:
        (run / f"checkpoints/{step}/commit_success.txt").unlink()
    before = files_of(run)
    for use in (ssd_jax.load, lambda run: ssd_jax.fit(run_config(), run)):
        with pytest.raises(ssd_jax.InputError, match="commit_success.txt is missing from .*12"):
            use(run)
    assert files_of(run) == before


def test_an_earlier_checkpoint_that_is_incomplete_is_not_pruned(run):
    (run / "checkpoints/4/commit_success.txt").unlink()
    before = files_of(run / "checkpoints/4")
    ssd_jax.fit(run_config(train={"steps": 14, "keep_checkpoints": 1, "eval_samples": 0}), run)
    assert 8 not in steps(run) and files_of(run / "checkpoints/4") == before


def test_a_checkpoint_whose_tokenizer_has_changed_is_refused(run):
    metadata = run / "checkpoints/12/_CHECKPOINT_METADATA"
    metadata.write_text(metadata.read_text().replace("fox", "cow"))
    with pytest.raises(ssd_jax.InputError, match="12 is damaged: its tokenizer is not the one"):
        ssd_jax.load(run)


def test_a_score_on_other_rows_does_not_displace_the_best_checkpoint(run, monkeypatch, caplog):
    monkeypatch.setattr(loop.Trainer, "_scores", lambda _, __, step: {"held_out/loss": step / 100})
    changes = {"steps": 15, "checkpoint_every": 1, "keep_checkpoints": 1, "eval_samples": 0}
    ssd_jax.fit(run_config(train=changes | {"eval_rows": 1}), run)
    assert steps(run) == [12, 13, 15]
    assert RunDirectory(run).checkpoint("best").path.name == "13" and "kept too: 12" in caplog.text


def test_only_like_scores_are_compared():
    def best(*saved):
        configs = [check_config(run_config(**each[0])) for each in saved]
        scores = (Scores(*each[1:]) for each in saved)
        return best_steps(dict(enumerate(map(merit_of, configs, scores))))

    few, many = {"train": {"eval_rows": 50}}, {"train": {"eval_rows": 90}}
    assert best((few, 1.0, None, 50), (many, 2.0, None, 60)) == [1, 0]
    assert best((few, 1.0, None, None), (many, 2.0, None, 30)) == [0]  # both scored all 30 rows
    bleu = {"train": {"best_by": "bleu"}, "data": {"path": "a.csv", "prompt_column": "mr"}}
    greedy = bleu | {"sample": {"temperature": 0.0}}
    assert best((bleu, 1, 9.0, 9), (bleu, 1, 8.0, 9), (greedy, 1, 20.0, 9)) == [2, 0]


class Bucket(MemoryFileSystem):
    """Stands in for gcsfs. As there, a file can't be added to."""

    protocol, store, pseudo_dirs = "gs", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def _open(self, path, mode="rb", **settings):
        return super()._open(path, mode.replace("a", "w"), **settings)


def test_a_runs_own_files_in_a_mock_bucket(monkeypatch):
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: Bucket())
    monkeypatch.setenv("EPATH_USE_TF", "false")
    run, config = RunDirectory("gs://mock/run"), check_config(run_config())
    run.check_is_free()
    assert not run.exists()
    run.write_record(config, "text")
    for line in ("a\n", "b\n"):
        append_text(run.metrics, line)
    for name in ("4/commit_success.txt", "8/weights/half"):
        (run.checkpoints.folder / name).write_text("x")
    record = run.read_record()
    assert (record.config, record.data_fingerprint) == (config, "text")
    assert run.metrics.read_text() == "a\nb\n"
    assert run.checkpoints.steps() == [4] and str(run.checkpoints.folder).startswith("gs://mock")
    run.checkpoints.check_none_is_hidden()  # a save that was cut off has its final name there
    (run.checkpoints.folder / "12/weights/half").write_text("x")
    with pytest.raises(ssd_jax.InputError, match="missing from 8, 12"):
        run.checkpoints.check_none_is_hidden()


class TestLease:
    """On a disk, through the same tensorstore calls as in a bucket."""

    @pytest.fixture
    def url(self, tmp_path, monkeypatch):
        monkeypatch.setattr(lease, "_SECONDS_BETWEEN_RENEWALS", 0.01)
        return f"file://{tmp_path}"

    def test_a_living_holder_keeps_it(self, url, tmp_path, monkeypatch):
        def until_renewed(_):
            before = (tmp_path / ".lease").read_bytes()
            while (tmp_path / ".lease").read_bytes() == before:
                threading.Event().wait(0.01)

        monkeypatch.setattr(time, "sleep", until_renewed)
        with lease.leased(url) as lost, pytest.raises(lease.Taken), lease.leased(url):
            pass
        assert not lost.is_set() and not (tmp_path / ".lease").exists()

    def test_a_dead_holder_loses_it_and_a_stalled_one_finds_out(self, url, tmp_path):
        (tmp_path / ".lease").write_text("killed")
        with lease.leased(url) as lost:
            assert (tmp_path / ".lease").read_bytes() != b"killed"
            while not lost.wait(0.05):
                (tmp_path / ".lease").write_text("taken over")
        assert (tmp_path / ".lease").exists()
