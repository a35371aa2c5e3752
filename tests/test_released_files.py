"""What earlier releases stored must open, and go on to the same numbers.

Each `released.json` has what its release gave. Nothing here may use a private name.
"""

import json
import shutil
from pathlib import Path

import pytest

import ssd_jax
from ssd_jax import prepare, sample

TESTS = Path(__file__).parent
STORED = TESTS / "stored/v1"
RELEASED = json.loads((STORED / "released.json").read_text(encoding="utf-8"))
OF_0_2 = json.loads((TESTS / "stored/release-0.2/released.json").read_text())


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """The stored records hold paths, relative to a folder like this one."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.fixture
def in_a_copy_of_0_2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "stored/release-0.2", tmp_path / "stored"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def cut_to(released, rows):
    """Later releases may add fields to a row."""
    return [{name: row.get(name) for name in old} for old, row in zip(released, rows, strict=True)]


@pytest.mark.parametrize("name", RELEASED["runs"])
def test_a_half_finished_run_goes_on_to_the_same_losses(name, in_a_copy):
    run, released = Path("runs", name), RELEASED["runs"][name]
    before = read_rows(run / "metrics.jsonl")
    ssd_jax.fit(read_json(run / "run.json")["config"], run)
    rows = read_rows(run / "metrics.jsonl")
    assert rows[: len(before)] == before  # with their timings, so it didn't start afresh
    assert cut_to(released, rows) == [pytest.approx(row, abs=1e-4) for row in released]


def test_a_classifiers_run_opens():
    opened = ssd_jax.LatentClassifier(STORED / "runs/latent-classifier")
    assert (opened.task, opened.labels) == ("span", ["NP", "S", "VP"])


@pytest.mark.parametrize("task", ["attribute", "pos"])
def test_a_classifiers_run_still_knows_its_data(task, in_a_copy):
    run = Path("runs", f"{task}-begun")
    config = read_json(run / "run.json")["config"]
    data = Path(config["data"]["path"])
    original = data.read_bytes()
    data.write_bytes(original.replace(b"saw", b"found"))
    with pytest.raises(ssd_jax.InputError, match="data has changed"):
        ssd_jax.fit(config, run)
    data.write_bytes(original)
    assert ssd_jax.fit(config, run).task == task


@pytest.mark.parametrize("name", OF_0_2["runs"])
def test_a_run_of_release_0_2_goes_on_to_the_same_losses(name, in_a_copy_of_0_2):
    """The text of `untidy` is split otherwise in a new run, and its cache is gone."""
    run, released = Path("runs", name), OF_0_2["runs"][name]
    config, before = read_json(run / "run.json")["config"], read_rows(run / "metrics.jsonl")
    ssd_jax.fit(config, run, callbacks=[lambda x: x.stop() if x.step == 3 else None])
    ssd_jax.fit(config, run)  # now from a run.json and a checkpoint of today's
    rows = read_rows(run / "metrics.jsonl")
    assert rows[:2] == before
    assert cut_to(released, rows) == [pytest.approx(row, abs=1e-4) for row in released]


def test_a_diffusion_lm_of_release_0_2_opens_with_its_classifier(in_a_copy_of_0_2):
    exported, trained = (ssd_jax.load(x).params for x in ("diffusion-lm", "runs/diffusion-lm"))
    assert exported.keys() == trained.keys()
    assert all((exported[name] == trained[name]).all() for name in trained)
    assert ssd_jax.LatentClassifier("diffusion-lm/classifiers/span").labels == ["NP", "S", "VP"]


def test_another_releases_unfinished_samples_are_refused_and_kept(in_a_copy_of_0_2):
    before = (output := Path("unfinished/guided.jsonl")).read_bytes()
    with pytest.raises(ssd_jax.InputError, match="another release"):
        sample.main([f"--model={STORED}/export", f"--output={output}"])
    assert output.read_bytes() == before


def test_an_autoregressive_export_has_the_weights_of_its_run():
    exported, trained = (
        ssd_jax.load(STORED / x).params for x in ("autoregressive", "runs/autoregressive")
    )
    assert all((exported[name] == trained[name]).all() for name in trained)


@pytest.mark.parametrize("name", RELEASED["token_caches"])
def test_a_token_cache_is_looked_for_where_it_was(name, in_a_copy, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    released = RELEASED["token_caches"][name]
    prepare.main(released["arguments"])
    folder = tmp_path / released["folder"]
    assert str(folder) in capsys.readouterr().out and (folder / "cache.json").exists()


def test_a_run_an_export_and_a_token_cache_of_version_2_open(tmp_path, monkeypatch):
    """They are of pairs, with adapters on a Llama. The text and the base model are gone."""
    monkeypatch.chdir(shutil.copytree(TESTS / "stored/pairs", tmp_path / "stored"))
    config, expected = read_json(Path("run/run.json"))["config"], read_json(Path("expected.json"))
    config["data"]["path"] = ""
    exported, trained = (ssd_jax.load(name).params for name in ("export", "run"))
    assert all((exported[name] == trained[name]).all() for name in trained)
    ssd_jax.fit(config, "run")
    losses = [row["loss"] for row in read_rows(Path("run/metrics.jsonl"))]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
