"""Start, end and padding tokens in samples are never scored."""

import json
from pathlib import Path

import pytest

import ssd_jax
from ssd_jax import evaluate
from ssd_jax.evaluation.markers import Markers

CASES = Path(__file__).parent / "cases"


def scores(tmp_path, samples, *flags):
    evaluate.main([f"--samples={samples}", f"--output={tmp_path}/s.json", "--overwrite", *flags])
    return json.loads((tmp_path / "s.json").read_text())["results"][str(samples)]


@pytest.mark.parametrize(
    "marked, clean",
    [
        ("<|endoftext|>It left.<|endoftext|><|endoftext|>", "It left."),
        ("[CLS] how so ? [SEP] [PAD] [pad]", "how so ?"),
        ("<pad> It left.</s><pad>\n<pad>", "It left."),
        ("<|begin_of_text|>It left.<|eot_id|>", "It left."),
        ("One.</s><s> Two.", "One.\nTwo."),
        ("\n<s>One.</s>\n", "\nOne.\n"),
        ("one [PAD] two", "one two"),
        ("START a pub . END PAD PAD", "a pub ."),
        ("pub . END START a bar", "pub .\na bar"),
        ("<｜begin▁of▁sentence｜>It left.<｜end▁of▁sentence｜>", "It left."),
        ("THE END", "THE END"),
        (" a <b>bold</b> <unk> [MASK] [1] ", " a <b>bold</b> <unk> [MASK] [1] "),
        ("<s></s>", ""),
        ("<s>    return x</s>  ", "    return x"),
    ],
)
def test_what_is_removed(marked, clean):
    assert Markers().removed(marked) == clean


def test_a_continuation_keeps_its_space_and_a_tokenizer_adds_its_own_markers():
    assert Markers().removed("<s> was good</s>", continues=True) == " was good"
    assert Markers(["[INST]", "<unk>", "."]).removed("[INST] a <unk>.") == "a <unk>."


def test_no_metric_sees_a_marker_in_samples_gold_or_human_text(tiny_judge):
    def score(mark):
        texts, gold = map(mark, ["a b c d", "e f g h a", ""]), map(mark, ["a b c", "e f", "g"])
        evaluator = ssd_jax.Evaluator(
            judge=tiny_judge,
            human=[mark("b c d")],
            training_set=[mark("a b c d")],
            classifier=lambda texts: list(map(len, texts)),
        )
        return evaluator.score(list(texts), gold=list(gold), label=7)

    marked = score(lambda text: f"[CLS] {text} </s>" + "<|endoftext|>" * 30)
    assert marked["counts"].pop("with_markers") == 3
    assert marked == score(str) and marked["scores"]["accuracy"]["value"] == pytest.approx(100 / 3)


def test_a_corpus_is_scored_without_its_markers(tiny_judge, tmp_path, capsys):
    def table(text):
        (tmp_path / "a.txt").write_text(text)
        evaluate.main([f"--model={tiny_judge}", f"--data={tmp_path}/a.txt"])
        return capsys.readouterr().out

    assert table("<s> a b c </s></s>") == table("a b c")


def test_diffuseqs_output_has_sacrebleus_score_of_its_words(tmp_path):
    flags = "--column=recover", "--gold_column=reference", "--judge=none"
    found = scores(tmp_path, CASES / "diffuseq_output.json", *flags)
    assert found["scores"]["bleu"]["value"] == pytest.approx(65.52, abs=0.005)


@pytest.mark.torch
def test_distilgpt2_gives_the_perplexity_of_the_text_alone(tmp_path):
    found = scores(tmp_path, CASES / "marked_samples.jsonl", "--judge=distilbert/distilgpt2")
    assert found["scores"]["perplexity"]["value"] == pytest.approx(133.5, abs=0.05)
