import pytest
from helpers import forked, python

SAMPLE = """
import jax, ssd_jax
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
(sample,) = ssd_jax.load({model!r}).generate()
print(any(hits), sample.tokens)
"""


def sample(model, home, start=forked, **settings):
    unset = dict.fromkeys(
        ["JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]
    )
    done = start("-c", SAMPLE.format(model=str(model)), XDG_CACHE_HOME=home, **unset | settings)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout.split(" ", 1)


def test_a_second_process_reuses_the_compiled_sampler_once_a_damaged_one_is_replaced(
    tiny_judge, tmp_path
):
    cut_off = tmp_path / "ssd_jax/compiled/killed-while-writing-cache"
    cut_off.parent.mkdir(parents=True)
    cut_off.write_bytes(b"half")
    first = sample(tiny_judge, str(tmp_path))
    for program in cut_off.parent.glob("*-cache"):
        program.write_bytes(program.read_bytes()[:100])
    again, second = (sample(tiny_judge, str(tmp_path), start) for start in (forked, python))
    assert (first[0], again[0], second[0]) == ("False", "False", "True") and first[1] == second[1]
    assert any(cut_off.parent.glob("*-cache")) and not cut_off.exists()


def test_the_users_own_cache_comes_first(tiny_judge, tmp_path):
    own = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "mine")}
    sample(tiny_judge, str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", **own)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    for program in (programs := list(tmp_path.glob("mine/*-cache"))):
        program.write_bytes(b"unreadable")
    assert forked("-c", SAMPLE.format(model=str(tiny_judge)), **own).returncode == 0
    assert {program.read_bytes() for program in programs} == {b"unreadable"}


TUNING = """
import ctypes, platform, jax, ssd_jax
from unittest import mock
from helpers import config_flags
from toy_family import toy_config
from ssd_jax import train
platform.libc_ver, libc = lambda: ("glibc", ""), mock.Mock()
ssd_jax.parallel.cpu_memory.ctypes = mock.Mock(CDLL=lambda _: libc)
config = toy_config(train={{"eval_samples": 0, "steps": 1}})
{call}
print(libc.mallopt.called, not jax.config.values["jax_cpu_enable_async_dispatch"])
"""
COMMAND = "train.main([*config_flags(config), '--workdir=run'])"


@pytest.mark.parametrize(
    "call, settings, is_tuned",
    [
        ("ssd_jax.fit(config, 'run')", {}, False),
        (COMMAND, {}, True),
        (COMMAND, {"MALLOC_TRIM_THRESHOLD_": "65536"}, False),
    ],
    ids=["fit", "command", "tuned already"],
)
def test_only_a_command_tunes_its_process(tmp_path, call, settings, is_tuned):
    done = forked("-c", TUNING.format(call=call), cwd=tmp_path, JAX_NUM_CPU_DEVICES="1", **settings)
    assert done.stdout.split() == [str(is_tuned)] * 2, done.stderr


def test_a_cache_that_cannot_be_written_only_costs_time(tiny_judge, tmp_path):
    (tmp_path / "file").touch()
    assert sample(tiny_judge, str(tmp_path / "file"))[0] == "False"


@pytest.mark.parametrize(
    "command", ["train", "sample", "evaluate", "sweep", "compare", "convert", "prepare", "selftest"]
)
def test_help_imports_nothing_heavy(command):
    done = python("-X", "importtime", "-m", f"ssd_jax.{command}", "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "usage:" in done.stdout and "argparse" in imported
    assert not imported & {"jax", "scipy", "transformers", "torch"}


@pytest.mark.parametrize("platform, is_kept", [("gpu", False), ("tpu", True)])
def test_the_hosts_of_a_gpu_job_keep_no_compile_cache_of_their_own(platform, is_kept, tmp_path):
    script = f"""
import jax
from ssd_jax.utils.caches import keep_compiled_programs
jax.distributed.is_initialized, jax.default_backend = lambda: True, lambda: {platform!r}
keep_compiled_programs()
print(jax.config.jax_compilation_cache_dir is not None)
"""
    done = forked("-c", script, XDG_CACHE_HOME=str(tmp_path), JAX_COMPILATION_CACHE_DIR=None)
    assert done.stdout.strip() == str(is_kept), done.stderr
