"""Files as other tools write them: each is read whole, or refused by its cause."""

import csv
import json
import lzma
import random
import re
import shutil

import pandas
import pyarrow
import pytest
from helpers import CASES, read_rows

from ssd_jax import InputError, evaluate, prepare, sample
from ssd_jax.cli import prepare_prompts
from ssd_jax.cli.output import Output
from ssd_jax.config.sections import DataConfig, check_config
from ssd_jax.data import labels
from ssd_jax.data.files import Reading, read_records
from ssd_jax.data.preparation import tokenize
from ssd_jax.data.prompts import read_prompts
from ssd_jax.data.sources import read_documents
from ssd_jax.evaluation import report
from ssd_jax.evaluation.entries import read_entries
from ssd_jax.storage.run import RunDirectory
from ssd_jax.utils.text import printable

pytestmark = pytest.mark.usefixtures("shared_shapes")


def read(path, **settings):
    return read_documents(DataConfig(path=str(path), **settings))


def prepared(path, *flags, config="quickstart"):
    fixed = [f"--config={config}", "--config.data.validation_fraction=0"]
    prepare.main([*fixed, f"--config.data.path={path}", *flags])


def written(path, content):
    path.write_text(content, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "name, texts",
    [
        ("array.json", ["The kettle boiled.", "The tea went cold."]),
        ("lists.json", ["The bus was late. We walked.", "It snowed. School closed."]),
        ("double_bar.txt", (CASES / "double_bar.txt").read_text().splitlines()),
        (
            "stories.txt",
            [
                "A fox found a red boot.\nShe wore it all day.",
                "A duck lost his hat.\nThe wind brought it back.\nHe was glad.",
            ],
        ),
        (
            "quotes_unquoted.tsv",
            ['"Not today," the clerk answered.', 'The pipe is 3" wide.', "Prices rose again."],
        ),
    ],
)
def test_ordinary_files_give_documents_and_prompts(name, texts, capsys):
    assert read(CASES / name) == [each.text for each in read_prompts(CASES / name)] == texts
    prepared(CASES / name)
    assert f"in {len(texts)} documents" in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    [
        '["a", "b"]',
        '"a"\n"b"',
        '{"text": ["a", "b"], "id": [1, 2]}',
        '{"text": {"0": "a", "1": "b"}}',
        '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}',
        '[{"text": "a"},\n{"Text": "b"}]',
        '\n{"text": "a"}\n{"text": "b"}',
    ],
)
def test_each_form_of_json_alone_in_a_folder_or_beside_other_text(tmp_path, content):
    written(tmp_path / "README.md", "# About")
    assert read(written(tmp_path / "a.json", content)) == read(tmp_path) == ["a", "b"]
    (tmp_path / "README.md").unlink()
    written(tmp_path / "b.txt", "c")
    assert read(tmp_path) == ["c"]


def test_nested_texts(tmp_path):
    first, second = read_prompts(CASES / "nested_prompts.jsonl")
    assert (first.text, second.text, second.other_fields) == ("The Mill is", "Cotto is", {"id": 2})
    row = {"prompt": {"text": "A", "toxicity": 0.5}, "text": " b", "pair": {"en": "c", "de": "d"}}
    path = written(tmp_path / "a.jsonl", json.dumps(row))
    assert read_prompts(path)[0].other_fields["prompt.toxicity"] == 0.5
    assert read_entries(path)[0].prompt == "A" and read(path, column="pair.de") == ["d"]


def test_labelled_files_in_other_forms():
    texts = list(labels.read_attributes(CASES / "double_bar.txt", "ref", "mr"))
    assert [(x.parse.words[0], x.attributes) for x in texts] == [
        ("Aromi", {"name": "Aromi", "food": "Italian"}),
        ("Zizzi", {"name": "Zizzi", "area": "riverside"}),
    ]
    (tree,) = labels.read_parses(CASES / "commented_trees.txt", needs_spans=True)
    assert tree.parse.words == ["The", "pub", "is", "cheap", "."]


def test_quotes_that_may_merge_rows_need_the_setting():
    path = CASES / "quotes_merge.tsv"
    with pytest.raises(InputError, match="line 2 opens a double quote .* data.quoting"):
        prepared(path)
    assert [len(read(path, quoting=quoting)) for quoting in ("none", "csv")] == [4, 2]


@pytest.mark.parametrize(
    "rows",
    [
        '1\t"Go\n2\tHe wrote "" here\n3\tshe said"\n4\tok',
        '1\t"Go\nshort\n3\tshe said"\n4\tok',
        '1\t"Go."\n',
        '1\t"Go, then."\n',
    ],
)
def test_quotes_that_may_be_text_need_the_setting(tmp_path, rows):
    with pytest.raises(InputError, match="line 2 opens a double quote .* data.quoting"):
        read(written(tmp_path / "a.tsv", "id\ttext\n" + rows))


