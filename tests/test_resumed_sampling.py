import filelock
import pytest
from helpers import read_rows, run_config

import ssd_jax
from ssd_jax import sample
from ssd_jax.cli.output import Output
from ssd_jax.sampling import batching

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.fixture
def flags(run, tmp_path):
    (tmp_path / "prompts.csv").write_text("id,prompt\n1,A shy\n2,At dusk a fox\n3,The\n4,One\n")
    prompts = f"--prompts={tmp_path}/prompts.csv"
    return [f"--model={run}", prompts, "--num_samples=3", f"--output={tmp_path}/out.jsonl"]


def stop_after(count, flags, monkeypatch):
    write, written = Output.write, []

    def write_some(self, row):
        if len(written) == count:
            raise KeyboardInterrupt
        written.append(write(self, row))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "write", write_some)
        sample.main(flags)


@pytest.mark.parametrize("best_of", [1, 2])
def test_a_stopped_job_goes_on_with_no_row_lost_or_repeated(flags, tmp_path, monkeypatch, best_of):
    flags, output = [*flags, f"--best_of={best_of}"], tmp_path / "out.jsonl"
    sample.main([*flags, f"--output={tmp_path}/whole.jsonl"])
    for count, debris in [(4, b'{"prompt": "caf\xc3'), (1, b"\0\0\0\n")]:
        stop_after(count, flags, monkeypatch)
        output.write_bytes(output.read_bytes() + debris)

    sampled, begin = [], batching._Row.begin
    monkeypatch.setattr(batching._Row, "begin", lambda *x: sampled.append(x[1]) or begin(*x))
    sample.main([*flags, "--batch_size=4"])
    assert read_rows(output) == read_rows(tmp_path / "whole.jsonl") and len(sampled) == 7 * best_of
    assert not list(tmp_path.glob(".*"))


def test_another_job_does_not_add_to_it(flags, run, tmp_path, monkeypatch):
    stop_after(2, flags, monkeypatch)
    before = read_rows(tmp_path / "out.jsonl")
    with pytest.raises(ssd_jax.InputError, match="with another --seed"):
        sample.main([*flags, "--seed=1"])
    with (
        filelock.FileLock(tmp_path / ".out.jsonl.lock"),
        pytest.raises(ssd_jax.InputError, match="Another process"),
    ):
        sample.main(flags)
    (tmp_path / "prompts.csv").write_text("prompt\nOther\n")
    ssd_jax.fit(run_config(train={"steps": 14, "eval_samples": 0}), run)
    with pytest.raises(ssd_jax.InputError, match="another model and list of prompts"):
        sample.main(flags)
    assert read_rows(tmp_path / "out.jsonl") == before

    sample.main([*flags, "--overwrite"])
    assert [row["prompt"] for row in read_rows(tmp_path / "out.jsonl")] == ["Other"] * 3
