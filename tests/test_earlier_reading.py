"""A run that release 0.2.0 began must find the text that it had. That release gave these lists."""

import lzma
import shutil

import pytest
from helpers import CASES

from ssd_jax.config.sections import DataConfig
from ssd_jax.data.sources import Corpus, read_documents

FILES = {
    "README.md": "# About",
    "a.txt": "    indented\n<|endoftext|>\nsecond\nthird",
    "b.txt": "name : Aromi||Aromi is open.",
    "dev.txt": "held out",
}
THEIRS = ["# About", "indented", "<|endoftext|>", "second", "third", "Aromi is open.", "held out"]


@pytest.fixture
def settings(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "link.txt").symlink_to("b.txt")
    (tmp_path / "more.txt.xz").write_bytes(lzma.compress(b"compressed"))
    return {"path": str(tmp_path), "validation_path": str(tmp_path / "dev.txt")}


def test_an_earlier_run_has_its_text_even_from_inside_its_corpus(settings, tmp_path, caplog):
    shutil.copytree(CASES.parent / "stored/v2/run", tmp_path / "run")
    assert read_documents(DataConfig(**settings, reader_version=1)) == [*THEIRS, "Aromi is open."]
    assert "has trained on" in caplog.text
    ours = ["    indented", "second\nthird", FILES["b.txt"], "compressed"]
    assert read_documents(DataConfig(**settings)) == ours


def test_a_cache_of_the_earlier_reading_is_not_current_for_a_new_run():
    configs = (DataConfig(path=str(CASES / "stories.txt"), reader_version=n) for n in (1, 2))
    assert len({Corpus(each).stamp() for each in configs}) == 2