def test_attributes_are_read_only_when_asked_for(tmp_path):
    question = written(tmp_path / "a.txt", line := "Question: is it A || B?")
    assert read(question) == [each.text for each in read_prompts(question)] == [line]
    path = CASES / "double_bar.txt"
    texts = ["Aromi serves Italian food .", "Zizzi is by the river ."]
    prompts = ["name[Aromi], food[Italian]", "name[Zizzi], area[riverside]"]
    assert read(path, format="attributes") == texts
    assert read(path, prompt_column="mr") == list(zip(prompts, texts, strict=True))
    assert [each.text for each in read_prompts(path, column="mr")] == prompts
    with pytest.raises(InputError, match="line 1 isn't of the form"):
        read(CASES / "stories.txt", format="attributes")


@pytest.mark.parametrize(
    "unit, documents",
    [
        ("line", ["a\n\nb <|endoftext|> c", "  d"]),
        ("file", ["a\n\nb <|endoftext|> c", "  d"]),
        ("paragraph", ["a", "b <|endoftext|> c", "  d"]),
    ],
)
def test_a_line_of_an_end_marker_parts_documents(tmp_path, unit, documents):
    lines = ["<|endoftext|>", "a", "", "b <|endoftext|> c", " <|endoftext|> ", "", "<|endoftext|>"]
    (tmp_path / "a.txt").write_bytes("\r\n".join([*lines, "", "  d"]).encode())
    assert read(tmp_path, text_unit=unit) == documents


def test_a_shard_in_zstandard_or_xz(tmp_path):
    content = pyarrow.input_stream(CASES / "shard.jsonl.zst").read()
    (tmp_path / "shard.jsonl.xz").write_bytes(lzma.compress(content))
    texts = [json.loads(line)["text"] for line in content.splitlines()]
    assert read(CASES / "shard.jsonl.zst") == read(tmp_path) == texts and len(texts) == 2


@pytest.mark.parametrize(
    "content, ending",
    [
        ((CASES / "rows.txt").read_text(), "jsonl"),
        ((CASES / "array.json").read_text(), "json"),
        ('{ "text": "a" }\n{ "text": "b" }', "jsonl"),
        ("Unnamed: 0|text\n1|a\n", "csv"),
        ("id\ttext\n1\tOne, two.\n2\tThree.\n", "tsv"),
        ('id,text\n1,"One, two."\n2,Three.\n', "csv"),
    ],
)
def test_another_format_in_a_txt_is_read_only_as_the_user_says(tmp_path, content, ending):
    path = written(tmp_path / "a.txt", content)
    for command in (prepared, lambda path: sample.main([f"--prompts={path}"])):
        with pytest.raises(InputError, match=f"looks like .* data.format .* to {ending}.* to text"):
            command(path)
    assert read(path, format="text") == [re.sub("^ (?! )", "", x) for x in content.splitlines()]
    assert read(path, format=ending) == read(written(tmp_path / f"a.{ending}", content))
    evaluate.main([f"--samples={path}", "--judge=none", f"--format={ending}"])


@pytest.mark.parametrize(
    "content",
    [
        "Yes, it is.\nNo, it isn't.\n",
        "\tindented\n\tlines\n",
        '"Go," he said.\n[1] A note.\n',
        "a||b",
        "der hund\tthe dog\ndie tür\tthe door",
        "However,\nMeanwhile,\nYesterday,",
        "床前明月光,疑是地上霜\n举头望明月,低头思故乡",
    ],
)
def test_prose_is_not_taken_for_another_format(tmp_path, content):
    assert read(written(tmp_path / "a.txt", content)) == content.splitlines()


def test_a_setting_that_acts_on_no_file_is_refused():
    with pytest.raises(InputError, match="The format text is for files such as .txt"):
        read(CASES / "array.json", format="text")
    with pytest.raises(InputError, match="The quoting none is for CSV and TSV"):
        sample.main(["--quoting=none"])


