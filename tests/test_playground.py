"""The parts of the playground that need no Gradio."""

import importlib.util
import re
import subprocess

import pytest
from helpers import ONE_LAYER, WORDS, python, random_model, tiny_config

import ssd_jax
from ssd_jax import playground
from ssd_jax.playground import views
from ssd_jax.playground.catalog import Catalog
from ssd_jax.playground.form import JOBS, Call, calls_of
from ssd_jax.playground.work import Result, Stopped, Work

EMPTY = {name: "" for names in JOBS.values() for name in names} | {"model": "m", "seed": 0}


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    random_model(tiny_config(ONE_LAYER)).save(folder := tmp_path_factory.mktemp("tiny") / "model")
    return str(folder)


@pytest.mark.parametrize("prompt", ['it\'s "$(echo x)" `a` \\ !! *', "two\nlines ", "好; echo x"])
def test_a_shell_gives_the_command_each_text_as_it_was_typed(prompt):
    (call,) = calls_of(EMPTY | {"job": "Write", "prompt": prompt, "decoder": "verified"})
    script = f'python() {{ printf "%s\\0" "$@"; }}; {call.command}'
    words = subprocess.check_output(["bash", "-c", script], encoding="utf-8").split("\0")[:-1]
    flags = ["--model", "m", "--prompt", prompt, "--verify", "true", "--seed", "0"]
    assert words == ["-m", "ssd_jax.sample", *flags]


def test_a_job_reads_only_its_own_fields_and_steering_has_an_unsteered_twin():
    form = {"job": "Steer", "classifier": "c", "label": "-1", "ban": "pub", "temperature": "0"}
    steered, unsteered = calls_of(EMPTY | form)
    assert unsteered.flags == {"model": "m", "temperature": 0.0, "seed": 0}
    assert steered.flags == unsteered.flags | {"classifier": "c", "label": "-1"}
    assert " --label=-1 " in steered.command


@pytest.mark.parametrize(
    "form, message",
    [
        ({"job": "Other"}, "must be one of Write"),
        ({"model": None}, "Choose a model"),
        ({"job": "Edit", "edit": "a"}, "Choose a classifier"),
        ({"prompt": "a" * 2001}, "may have 2,000 characters"),
        ({"prompt": "a\0"}, "control characters"),
        ({"max_new_tokens": "513"}, "from 1 to 512"),
        ({"steps": "257"}, "from 1 to 256"),
        ({"steps": "many"}, "a whole number"),
        ({"temperature": "nan"}, "a finite number"),
        ({"job": "Words", "require": " , "}, "Type some words"),
        ({"job": "Template"}, "Type a template"),
        ({"job": "Targets", "targets": '{"infill": "a ___"}'}, "not as JSON"),
    ],
)
def test_a_mistake_gets_a_message(form, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        calls_of(EMPTY | {"job": "Write"} | form)


def test_only_what_was_named_at_the_start_can_be_opened(name, shallow_classifier):
    catalog = Catalog([name], [])
    with pytest.raises(ssd_jax.InputError, match="a model that the page began with"):
        catalog.model("demo")
    with pytest.raises(ssd_jax.InputError, match="a classifier that the page began with"):
        catalog.classifier(str(shallow_classifier))


def test_pauses_change_no_sample_and_work_stops_at_the_next_one(name, monkeypatch):
    settings = {"max_new_tokens": 30, "stop_at_end": False}
    model = (catalog := Catalog([name], [])).model(name)
    for seed in range(100):  # the loop also returns at an end token, which would hide the pause
        (expected,) = model.generate("a b", trajectory=True, seed=seed, **settings)
        if model.tokenizer.end_id not in expected.tokens[:12]:
            break
    call = Call("", {"model": name, "prompt": "a b", "seed": seed, **settings})
    (result,) = Work(catalog, [call]).run()
    assert (result.sample.tokens, result.trajectory) == (expected.tokens, expected.trajectory)
    assert result.sample.network_calls == expected.network_calls

    work = Work(catalog, [call])
    monkeypatch.setattr(Work, "is_stopped", property(lambda x: bool(x.steps)), raising=False)
    with pytest.raises(Stopped):
        work.run()
    assert {step.frame.block for step in work.steps} == {0, 1}  # of 8 blocks of 4 tokens


def test_the_librarys_warnings_are_kept_for_the_page(name):
    flags = {"model": name, "prompt": f"{WORDS} {WORDS}", "stop_at_end": False}
    (result,) = (work := Work(Catalog([name], []), [Call("", flags)])).run()
    assert result.sample.prompt_tokens_cut and len(work.warnings) == 1


def test_an_edits_changes_are_marked_word_by_word():
    info = {"decoder": "diffusion", "attempts": 1, "passed": False}
    edited = ssd_jax.Sample("", "It's <good>, truly.", [], True, 0, 3, info=info)
    shown = views.results([Result(Call("", {"edit": "It's <goofy>."}), edited, 1.5, None)], [])
    marked = re.findall(r"<(del|ins)[^>]*>([^<]*)", shown)
    assert marked == [("del", "goofy"), ("ins", "good"), ("ins", ", truly")]
    assert "&lt;" in shown and "diffusion · 3 network calls · 1.50 s · did not pass" in shown


def test_without_gradio_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ssd_jax.InputError, match=r"pip install .*\[playground\]"):
        playground.launch()


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "ssd_jax.playground", "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--port" in done.stdout and "argparse" in imported and not imported & {"jax", "gradio"}
