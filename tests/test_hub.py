"""Hub ids, against a stand-in for the Hub's download call."""

from pathlib import Path

import huggingface_hub
import pytest
from helpers import ONE_LAYER, random_model, tiny_config

import ssd_jax
from ssd_jax import convert

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def download(name, file):
        if not (path := tmp_path / "hub" / name / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError("not there")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


def test_an_uploaded_export_opens_by_its_id_and_keeps_its_card(hub):
    model = random_model(tiny_config(ONE_LAYER))
    model.save(hub / "lab/tiny")
    card = hub / "lab/tiny/README.md"
    assert huggingface_hub.ModelCard.load(card).data.library_name == "ssd_jax"
    assert ssd_jax.load("lab/tiny").generate() == model.generate()

    card.write_text("Credit where it is due.")
    convert.main(["--model=lab/tiny", "--output=copy"])
    assert Path("copy/README.md").read_text() == "Credit where it is due."


@pytest.mark.parametrize("open_model", ["load", "Classifier"])
def test_a_failed_download_says_how_to_use_a_folder(hub, open_model):
    with pytest.raises(ssd_jax.InputError, match="Can't download.*lab/absent --local-dir FOLDER"):
        getattr(ssd_jax, open_model)("lab/absent")


def test_a_mistyped_path_is_not_taken_for_an_id(hub):
    Path("runs").mkdir()
    with pytest.raises(ssd_jax.InputError, match="no model at runs/typo"):
        ssd_jax.load("runs/typo")
    with pytest.raises(ssd_jax.InputError, match="no folder runs/typo"):
        ssd_jax.Classifier("runs/typo")
