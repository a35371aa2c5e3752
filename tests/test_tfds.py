import importlib.util
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import column, run_config
from pyarrow import parquet

import ssd_jax
from ssd_jax.config.sections import DataConfig
from ssd_jax.data.sources import Corpus, read_held_out
from ssd_jax.data.toy import toy_corpus

pytestmark = pytest.mark.usefixtures("shared_shapes")
CORPUS = toy_corpus(200)


class SsdJaxStories(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"text": tfds.features.Text(), "number": tfds.features.Scalar(np.int64)}
        features["about"] = {"title": tfds.features.Text()}
        features = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples(CORPUS), "test": self._generate_examples(["Café"])}

    def _generate_examples(self, texts):
        for number, text in enumerate(texts):
            yield number, {"text": text, "number": number, "about": {"title": f"No. {number}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    builder = SsdJaxStories(data_dir=tmp_path_factory.mktemp("built"), file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return str(builder.data_dir)


def read(name, **settings):
    return list(Corpus(DataConfig(tfds=name, **settings)))


def test_a_dataset_trains_as_its_text_does_with_no_tensorflow(folder, finished_run, tmp_path):
    ssd_jax.fit(run_config(data={"tfds": folder, "toy_documents": 0}), tmp_path)
    assert column(tmp_path, "loss") == column(finished_run, "loss")
    assert "tensorflow" not in sys.modules


def test_a_name_is_built_on_first_use_and_a_split_may_be_sliced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    assert read("ssd_jax_stories", split="train[5:8]+test") == [*CORPUS[5:8], "Café"]
    assert (tmp_path / "ssd_jax_stories/1.0.0").is_dir() and not capsys.readouterr().out
    assert read("ssd_jax_stories:1.0.0") == CORPUS


def test_pairs_and_a_held_out_split(folder):
    config = DataConfig(tfds=folder, prompt_column="about.title", validation_split="test")
    assert list(Corpus(config))[3] == ("No. 3", CORPUS[3])
    assert read_held_out(config) == [("No. 0", "Café")]


def test_a_name_is_built_as_parquet_where_array_record_is_lacking(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "array_record", None)  # as on macOS
    assert read("ssd_jax_stories", split="train[5:8]+test") == [*CORPUS[5:8], "Café"]
    assert list(tmp_path.glob("ssd_jax_stories/1.0.0/*.parquet-*"))
    assert read("ssd_jax_stories", split="train[90%:]") == CORPUS[180:]
    assert read("ssd_jax_stories") == CORPUS
    with pytest.raises(ssd_jax.InputError, match="stored as array_record, .*built again"):
        read(folder)
    (shard,) = tmp_path.glob("ssd_jax_stories/1.0.0/*train.parquet-*")
    parquet.write_table(parquet.read_table(shard)[:100], shard)
    with pytest.raises(ssd_jax.InputError, match="has 100 of its 200 examples"):
        read("ssd_jax_stories")


def test_a_held_out_split_may_not_overlap_the_training_split(folder):
    apart = DataConfig(tfds=folder, split="train[:90%]", validation_split="train[90%:]")
    assert read_held_out(apart) == CORPUS[180:]
    for split in ("train", "train[:181]", "test+train[199:]"):
        with pytest.raises(ssd_jax.InputError, match="overlaps data.split"):
            read_held_out(DataConfig(tfds=folder, split=split, validation_split="train[90%:]"))


def test_a_prompt_of_several_features_and_a_number_as_its_answer(folder):
    pairs = read(folder, prompt_column="about.title,text", column="number")
    assert pairs[3] == (f"No. 3\n\n{CORPUS[3]}", "3")


def test_a_rebuilt_dataset_has_another_stamp(folder):
    corpus = Corpus(DataConfig(tfds=folder))
    before = corpus.stamp()
    corpus.files[-1].write_bytes(corpus.files[-1].read_bytes())
    assert corpus.stamp() != before


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"column": "body"}, "no column 'body'. It has: .*'text'"),
        ({"column": "number"}, "'number' is not text"),
        ({"split": "dev"}, "split 'dev'.*'train'"),
    ],
)
def test_mistakes_name_the_cause(folder, settings, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        read(folder, **settings)


def test_a_dataset_that_is_not_there(tmp_path):
    for name in ("no_such_stories", str(tmp_path)):
        with pytest.raises(ssd_jax.InputError, match="Can't open the TFDS dataset"):
            read(name)


def test_the_papers_corpus_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ssd_jax.InputError, match="openwebtext needs the `datasets` extra"):
        read(ssd_jax.load_config("ssdlm_paper").data.tfds)
