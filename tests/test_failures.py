"""Failures of the machine or of a model's files end in a message that names the cause."""

import json

import huggingface_hub
import pytest
from helpers import config_flags, forked, run_config

import ssd_jax
from ssd_jax import convert
from ssd_jax.cli import common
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
