"""The command that compares the families, and the references of a sweep."""

import json

import numpy as np
import pytest
import sacrebleu
from helpers import files_of, read_rows

import ssd_jax
from ssd_jax import InputError, compare, sweep
from ssd_jax.cli import compare as command
from ssd_jax.data.passages import passages_of
from ssd_jax.data.toy import toy_corpus
from ssd_jax.data.words import split_words
from ssd_jax.families.baselines import BASELINES, Line


def test_passages_keep_every_word_in_order_and_fit():
    rng = np.random.default_rng(0)
    for _ in range(50):
        document = " ".join(rng.choice(["a", "fox", "ran.", "it's", '"no!"', "b,\n"], 60))
        passages = list(passages_of(document, 9))
        assert " ".join(passages).split() == document.split()
        assert max(len(split_words(each)) for each in passages) <= 9
    assert list(passages_of("A fox ran. It hid. It slept.", 7)) == [
        "A fox ran. It hid.",
        "It slept.",
    ]


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(toy_corpus(300)))
    (tmp_path / "tiny.py").write_text(
        "import ssd_jax\n"
        "def get_config():\n"
        " config = ssd_jax.default_config()\n"
        " config.model.update(layers=1, width=16, heads=2, mlp_width=16, max_length=16)\n"
        " config.optimizer.name = 'adamw'\n"
        " return config\n"
    )
    given = {"data": "corpus.txt", "config": "tiny.py", "output": "out"}
    named = [f"--{name}={tmp_path / x}" for name, x in given.items()]
    return [*named, "--minutes=0.01", "--judge=none", "--num_samples=2", "--draws=4"]


def test_it_scores_each_family_on_text_that_none_trained_on(flags, tmp_path, monkeypatch):
    """Two families stand for the four, each of which takes long to compile."""
    few = {"masked": [Line("masked", {}, (2,))], "autoregressive": BASELINES["autoregressive"]}
    monkeypatch.setattr(command, "BASELINES", few)
    compare.main(flags)
    out = tmp_path / "out"
    training, held_out = (
        {row["text"] for row in read_rows(out / f"{name}.jsonl")}
        for name in ("training", "held_out")
    )
    assert held_out and not held_out & training
    results = json.loads((out / "likelihood.json").read_text())["results"]
    assert [x["scored_by"] for x in results.values()] == [
        "the variational bound",
        "next-token prediction",
    ]
    lm = ssd_jax.load(out / "autoregressive")
    tokens = sum(len(lm.encode(text)) for text in held_out)  # each text's own, and its end
    bits = lm.loss(sorted(held_out)) * tokens / np.log(2) / sum(map(len, held_out))
    found = results["autoregressive"]["scores"]["bits_per_byte"]["value"]
    assert found == pytest.approx(float(bits), rel=1e-4)
    assert results["masked"]["scores"]["bits_per_byte_error"]["value"] > 0
    assert "masked steps=2" in (out / "samples/table.md").read_text()


def test_it_leaves_a_folder_of_other_files_alone(flags, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/training.jsonl").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(InputError, match="holds other files"):
        compare.main(flags)
    assert {x: y for x, y in files_of(tmp_path).items() if x.suffix != ".pyc"} == before


@pytest.mark.usefixtures("shared_shapes")
def test_a_sweep_scores_against_references(tiny_judge, tmp_path):
    prompts, references = ["a b", "c"], ["d e f g h i j", "k l m n o p q"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    (tmp_path / "references.txt").write_text("\n".join(references))
    flags = [f"--{name}={tmp_path}/{name}.txt" for name in ("prompts", "references")]
    flags += [
        f"--model={tiny_judge}",
        f"--output={tmp_path}/out",
        "--judge=none",
        "--num_samples=2",
    ]
    sweep.main(flags)
    texts = [row["text"].strip() for row in read_rows(tmp_path / "out/points/1.jsonl")]
    scores = json.loads((tmp_path / "out/scores.json").read_text())["results"]["samples"]["scores"]
    expected = sacrebleu.corpus_chrf(texts, [np.repeat(references, 2).tolist()]).score
    assert scores["chrf"]["value"] == pytest.approx(expected) and expected > 0
