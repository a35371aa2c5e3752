"""Files of pairs: parallel texts, prompts of several columns, numbers and code."""

import json
import shutil

import pytest
from helpers import CASES

from ssd_jax import InputError, prepare
from ssd_jax.config.sections import check_config
from ssd_jax.data.dataset import read_text_data
from ssd_jax.data.pairs import decode_pair, prompt_context
from ssd_jax.data.prompts import read_prompts
from ssd_jax.data.sources import read_documents, read_held_out

SOURCE, TARGET = CASES / "parallel/train.src", CASES / "parallel/train.tgt"
TRANSLATIONS = [
    ("der hund schläft", "the dog is asleep"),
    ("die tür ist offen", "the door is open"),
    ("es regnet heute", "it is raining today"),
]


def config_of(path, **data):
    data = {name: str(x) for name, x in (data | {"path": path}).items()}
    return check_config({"data": data | {"validation_fraction": 0.0}})


def read(path, **data):
    return read_documents(config_of(path, **data).data)


def test_parallel_files_are_pairs(capsys):
    assert read(TARGET, prompt_path=SOURCE) == TRANSLATIONS
    paths = [f"--config.data.path={TARGET}", f"--config.data.prompt_path={SOURCE}"]
    prepare.main(["--config=quickstart", *paths])
    assert "in 2 documents, and 1 more held out" in capsys.readouterr().out


def test_blank_lines_keep_parallel_files_in_step(tmp_path):
    (tmp_path / "a.de").write_bytes(b"\xef\xbb\xbfeins\r\nzwei\r\n\r\nvier\r\n\r\n\r\n")
    (tmp_path / "a.en").write_text("one\n\nthree\nfour")
    pairs = read(tmp_path / "a.en", prompt_path=tmp_path / "a.de")
    assert pairs == [("eins", "one"), ("", "three"), ("vier", "four")]


@pytest.mark.parametrize("english", [b"one\ntwo\n", b"one\r\r\ntwo\r\r\n", b"one\rtwo\r"])
def test_a_stray_carriage_return_keeps_parallel_files_in_step(tmp_path, english):
    (tmp_path / "a.de").write_bytes(b"eins\rja\nzwei\n")
    (tmp_path / "a.en").write_bytes(english)
    pairs = read(tmp_path / "a.en", prompt_path=tmp_path / "a.de")
    assert pairs == [("eins\rja", "one"), ("zwei", "two")]


@pytest.mark.parametrize("lines", [2, 4])
def test_parallel_files_of_unequal_length_are_refused(tmp_path, lines):
    (tmp_path / "a.txt").write_text("a line\n" * lines)
    with pytest.raises(InputError, match=f"has 3 lines, and .* has {lines}"):
        read(tmp_path / "a.txt", prompt_path=SOURCE)


def test_parallel_shards_with_a_held_out_pair_among_them(tmp_path):
    shutil.copytree(CASES / "parallel", tmp_path, dirs_exist_ok=True)
    (tmp_path / "dev.src").write_text("ja")
    (tmp_path / "dev.tgt").write_text("yes")
    own = {"validation_path": tmp_path / "dev.tgt", "validation_prompt_path": tmp_path / "dev.src"}
    data = config_of(tmp_path / "*.tgt", prompt_path=tmp_path / "*.src", **own).data
    assert read_documents(data) == TRANSLATIONS and read_held_out(data) == [("ja", "yes")]


def test_changed_prompts_are_tokenized_again(tmp_path):
    config = config_of(TARGET, prompt_path=shutil.copy(SOURCE, tmp_path))
    before = read_text_data(config, None, cut=False).fingerprint
    (tmp_path / "train.src").write_text("a\nb\nc\n")
    assert read_text_data(config, None, cut=False).fingerprint != before


@pytest.mark.parametrize(
    "data, message",
    [
        ({"prompt_path": TARGET}, "are both"),
        ({"prompt_path": CASES / "alpaca.json"}, "set data.prompt_column"),
        ({"prompt_path": CASES / "aligned"}, "needs one of data.path"),
        ({"prompt_path": SOURCE, "text_unit": "file"}, "takes no data.text_unit"),
        ({"prompt_path": SOURCE, "validation_path": "a"}, "its data.validation_prompt_path"),
        ({"validation_prompt_path": SOURCE}, "goes with"),
    ],
)
def test_mistakes_with_parallel_files(data, message):
    with pytest.raises(InputError, match=message):
        read(TARGET, **data)


def test_a_prompt_of_several_columns_in_training_and_in_sampling():
    prompts = ["Give the opposite.\n\nnarrow", "Give the opposite.\n\nheavy", "Name a fruit."]
    pairs = read(CASES / "alpaca.json", prompt_column="instruction,input", column="output")
    assert pairs == list(zip(prompts, ["wide", "light", "A plum."], strict=True))
    records = read_prompts(CASES / "alpaca.json", column="instruction, input")
    assert [each.text for each in records] == prompts


def test_a_later_column_may_be_absent_from_some_rows_but_not_from_all(tmp_path):
    rows = [{"q": "a"}, {"q": "b", "more": None}, {"q": "c", "more": "d"}, {"q": "e"}]
    (path := tmp_path / "a.json").write_text(json.dumps([x | {"text": "t"} for x in rows]))
    assert [x.prompt for x in read(path, prompt_column="q,more")] == ["a", "b", "c\n\nd", "e"]
    for columns, lacking in (("q,mroe", "mroe"), ("more,q", "more")):
        with pytest.raises(InputError, match=f"entry 1 has no column '{lacking}'"):
            read(path, prompt_column=columns)


def test_a_column_whose_name_has_a_comma(tmp_path):
    (path := tmp_path / "a.csv").write_text('"city, country",city,text\n"Oslo, Norway",x,Cold.\n')
    assert read(path, prompt_column="city, country") == [("Oslo, Norway", "Cold.")]
    assert read_prompts(path, column="city, country")[0].text == "Oslo, Norway"


def test_numbers_are_answers_as_the_file_spells_them(tmp_path):
    pairs = read(CASES / "number_answers.json", prompt_column="question", column="answer")
    assert pairs == [("What is 6 times 7?", "42"), ("What is 9 less 4?", "5")]
    spellings = ["0", "1.50", "-1e3", "false"]
    (path := tmp_path / "a.jsonl").write_text("\n".join(f'{{"q":7,"text":{x}}}' for x in spellings))
    assert read(path, prompt_column="q") == [("7", x) for x in spellings]
    path.write_text('{"q": "a", "text": NaN}')
    with pytest.raises(InputError, match="must be a string, not NaN"):
        read(path, prompt_column="q")


def test_code_keeps_its_indentation_in_the_tokens():
    config = config_of(CASES / "code_pairs.jsonl", prompt_column="prompt", column="solution")
    data = read_text_data(config, None, cut=False)
    tokens = data.training.tokens.tolist()
    first = tokens[: tokens.index(data.tokenizer.end_id)]
    expected = "def twice(n):", "    m = n * 2\n    return m"
    assert decode_pair(data.tokenizer, first[1:]) == expected
    context = prompt_context(data.tokenizer, "def twice(n):\n")
    assert first[: len(context)] == context
