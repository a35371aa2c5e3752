"""References in aligned text files and in lists, and the column that holds the samples."""

import json
from pathlib import Path

import pytest
import sacrebleu

from ssd_jax import InputError, evaluate
from ssd_jax.evaluation.entries import read_entries

CASES = Path(__file__).parent / "cases"
TEXTS = ["the soup was warm and good", "the staff were kind to us", "we will be back next week"]
FIRST = ["the soup was hot and good", "the staff were kind to all", "we will be back next year"]


@pytest.fixture
def bleu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def score(samples, *flags):
        flags = "--judge=none", "--output=s.json", "--overwrite", *map(str, flags)
        evaluate.main([f"--samples={samples}", *flags])
        column = json.loads(Path("s.json").read_text())["results"][str(samples)]
        return pytest.approx(column["scores"]["bleu"]["value"], abs=0.005)

    return score


def written(name, lines, end="\n"):
    text = "".join((x if isinstance(x, str) else json.dumps(x)) + end for x in lines)
    Path(name).write_bytes(text.encode())
    return name


def test_aligned_references_as_files_or_as_a_glob(bleu):
    samples, files = CASES / "aligned/output.txt", sorted(CASES.glob("aligned/reference*"))
    assert bleu(samples, "--references", *files) == 89.50
    assert bleu(samples, "--references", CASES / "aligned/reference*.txt") == 89.50
    with pytest.raises(InputError, match="output.txt is among both"):
        bleu(samples, "--references", CASES / "aligned")


def test_a_stray_carriage_return_ends_no_line(bleu):
    texts = [TEXTS[0].replace(" ", "\r", 1), *TEXTS[1:]]
    first = [*FIRST[:2], FIRST[2].replace(" ", "\r", 1)]
    found = bleu(written("out.txt", texts), "--references", written("r.txt", first))
    assert found == sacrebleu.corpus_bleu(TEXTS, [FIRST]).score


def test_a_list_of_references_for_each_prompt(bleu):
    flags = f"--references={CASES}/listed_references.jsonl", "--prompt_column=concepts"
    assert bleu(CASES / "listed_samples.jsonl", *flags, "--column=targets") == 64.18


@pytest.mark.parametrize("blank", range(3))
@pytest.mark.parametrize("empty", ["", "<|endoftext|>"])
def test_a_blank_line_keeps_its_place(bleu, blank, empty):
    texts, second = TEXTS.copy(), [None, "the staff were kind to us .", None]
    texts[blank] = ""
    expected = sacrebleu.corpus_bleu(texts, [FIRST, second]).score
    texts[blank] = empty
    files = written("r0.txt", [*FIRST, ""]), written("r1", [x or "" for x in second], "\r\n")
    assert bleu(written("out.txt", [*texts, "", ""]), "--references", *files) == expected


@pytest.mark.parametrize(
    "texts, first, second, cause",
    [
        (TEXTS[:2], FIRST, FIRST, "2 samples, and 3 lines of references"),
        (["", *TEXTS], FIRST, FIRST, "4 samples, and 3 lines of references"),
        (TEXTS, FIRST, FIRST[:2], "r1.txt has 2 lines, and r0.txt has 3"),
        (TEXTS, ["a", "", "c"], ["a", " ", "c"], "Line 2 is blank in every file"),
    ],
)
def test_files_that_do_not_line_up_are_refused(bleu, texts, first, second, cause):
    files = written("r0.txt", first), written("r1.txt", second)
    with pytest.raises(InputError, match=cause):
        bleu(written("out.txt", texts), "--references", *files)


def test_a_reference_that_a_row_carries_along_is_never_taken_for_its_sample(bleu):
    rows = [{"q": str(n), "ref": gold} for n, gold in enumerate(FIRST)]
    samples = [row | {"text": x, "mine": row["ref"]} for row, x in zip(rows, TEXTS, strict=True)]
    written("out.jsonl", samples)
    flags = "--references", written("r.jsonl", rows), "--prompt_column=q", "--column=ref"
    assert bleu("out.jsonl", *flags) == sacrebleu.corpus_bleu(TEXTS, [FIRST]).score
    assert bleu("out.jsonl", *flags, "--sample_column=mine") == 100
    assert bleu("out.jsonl", "--gold_column=ref", "--column=mine") == 100
    with pytest.raises(InputError, match="no column 'min'"):
        bleu("out.jsonl", "--gold_column=ref", "--column=min")


def test_a_list_spelled_out_in_a_table_is_refused(bleu):
    written("a.csv", ["prompt,text,refs", "p,a b,\"['a b', 'c']\""])
    for flags in (["--gold_column=refs"], ["--references=a.csv", "--column=refs"]):
        with pytest.raises(InputError, match="a list of references in each cell"):
            bleu("a.csv", *flags)


def test_a_number_is_gold_as_the_file_spells_it(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a", "gold": 0}\n{"text": "b", "gold": 1.50}')
    assert [x.gold for x in read_entries(path)] == [("0",), ("1.50",)]
