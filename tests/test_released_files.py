"""What release 0.1.0 stored, or left unfinished, must open and go on to the same numbers.

`stored/v1/released.json` has what that release gave. Nothing here may use a private name.
"""

import json
import shutil
from pathlib import Path

import pytest

import ssd_jax
from ssd_jax import prepare, sample, sweep

TESTS = Path(__file__).parent
STORED = TESTS / "stored/v1"
RELEASED = json.loads((STORED / "released.json").read_text(encoding="utf-8"))


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """The stored records hold paths, relative to a folder like this one."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    shutil.copytree(TESTS / "reference/classifier", folder / "classifier")
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def classifier():
    return ssd_jax.Classifier(TESTS / "reference/classifier")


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


# An autoregressive model's window has moved by another rule since that release.
@pytest.mark.parametrize("name", [x for x in RELEASED["generate"] if "autoregressive" not in x])
def test_a_seed_still_gives_the_same_samples(name, request):
    released = RELEASED["generate"][name]
    arguments = dict(released["arguments"])
    if "guide" in released:
        arguments["guides"] = [request.getfixturevalue("classifier").guide(**released["guide"])]
    samples = ssd_jax.load(STORED / released["model"]).generate(**arguments)
    assert [each.tokens for each in samples] == released["tokens"]
    assert [each.text for each in samples] == released["texts"]


@pytest.mark.parametrize("name", RELEASED["sample"])
def test_an_unfinished_file_of_samples_is_finished(name, in_a_copy):
    arguments, released = RELEASED["sample"][name]["arguments"], RELEASED["sample"][name]["rows"]
    output = Path("unfinished", f"{name}.jsonl")
    # A job that started afresh would give the same rows, but lose this mark.
    output.write_bytes(output.read_bytes().replace(b"{", b'{"kept": true, ', 1))

    with pytest.raises(ssd_jax.InputError, match="seed"):
        sample.main([*arguments, "--seed", "99"])
    sample.main(arguments)
    rows = read_rows(output)
    assert rows[0]["kept"] and cut_to(released, rows) == released
    assert not output.with_name(f".{output.name}.unfinished").exists()


def test_a_half_finished_sweep_is_finished(in_a_copy):
    released, folder = RELEASED["sweep"], Path("unfinished/sweep")
    with pytest.raises(ssd_jax.InputError, match="num_samples"):
        sweep.main([*released["arguments"], "--num_samples", "3"])
    sweep.main(released["arguments"])
    first = folder / "points/1.jsonl"
    assert first.read_bytes() == (STORED / first).read_bytes()  # with its timing
    for number, rows in enumerate(released["points"], start=1):
        assert cut_to(rows, read_rows(folder / f"points/{number}.jsonl")) == rows
    columns = read_json(folder / "scores.json")["results"]
    for name, scores in released["scores"].items():
        now = {key: columns[name]["scores"][key]["value"] for key in scores}
        assert now == pytest.approx(scores, abs=1e-4)
    assert (folder / "table.md").exists()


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
    assert [x.tokens for x in ssd_jax.load("export").generate(["a b", "c"])] == expected["tokens"]
    ssd_jax.fit(config, "run")
    losses = [row["loss"] for row in read_rows(Path("run/metrics.jsonl"))]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
