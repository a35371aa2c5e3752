"""Failures of the machine or of a model's files end in a message that names the cause."""

import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
from helpers import TESTS, config_flags, forked, run_config
from toy_family import toy_config

import ssd_jax
from ssd_jax import convert
from ssd_jax.cli import common, process_flags
from ssd_jax.storage.source import Source

CAPPED = """
import resource, runpy, sys
from ssd_jax.parallel import describe
describe()  # starts XLA's threads, whose stacks count toward the cap
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**33, size + 2**33))
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif("sys.platform != 'linux'")
def test_a_batch_too_large_for_memory(tmp_path):
    config = run_config(
        train={"batch_size": 400_000}, model={"family": "autoregressive", "width": 512}
    )
    del config["diffusion"], config["sample"]
    done = forked("-c", CAPPED, "ssd_jax.train", f"--workdir={tmp_path}", *config_flags(config))
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "not enough memory for another" in done.stderr and "train.batch_size" in done.stderr


@pytest.mark.parametrize("command, setting", [("sample", "--batch_size"), ("evaluate", "--judge")])
def test_each_command_names_its_own_settings_for_memory(command, setting):
    code = f"""
import numpy, ssd_jax
from ssd_jax.cli import common, {command}
{command}._parser = lambda: numpy.ones(2**57)
common.run({command}.main)
"""
    assert "for another 1.00 EiB. " in (told := forked("-c", code).stderr) and setting in told


def on_a_small_disk(folder, size, *command):
    """Mounts a tmpfs at `folder` in a namespace of its own, and runs the command there."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    return subprocess.run([*unshare, folder, *command], capture_output=True, text=True)


def test_a_disk_that_is_really_full(tmp_path):
    if not shutil.which("unshare") or on_a_small_disk(tmp_path, "4k", "true").returncode:
        pytest.skip("needs user namespaces")
    flags = [
        f"--workdir={tmp_path}/run",
        f"--import={TESTS}/toy_family.py",
        *config_flags(toy_config()),
    ]
    done = on_a_small_disk(tmp_path, "48k", sys.executable, "-m", "ssd_jax.train", *flags)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    told = done.stderr.splitlines()[-1]
    assert "No space left" in told and f"{tmp_path}/run" in told and "memory" not in told


def test_a_process_takes_its_place_on_a_system_with_no_user_ids(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "getuid", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(process_flags, "_held", [])
    process_flags._lock_rank("127.0.0.1:1", 0)
    with pytest.raises(ssd_jax.InputError, match="has this process's place"):
        process_flags._lock_rank("127.0.0.1:1", 0)


@pytest.mark.parametrize(
    "kind, message",
    [("GatedRepoError", "Accept its licence"), ("RepositoryNotFoundError", "or it is private")],
)
def test_a_model_that_needs_a_login_says_so(monkeypatch, kind, message):
    response = SimpleNamespace(headers={}, request=None, status_code=401)
    error = getattr(huggingface_hub.errors, kind)("401 Client Error.", response=response)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(ssd_jax.InputError, match=f"{message}.*hf auth login"):
        ssd_jax.load("lab/closed")


KILLED = """
import os, pathlib, signal, sys
from ssd_jax import convert
replace = pathlib.Path.replace

def replace_or_die(path, target):
    if path.name in sys.argv[1].split():
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)

pathlib.Path.replace = replace_or_die
convert.main(sys.argv[2:])
"""


@pytest.mark.parametrize("moment", ["files", ".moving.json.draft", "config.json"])
def test_a_convert_that_is_killed_can_be_run_again(tmp_path, tiny_judge, moment):
    if moment != "files":
        (tmp_path / "model").mkdir()
    flags = [f"--model={tiny_judge}", f"--output={tmp_path}/model"]
    assert forked("-c", KILLED, moment, *flags).returncode == -signal.SIGKILL
    convert.main(flags)
    assert os.listdir(tmp_path) == ["model"]
    assert sorted(os.listdir(tmp_path / "model")) == sorted(os.listdir(tiny_judge))
    with pytest.raises(ssd_jax.InputError, match="exists already"):
        convert.main(flags)


def test_a_bug_is_not_taken_for_a_want_of_memory():
    assert (
        "ZeroDivisionError"
        in forked("-c", f"import {common.__name__} as c; c.run(lambda: 1/0)").stderr
    )


def test_a_changed_tokenizer_is_refused_and_a_reformatted_one_is_not(tmp_path):
    ssd_jax.load("demo").save(tmp_path / "model")
    definition = json.loads((path := tmp_path / "model/tokenizer.json").read_bytes())
    path.write_text(json.dumps(definition, indent=1), newline="\r\n")
    assert ssd_jax.load(tmp_path / "model").encode("a") == ssd_jax.load("demo").encode("a")
    vocab = definition["model"]["vocab"]
    vocab["Ġpub"], vocab["Ġfood"] = vocab["Ġfood"], vocab["Ġpub"]
    path.write_text(json.dumps(definition))
    with pytest.raises(ssd_jax.InputError, match="not the tokenizer that the weights were trained"):
        ssd_jax.load(tmp_path / "model")


@pytest.mark.parametrize("output", [".", "../link"])
def test_convert_fills_the_current_folder_or_a_link(tmp_path, tiny_judge, monkeypatch, output):
    (folder := tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    convert.main([f"--model={tiny_judge}", f"--output={output}"])
    assert {x.name for x in folder.iterdir()} == {x.name for x in tiny_judge.iterdir()}
    assert ssd_jax.load(".").vocab_size == 20 and (tmp_path / "link").is_symlink()


def test_a_hub_that_cannot_be_reached_is_not_a_missing_file(tmp_path, monkeypatch, caplog):
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    home, commit = tmp_path / "models--lab--tiny", "0" * 40
    for name in ("refs/main", f"snapshots/{commit}/second", f".no_exist/{commit}/absent"):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(commit)
    source = Source("lab/tiny")
    with pytest.raises(ssd_jax.InputError, match="no connection to the Hub"):
        source.find("modules.json")
    assert source.find("absent") is None and source.need("first", "second").name == "second"
    assert source.card() == b"" and "no connection to the Hub" in caplog.text
