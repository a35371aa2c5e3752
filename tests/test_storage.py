import json
import shutil

import numpy as np
import pytest
from helpers import TESTS, random_model, read_rows, tiny_config

import ssd_jax
from ssd_jax.storage import checkpoints

VERSIONS = sorted((TESTS / "stored").glob("v*"))


@pytest.fixture
def export(tmp_path):
    random_model(tiny_config()).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_export_opens_as_it_was_saved(tmp_path, dtype):
    config = tiny_config(sample={"top_p": 0.3}, data={"path": "/private/corpus.txt"})
    model = random_model(config)
    model.save(tmp_path / "new" / "model", dtype)
    loaded = ssd_jax.load(tmp_path / "new" / "model")
    rounded = {name: np.asarray(x, dtype) for name, x in model.params.items()}
    np.testing.assert_equal({k: np.asarray(x) for k, x in loaded.params.items()}, rounded)
    assert loaded.config.sample.to_dict() == vars(config.sample)
    assert loaded.encode("a q") == model.encode("a q")
    assert "private" not in (tmp_path / "new/model/config.json").read_text()


def test_an_export_writes_over_nothing(export):
    with pytest.raises(ssd_jax.InputError, match="exists already"):
        ssd_jax.load(export).save(export)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [cut_short, lambda path: path.unlink()], ids=["cut", "gone"])
def test_a_damaged_export_names_the_file(export, name, damage):
    damage(export / name)
    with pytest.raises(ssd_jax.InputError, match=f"{name} is (damaged|missing)"):
        ssd_jax.load(export)


def test_one_changed_bit_is_caught(export):
    flip_a_bit(export / "model.safetensors")
    with pytest.raises(ssd_jax.InputError, match="checksum"):
        ssd_jax.load(export)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"format_version": 3', '"format_version": 99', "99.*Upgrade ssd_jax"),
        ('"format_version"', '"other"', "not an ssd_jax model"),
        ('"layers": 2', '"layers": 3', "lacks the tensor transformer.layers.2"),
        ('"layers": 2', '"layers": 1', "has a tensor transformer.layers.1"),
        ('"mlp_width": 24', '"mlp_width": 32', r"contract.kernel with shape \(24, 16\)"),
    ],
)
def test_a_config_that_does_not_fit(export, old, new, message):
    (export / "config.json").write_text((export / "config.json").read_text().replace(old, new))
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.load(export)


def test_a_damaged_checkpoint_says_how_to_fall_back(run):
    for path in (run / "checkpoints/12/averaged").rglob("d/*"):
        cut_short(path)
    with pytest.raises(ssd_jax.InputError, match="12 is damaged.*Move it away") as error:
        ssd_jax.load(run)
    assert len(str(error.value)) < 500
    (run / "checkpoints/12").rename(run / "aside")
    assert ssd_jax.load(run).vocab_size > 50


def test_a_missing_model_is_not_created(tmp_path):
    with pytest.raises(ssd_jax.InputError, match="no model at .*bundled model's name: demo"):
        ssd_jax.load(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("kind", ["run", "export"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_each_format_version_still_opens(version, kind):
    expected = json.loads((version / "expected.json").read_text())
    model = ssd_jax.load(version / kind)
    assert model.encode(expected["prompt"]) == expected["ids"]
    noisy = np.sin(np.arange(2 * model.vocab_size)).reshape(1, 2, -1)
    logits = model.denoise([expected["ids"]], noisy, [0.5])
    np.testing.assert_allclose(logits[0], expected["logits"], atol=1e-4)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_each_format_version_still_resumes(version, tmp_path):
    run = shutil.copytree(version / "run", tmp_path / "run")
    config = json.loads((run / "run.json").read_text())["config"]
    config["train"]["shard_weights"] = False  # so that the versions share their programs
    resumed = ssd_jax.fit(config, run)
    assert version.name != "v1" or resumed.config.optimizer.muon_panel >= 2**15  # whole matrices
    expected = json.loads((version / "expected.json").read_text())["losses"]
    losses = [row["loss"] for row in read_rows(run / "metrics.jsonl")]
    np.testing.assert_allclose(losses, expected, atol=1e-4)


def test_the_current_format_version_has_a_stored_example(export):
    version = json.loads((export / "config.json").read_text())["format_version"]
    for each in version, checkpoints.FORMAT_VERSION:
        assert TESTS / "stored" / f"v{each}" in VERSIONS
