"""What release 0.2.0 left unfinished must go on. `released.json` has what that release gave."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REFERENCE, TESTS, read_rows

import ssd_jax
from ssd_jax import sample, sweep

STORED = TESTS / "stored/release-0.2"
RELEASED = json.loads((STORED / "released.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The stored records hold paths, relative to a folder like this one."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    shutil.copytree(REFERENCE / "classifier", folder / "classifier")
    shutil.copytree(TESTS / "stored/v3/export", folder / "export")
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("name", RELEASED["runs"])
def test_a_run_goes_on_to_the_same_losses(name):
    """The text of `untidy` is split otherwise in a new run, and its cache is gone."""
    run, released = Path("runs", name), RELEASED["runs"][name]
    config, before = json.loads((run / "run.json").read_text()), read_rows(run / "metrics.jsonl")
    ssd_jax.fit(config["config"], run, callbacks=[lambda x: x.stop() if x.step == 3 else None])
    ssd_jax.fit(config["config"], run)  # now from a run.json and a checkpoint of today's
    rows = read_rows(run / "metrics.jsonl")
    assert rows[:2] == before  # with their timings, so it didn't start afresh
    for row, theirs in zip(rows, released, strict=True):
        assert {key: row[key] for key in theirs} == pytest.approx(theirs, abs=1e-4)


def test_a_diffusion_lm_opens_with_its_classifier():
    exported, trained = (
        ssd_jax.load(name).params for name in ("diffusion-lm", "runs/diffusion-lm")
    )
    assert exported.keys() == trained.keys()
    assert all((exported[name] == trained[name]).all() for name in trained)
    assert ssd_jax.LatentClassifier("diffusion-lm/classifiers/span").labels == ["NP", "S", "VP"]


@pytest.mark.parametrize("name", RELEASED["sample"])
def test_an_unfinished_file_of_samples_is_finished(name):
    output = Path("unfinished", f"{name}.jsonl")
    first = output.read_bytes()
    with pytest.raises(ssd_jax.InputError, match="seed"):
        sample.main([*RELEASED["sample"][name], "--seed", "99"])
    sample.main(RELEASED["sample"][name])
    assert output.read_bytes().startswith(first)
    assert [row["id"] for row in read_rows(output)] == [0, 0, 1, 1]
    assert not output.with_name(f".{output.name}.unfinished").exists()


def test_a_half_finished_sweep_is_finished():
    sweep.main(RELEASED["sweep"])
    first = Path("unfinished/sweep/points/1.jsonl")
    assert first.read_bytes() == (STORED / first).read_bytes()  # with its timing
    assert len(read_rows(first.with_name("2.jsonl"))) == 4
    assert len(json.loads(Path("unfinished/sweep/scores.json").read_text())["results"]) == 2
