"""Which files of a folder or a glob are the corpus."""

import gzip
import json
import logging
import os
import shutil

import pytest
from helpers import CASES, column, run_config

import ssd_jax
from ssd_jax.config.sections import DataConfig
from ssd_jax.data.sources import Corpus, read_documents, read_held_out
from ssd_jax.data.toy import toy_corpus

STORED = CASES.parent / "stored/v2"


def read(path, **settings):
    return read_documents(DataConfig(path=str(path), **settings))


def write(folder, *names):
    """Each file's text is its name."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(name)


def test_a_dataset_from_the_hub_is_read_without_its_card(caplog):
    caplog.set_level(logging.INFO, "ssd_jax")
    texts = ["Fog lay on the lake.", "Hail fell at dawn.", "The wind turned east."]
    for pattern in ("", "*", "**", "**/*"):
        caplog.clear()
        assert read(CASES / "dataset_folder" / pattern) == texts
        assert "00000-of" in caplog.text and "00001-of" in caplog.text
        assert "README" not in caplog.text


def test_cards_and_licences_are_read_only_if_named(tmp_path):
    write(tmp_path, "Readme.txt", "README_zh.md", "a/readme.md", "LICENSE", "LICENSE-MIT.txt")
    write(tmp_path, "licence.txt", "LICENSES/MIT.txt", "dataset_card.md", "dataset_info.json")
    write(tmp_path, "README.md.gz", "DATASHEET.md", "CONTRIBUTING.md", "COPYRIGHT.txt")
    with pytest.raises(ssd_jax.InputError, match="other than a card"):
        read(tmp_path)
    write(tmp_path, *(texts := ["license_plates.txt", "notice/a.txt", "notices.md"]))
    assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path / "**/*") == texts
    assert read(tmp_path / "Readme.txt") == ["Readme.txt"]


def test_runs_caches_and_exports_are_not_corpus(tmp_path):
    for name in ("run", "tokens", "export"):
        shutil.copytree(STORED / name, tmp_path / "runs" / name)
    shutil.copytree(STORED / "run", tmp_path, dirs_exist_ok=True)
    write(tmp_path, "sweep/table.md", "sweep/points/1.jsonl")
    (tmp_path / "sweep/sweep.json").write_text('{"the prompts or weights": []}')
    (tmp_path / "words").mkdir()
    (tmp_path / "words/run.json").write_text(json.dumps(["To move fast."]))
    assert read(tmp_path) == read(tmp_path / "**/*.json*") == ["To move fast."]


@pytest.mark.usefixtures("shared_shapes")
def test_a_run_inside_its_corpus_resumes(tmp_path, finished_run):
    (tmp_path / "a.txt").write_text("\n".join(toy_corpus(200)))
    config = run_config(data={"path": str(tmp_path), "toy_documents": 0})
    ssd_jax.fit(config, run := tmp_path / "runs/a")
    shutil.rmtree(run / "checkpoints" / str(config["train"]["steps"]))
    ssd_jax.fit(config, run)
    assert column(run, "loss") == column(finished_run, "loss")


def test_each_file_is_read_once_however_it_is_linked(tmp_path):
    write(tmp_path, "corpus/a.txt", "shards/b.txt", "beside.txt")
    corpus = tmp_path / "corpus"
    links = {"self": ".", "again": ".", "up": "..", "more": "../shards", "twice": "../shards"}
    for name, target in (links | {"c.txt": "a.txt"}).items():
        (corpus / name).symlink_to(target)
    os.link(corpus / "a.txt", corpus / "d.txt")
    assert read(corpus) == read(corpus / "**/*.txt") == ["corpus/a.txt", "shards/b.txt"]


def test_a_link_to_a_shard_that_is_gone_is_not_passed_over(tmp_path):
    write(tmp_path, "a.txt")
    (tmp_path / "b.txt").symlink_to("gone.txt")
    for pattern in ("", "*.txt"):
        with pytest.raises(ssd_jax.InputError, match="b.txt is a link to nothing"):
            read(tmp_path / pattern)


@pytest.mark.parametrize("held_out", ["corpus/dev/a.txt", "corpus/dev", "corpus/d*/*", "b.txt"])
@pytest.mark.parametrize("make", [os.symlink, os.link, shutil.copy])
def test_the_held_out_set_is_left_out_of_training(tmp_path, held_out, make):
    write(tmp_path, "corpus/train.txt", "corpus/dev/a.txt")
    for name in ("b.txt", "corpus/another.txt"):
        make(tmp_path / "corpus/dev/a.txt", tmp_path / name)
    config = DataConfig(path=str(tmp_path / "corpus"), validation_path=str(tmp_path / held_out))
    assert read_documents(config) == ["corpus/train.txt"]
    assert read_held_out(config) == ["corpus/dev/a.txt"]


@pytest.mark.parametrize("held_out", ["a.txt", "link.txt", "."])
def test_a_held_out_set_that_is_the_whole_corpus_is_refused(tmp_path, held_out):
    write(tmp_path, "a.txt")
    (tmp_path / "link.txt").symlink_to("a.txt")
    with pytest.raises(ssd_jax.InputError, match="Nothing is left to train on"):
        read(tmp_path / "a.txt", validation_path=str(tmp_path / held_out))


def test_held_out_documents_are_left_out_of_any_other_file(tmp_path):
    (held_out := tmp_path / "dev.txt").write_text("a b\nc\n")
    (tmp_path / "dev.txt.gz").write_bytes(gzip.compress(held_out.read_bytes()))
    (tmp_path / "dev.jsonl").write_text('{"text": "c"}')
    config = DataConfig(path=str(tmp_path), validation_path=str(held_out))
    with pytest.raises(ssd_jax.InputError, match="Nothing is left to train on"):
        read_documents(config)
    (tmp_path / "all.txt").write_text("d\na  b\nc\ne\n")
    assert read_documents(config) == ["d", "e"]
    stamp = Corpus(config).stamp()
    held_out.write_text("d\n")
    assert Corpus(config).stamp() != stamp


def test_only_a_whole_pair_is_a_copy_of_a_held_out_one(tmp_path):
    (tmp_path / "a.csv").write_text("q,text\na,b\na,c\nd,b\n")
    (tmp_path / "dev.csv").write_text("q,text\na,b\n")
    pairs = read(tmp_path, prompt_column="q", validation_path=str(tmp_path / "dev.csv"))
    assert pairs == [("a", "c"), ("d", "b")]


def test_a_json_corpus_is_not_passed_over_for_a_small_text_file(tmp_path):
    write(tmp_path, "requirements.txt")
    (tmp_path / "train.json").write_text(json.dumps(toy_corpus(30)))
    with pytest.raises(ssd_jax.InputError, match=r"train\.json may be the corpus"):
        read(tmp_path)


@pytest.mark.parametrize(
    "table, cause",
    [("q,text\n,a\n,b\n", "Every prompt"), ("q,q,text\na,b,c\n", "more than one column")],
)
def test_a_column_of_prompts_that_is_empty_or_ambiguous(tmp_path, table, cause):
    (tmp_path / "pairs.csv").write_text(table)
    with pytest.raises(ssd_jax.InputError, match=cause):
        read(tmp_path, prompt_column="q")