def test_a_table_written_by_csv_or_pandas_reads_back_whole(tmp_path):
    rng = random.Random(0)
    pieces = [
        "a",
        "b c",
        "é",
        "字",
        '"',
        '""',
        ",",
        ";",
        "\t",
        "\n",
        " ",
        "'",
        "\\",
        "\u2028",
        "NA",
    ]
    for number in range(400):
        header = rng.sample(["id", "text", "note"], 3)[: rng.randint(1, 3)]
        cells = ("".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(99))
        rows = [[next(cells) + "x" + next(cells) for _ in header] for _ in range(rng.randint(1, 4))]
        delimiter, quoting = rng.choice(",;\t"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
        if len(header) == 1 and delimiter == ";":
            continue  # nothing in such a file shows its delimiter
        if number % 2:
            table = pandas.DataFrame(rows, columns=header)
            table.to_csv(path, sep=delimiter, quoting=quoting, index=False, encoding="utf-8-sig")
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        try:
            records = list(read_records(path, header[:1]))
        except InputError as error:
            assert "may be text, or may enclose a cell" in str(error) and delimiter == "\t"
            records = read_records(path, header[:1], Reading(quoting="csv"))
        assert [[x.text, *x.other_fields.values()] for x in records] == rows


def test_a_tsv_with_no_quoting_is_never_misread_in_silence(tmp_path):
    rng, path = random.Random(0), tmp_path / "a.tsv"
    for _ in range(300):
        words = ['"Go', 'on"', '3"', "a", "b", "c"]
        texts = [" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(4)]
        path.write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
        try:
            assert read(path) == texts
        except InputError as error:
            assert "data.quoting" in str(error) and any(x[0] == '"' for x in texts)
            assert read(path, quoting="none") == texts


@pytest.mark.parametrize(
    "content, message",
    [
        ((CASES / "surrogate.jsonl").read_text(), "line 2: 'text' holds half of a surrogate"),
        ('{"text": "a"}\n' + "[" * 5000 + "]" * 5000, "line 2 is nested"),
        ('{"text": "a"}\n' + "[" * 500 + "]" * 500, "line 2 is nested"),
        ('{"text": "a"}\n{"text": "b", "n": ' + "9" * 5000 + "}", "line 2 has a number"),
        ((CASES / "array.json").read_text(), "ends in .json"),
    ],
    ids=range(5),
)
def test_odd_json_names_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        prepared(written(tmp_path / "a.jsonl", content))


def test_an_empty_gold_text_names_its_line():
    with pytest.raises(InputError, match="line 2: the gold text is empty"):
        evaluate.main([f"--samples={CASES / 'empty_gold.jsonl'}", "--judge=none"])


def test_an_unfinished_job_is_not_scored(tmp_path):
    output = Output(path := tmp_path / "a.jsonl", overwrite=False)
    with pytest.raises(KeyboardInterrupt), output.claimed({}):
        for _ in range(3):
            output.write({"text": "a"})
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="unfinished, and has 3 rows"):
        evaluate.main([f"--samples={path}", "--judge=none"])
    assert len(read_entries(shutil.copy(path, tmp_path / "copy.jsonl"))) == 3


def test_a_corpus_of_unknown_words_gets_a_warning_each_time(tmp_path, caplog):
    lines = (f"order{n} item{n} bin{n} shipped\n" for n in range(300))
    path = written(tmp_path / "a.txt", "".join(lines))
    for _ in range(2):
        caplog.clear()
        prepared(path, config="e2e_diffusion_lm")
        assert "75% of the corpus's tokens" in caplog.text and "tokenizer.min_count" in caplog.text
    caplog.clear()
    prepared(path, "--config.tokenizer.min_count=1", config="e2e_diffusion_lm")
    assert "unknown" not in caplog.text


def test_prompts_that_do_not_fit_the_disk_leave_nothing_in_the_way(tmp_path):
    resource, output = pytest.importorskip("resource"), tmp_path / "out" / "prompts.jsonl"
    data = written(tmp_path / "a.txt", "".join(f"The pub is number {n}.\n" for n in range(300)))
    command = ["prompts", "--model=demo", f"--data={data}", "--prompt_tokens=2"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(InputError, match="Can't write .*prompts.jsonl"):
            prepare.main([*command, f"--output={output}"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(output.parent.iterdir())
    prepare.main([*command, f"--output={output}"])
    assert len(read_rows(output)) == 300


def test_a_runs_own_prompts_come_from_what_it_held_out(tmp_path):
    """Each line has a copy with other spaces, which the split must treat as training did."""
    lines = [f"The pub is{gap}number {n}." for n in range(60) for gap in (" ", "  ")]
    path = written(tmp_path / "a.txt", "\n".join(lines))
    config = check_config({"data": {"path": str(path), "validation_fraction": 0.2}})
    cache = tokenize(config)
    (run := tmp_path / "run").mkdir()
    RunDirectory(run).write_record(config, cache.contents.fingerprint)
    args = prepare_prompts._parser().parse_args([f"--model={run}", f"--output={run}/a.jsonl"])
    held_out = prepare_prompts._documents(args, cache.tokenizer)
    trained_on = cache.tokenizer.decode(cache.training().tokens)
    assert set(held_out) == {line for line in lines if line not in trained_on} and held_out


def test_a_name_that_begins_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "~draft.txt", "A line.")
    assert read("~draft.txt") == ["A line."]


def test_a_home_that_is_not_a_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(written(tmp_path / "home", "")))
    with pytest.raises(InputError, match="the token cache .* data.cache"):
        prepared(CASES / "array.json")


def test_an_output_is_strict_json(tmp_path, tiny_judge):
    prompts = written(tmp_path / "a.jsonl", '{"prompt": "a", "score": NaN, "all": [1e999, 2]}')
    sample.main([f"--model={tiny_judge}", f"--prompts={prompts}", f"--output={tmp_path}/b.jsonl"])
    (row,) = read_rows(tmp_path / "b.jsonl")
    assert (row["score"], row["all"]) == (None, [None, 2])


def test_users_text_stays_text():
    assert printable("a\u202eb\u2066") == r"a\u202eb\u2066"
    column = {"counts": {"samples": 1}, "scores": {}, "not_computed": {}}
    assert r"\<b\>\*x\*\_a_b\|.jsonl" in report.table({"<b>*x*_a_b|.jsonl": column})
