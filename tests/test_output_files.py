"""An output replaces no input, no other job's file, and resumes only after its own rows."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ssd_jax import InputError, evaluate, prepare, sample, sweep
from ssd_jax.cli.output import Output, WholeOutput

OUT = Path("out.jsonl")
ROWS = [{"prompt": "a", "text": text} for text in "bcd"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def finish(output, rows=ROWS):
    with output.claimed({}) as done:
        for row in rows[done:]:
            output.write(row)
    return done


def stop_after_two_rows():
    output = Output(OUT, overwrite=False)
    with pytest.raises(KeyboardInterrupt), output.claimed({}):
        output.write(ROWS[0])
        output.write(ROWS[1])
        raise KeyboardInterrupt


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("was_begun", [False, True])
def test_a_job_is_refused_if_another_ended_while_it_loaded(overwrite, was_begun):
    if was_begun:
        stop_after_two_rows()
    second = Output(OUT, overwrite)
    finish(Output(OUT, overwrite))
    with pytest.raises(InputError, match="Another process has changed"):
        finish(second, [{"text": "other"}])
    assert OUT.read_bytes() == lines(ROWS) and os.listdir() == [OUT.name]


def test_scores_do_not_replace_those_that_another_command_wrote_meanwhile():
    first, second = (WholeOutput(Path("s.json"), overwrite=False) for _ in range(2))
    first.write("first")
    with pytest.raises(InputError, match="Another process has changed"):
        second.write("second")
    assert Path("s.json").read_text() == "first"


@pytest.mark.parametrize("written", [0, 1])
def test_a_file_that_is_put_there_during_a_job_is_left_alone(written):
    output = Output(OUT, overwrite=False)
    with pytest.raises(InputError, match="Another process has changed"), output.claimed({}):
        for row in ROWS[:written]:
            output.write(row)
        OUT.write_text("mine\n")
        output.write(ROWS[1])
    assert OUT.read_text() == "mine\n"


@pytest.mark.parametrize(
    "content",
    [
        lines([ROWS[0], {"prompt": "a", "text": "x"}]),
        lines(ROWS[1::-1]),
        lines(ROWS),
        lines(ROWS[2:]).strip(),
        b"one line of notes",
        lines(ROWS[:2]).decode().encode("utf-16"),
    ],
)
def test_a_file_copied_over_an_unfinished_one_is_refused_and_kept(content):
    stop_after_two_rows()
    OUT.write_bytes(content)
    with pytest.raises(InputError, match="is not what its unfinished job wrote"):
        finish(Output(OUT, overwrite=False))
    assert OUT.read_bytes() == content
    finish(Output(OUT, overwrite=True))
    assert OUT.read_bytes() == lines(ROWS)


def test_a_job_resumes_wherever_its_file_was_cut():
    whole = lines(ROWS[:2])
    for size in range(len(whole) + 1):
        stop_after_two_rows()
        os.truncate(OUT, size)
        assert finish(Output(OUT, overwrite=False)) == whole[:size].count(b"\n")
        assert OUT.read_bytes() == lines(ROWS) and os.listdir() == [OUT.name]
        OUT.unlink()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "command, flags",
    [
        (sample, "--prompts in/a.jsonl"),
        (sample, "--edits in/a.jsonl"),
        (evaluate, "--samples in/a.jsonl"),
        (evaluate, "--samples b.txt --human in/a.jsonl"),
        (evaluate, "--samples b.txt --references in/*.jsonl"),
        (evaluate, "--samples b.txt --training_set in"),
        (evaluate, "--model demo --data in"),
        (prepare, "prompts --model demo --data in"),
    ],
)
def test_an_input_is_never_the_output(command, flags, link):
    Path("in").mkdir()
    (given := Path("in/a.jsonl")).write_bytes(lines(ROWS))
    if link:
        link(given, OUT)
    with pytest.raises(InputError, match="which is an input"):
        command.main([*flags.split(), f"--output={OUT if link else given}", "--overwrite"])
    assert given.read_bytes() == lines(ROWS)


def test_prepare_replaces_neither_the_text_to_parse_nor_a_runs_corpus():
    Path("a.trees").write_text("a b")
    with pytest.raises(InputError, match="which is an input"):
        prepare.main(["labels", "--data=a.trees", "--output=a.trees", "--overwrite"])
    shutil.copytree(Path(__file__).parent / "stored/v4/run", "run")
    record = json.loads(Path("run/run.json").read_text())
    record["config"]["data"]["path"] = str(OUT)
    Path("run/run.json").write_text(json.dumps(record))
    OUT.write_bytes(lines(ROWS))
    with pytest.raises(InputError, match="which is an input"):
        prepare.main(["prompts", "--model=run", f"--output={OUT}", "--overwrite"])


def test_a_models_own_files_are_inputs_and_its_scores_are_not(tiny_judge):
    shutil.copytree(tiny_judge, "model")
    Path("a.txt").write_text("a b c")
    flags = ["--model=model", "--data=a.txt", "--overwrite"]
    with pytest.raises(InputError, match="which is an input"):
        evaluate.main([*flags, "--output=model/config.json"])
    Path("model/scores.json").write_text("old")
    evaluate.main([*flags, "--output=model/scores.json"])
    assert "results" in json.loads(Path("model/scores.json").read_text())


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--prompts link.jsonl --output in", "which is an input"),
        ("--training_set in --output in/sweep", "inside --training_set"),
    ],
)
def test_a_sweep_keeps_apart_from_its_inputs(flags, cause):
    Path("in").mkdir()
    Path("in/a.jsonl").write_bytes(lines(ROWS))
    os.symlink("in/a.jsonl", "link.jsonl")
    with pytest.raises(InputError, match=cause):
        sweep.main(flags.split())
    assert os.listdir("in") == ["a.jsonl"]
