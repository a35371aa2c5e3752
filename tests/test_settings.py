"""A setting is checked early by its owner, and then it acts, or is named as not applying."""

import json
import re
import shutil
import time

import jax
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    REFERENCE,
    TESTS,
    column,
    merged,
    random_word_model,
    read_rows,
    run_config,
    tiny_config,
)
from safetensors.numpy import load_file, save_file
from toy_family import toy_config

import ssd_jax
from ssd_jax import InputError, sample, sweep, train
from ssd_jax.cli.output import Output
from ssd_jax.families.registry import check_training_config
from ssd_jax.training.loop import Trainer
from ssd_jax.training.metrics import Reporter
from ssd_jax.utils import caches, timing

pytestmark = pytest.mark.usefixtures("shared_shapes")

LATENT = merged(DIFFUSION_LM, {"tokenizer": {"kind": "treebank"}})
STORED = TESTS / "stored/v1"


@pytest.fixture(scope="module")
def latent_model():
    return random_word_model(tiny_config(DIFFUSION_LM))


@pytest.mark.parametrize(
    "family, settings, message",
    [
        ({}, {"noise": "sparse"}, "Sparse noise needs 256 tokens"),
        ({}, {"block_size": 20}, "below model.max_length"),
        (LATENT, {"eta": 0.5}, "transition to ddim"),
        (LATENT, {"shortest_gap": 11}, "more than longest_gap"),
        (LATENT, {"steps": 2001}, "at most the model's 2,000"),
        (AUTOREGRESSIVE, {"projection": "multi_hot"}, "no multi_hot"),
    ],
)
def test_a_bad_sampling_setting_is_refused_before_training(tmp_path, family, settings, message):
    with pytest.raises(InputError, match=f"sample section: .*{message}"):
        ssd_jax.fit(merged(run_config(sample=settings), family), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "family, field",
    [
        ("ssd-lm", "embedding.rounding_weight=0.0"),
        ("ssd-lm", "sample.clamp=True"),
        ("ssd-lm", "sample.transition=ddim"),
        ("ssd-lm", "classifier.task=pos"),
        ("diffusion-lm", "diffusion.context=bidirectional"),
        ("diffusion-lm", "sample.block_size=500"),
        ("autoregressive", "diffusion.block_size=500"),
        ("autoregressive", "sample.steps=5"),
        ("latent-classifier", "tokenizer.vocab_size=300"),
    ],
)
def test_another_familys_field_is_named_and_its_rules_are_not_applied(family, field, caplog):
    section, name, text = re.split(r"[.=]", field, maxsplit=2)
    value = text if text.islower() else json.loads(text.lower())
    check_training_config({"model": {"family": family}, section: {name: value}})
    assert caplog.messages == [f"These settings don't apply to {family}: {field}."]


def test_settings_that_a_request_leaves_idle_are_named(toy, latent_model, caplog):
    toy.stream(top_p=0.5, temperature=2)
    latent_model.stream(template="a ___", shortest_gap=1)
    assert not caplog.messages
    toy.stream(projection="greedy", top_p=0.5, temperature=2)
    latent_model.stream(control_rate=0.1, longest_gap=3)
    named = [message.split(": ")[1] for message in caplog.messages]
    assert named == ["temperature, top_p.", "control_rate.", "longest_gap."]


def test_a_guide_of_only_a_diffusion_lms_last_step_is_refused(latent_model):
    guide = ssd_jax.Guide(lambda draft: draft.latents.sum(), during=(0.6, 1))
    with pytest.raises(InputError, match="before the last step"):
        latent_model.stream(guides=[guide], steps=3)


def test_a_sweeps_gap_and_control_settings_act_on_its_targets(tmp_path, caplog):
    flags = [f"--model={STORED}/diffusion-lm", "--judge=none", "--num_samples=2", "--steps=3"]
    target = ["--targets", "infill=___", "pos=DET NOUN VERB NOUN"]
    axes = [
        "--control_rate",
        "0.01",
        "9",
        "--control_updates",
        "1",
        "9",
        "--fluency_weight",
        "0",
        "99",
    ]
    sweep.main([*flags, *target, *axes, f"--output={tmp_path}/control"])
    texts = [read_rows(tmp_path / f"control/points/{n}.jsonl")[0]["text"] for n in range(1, 9)]
    texts = np.reshape(texts, (2, 2, 2))  # in the order of the config: updates, rate, fluency
    assert all((texts.take(0, axis) != texts.take(1, axis)).any() for axis in range(3))

    axes = ["--shortest_gap", "3", "--longest_gap", "3"]
    sweep.main([*flags, *target[:2], *axes, f"--output={tmp_path}/gaps"])
    assert [len(row["words"]) for row in read_rows(tmp_path / "gaps/points/1.jsonl")] == [3, 3]
    scores = json.loads((tmp_path / "gaps/scores.json").read_text())["results"]["samples"]["scores"]
    assert scores["given_kept"]["value"] == 100 and "don't apply" not in caplog.text
    with pytest.raises(InputError, match="differs in .*the classifiers or the targets"):
        sweep.main([*flags, "--targets", "infill=a ___", *axes, f"--output={tmp_path}/gaps"])


def stop_after_one_row(flags, monkeypatch):
    write = Output.write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Output, "write", lambda *arguments: write(*arguments) or 1 / 0)
        sample.main(flags)


def test_an_unfinished_file_refuses_a_classifier_with_other_weights(toy_run, tmp_path, monkeypatch):
    folder = shutil.copytree(REFERENCE / "classifier", tmp_path / "classifier")
    flags = [f"--model={toy_run}", f"--output={tmp_path}/out.jsonl", "--num_samples=2"]
    flags += [f"--classifier={folder}", "--label=0", "--guidance_strength=0"]
    stop_after_one_row(flags, monkeypatch)
    tensors = load_file(folder / "model.safetensors")
    changed = {"classifier.out_proj.bias": tensors["classifier.out_proj.bias"] + 1}
    save_file(tensors | changed, folder / "model.safetensors")
    with pytest.raises(InputError, match="another set of classifier weights"):
        sample.main(flags)
    save_file(tensors, folder / "model.safetensors")
    sample.main(flags)
    assert len(read_rows(tmp_path / "out.jsonl")) == 2


def test_a_finished_runs_new_sampling_settings_are_saved(toy_run, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    ssd_jax.fit(toy_config(sample={"top_p": 0.25}), run)
    for name in (run, run / "checkpoints/20"):
        assert ssd_jax.load(name).config.sample.top_p == 0.25


def test_fine_tuning_keeps_the_sampling_settings_that_the_user_left(toy_run, tmp_path):
    source = shutil.copytree(toy_run, tmp_path / "source")
    ssd_jax.fit(toy_config(sample={"top_p": 0.25, "temperature": 3.0, "min_p": 0.1}), source)
    (tmp_path / "config.py").write_text(
        "import ssd_jax\ndef get_config():\n c = ssd_jax.default_config()\n"
        f" c.update({toy_config(sample={'min_p': 0.2}, train={'eval_samples': 0})})\n return c"
    )
    flags = [f"--config={tmp_path}/config.py", f"--workdir={tmp_path}/tuned"]
    flags += [f"--config.model.init_from={source}", "--config.sample.temperature=1"]
    for _ in ("at first", "and when it resumes without its source"):
        train.main(flags)
        settings = ssd_jax.load(tmp_path / "tuned").config.sample
        assert (settings.top_p, settings.temperature, settings.min_p) == (0.25, 1.0, 0.2)
        shutil.rmtree(source, ignore_errors=True)


def test_a_default_that_is_assigned_stands_and_settings_that_do_not_fit_are_left(
    run, tmp_path, caplog
):
    def settings_from(source, workdir, **model):
        config = ssd_jax.default_config()
        config.update(run_config(model={"init_from": str(source), **model}) | {"sample": {}})
        config.sample.steps = 32
        with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trainer, "train", lambda *_: 1 / 0)  # the record is written by then
            ssd_jax.fit(config, workdir)
        return json.loads((workdir / "run.json").read_text())["config"]["sample"]

    ssd_jax.fit(run_config(sample={"block_size": 16}), run)
    inherited = settings_from(run, tmp_path / "wide")
    assert (inherited["steps"], inherited["block_size"], inherited["max_new_tokens"]) == (32, 16, 8)
    assert settings_from(run, tmp_path / "narrow", max_length=12)["block_size"] == 0
    assert "are not used: block_size (16) must be below" in caplog.text


def test_an_unfinished_file_refuses_a_latent_classifiers_new_factor(tmp_path, monkeypatch):
    model = shutil.copytree(STORED / "diffusion-lm", tmp_path / "model")
    flags = [f"--model={model}", f"--output={tmp_path}/out.jsonl", "--num_samples=2", "--steps=3"]
    flags += ["--targets", "infill=___", "pos=DET NOUN VERB NOUN"]
    stop_after_one_row(flags, monkeypatch)
    about = json.loads((path := model / "classifiers/pos/config.json").read_text())
    about["config"]["classifier"]["weight"] = 500.0
    path.write_text(json.dumps(about))
    with pytest.raises(InputError, match="another set of classifier weights"):
        sample.main(flags)


def test_control_infill_with_a_template_is_the_same_in_python_and_in_the_command(capsys):
    model, template = STORED / "diffusion-lm", "The ___ saw"
    flags = [f"--model={model}", "--num_samples=2", "--steps=3", "--control=infill"]
    sample.main([*flags, f"--template={template}"])
    samples = ssd_jax.load(model).generate(
        control="infill", template=template, num_samples=2, steps=3
    )
    assert capsys.readouterr().out.splitlines() == [each.text for each in samples]
    for call in (
        lambda: sample.main(flags),
        lambda: ssd_jax.load(model).generate(control="infill"),
    ):
        with pytest.raises(InputError, match="control picks parts of targets"):
            call()


def test_the_start_token_fills_no_gap_even_for_a_model_that_wants_nothing_else(toy):
    start = toy.tokenizer.start_id
    eager = toy.with_params({"logits": toy.params["logits"].at[..., start].set(99.0)})
    for each in eager.generate(template="The ___ left it.", num_samples=2):
        assert start not in each.tokens and re.fullmatch(r"The ?\S.* left it\.", each.text)


def ending_at_once(toy):
    """A model whose documents are "fox", followed by padding."""
    (start, fox), end = toy.encode("fox"), toy.tokenizer.end_id
    logits = np.zeros_like(toy.params["logits"])
    logits[..., end], logits[start, 0, fox] = 30, 60
    return toy.with_params({"logits": logits}), fox, end


def test_past_its_end_a_model_of_unpacked_rows_begins_a_new_document(toy):
    model, fox, end = ending_at_once(toy)
    bare, prompted = model.generate(["", "The"], stop_at_end=False)
    assert (bare.tokens, bare.text, bare.ended) == ([fox, end] * 4, "fox\nfox\nfox\nfox", False)
    assert prompted.tokens == [end] + [fox, end] * 3 + [fox]


def test_a_model_that_is_taken_for_packed_and_writes_padding_is_reported(toy, tmp_path, caplog):
    assert not ssd_jax.load("demo").config.data.pack
    assert ssd_jax.load(STORED / "export").config.data.pack  # version 1 doesn't say
    model, fox, end = ending_at_once(toy)
    model.save(tmp_path / "model")
    about = tmp_path / "model/config.json"
    about.write_text(about.read_text().replace('"pack": false', '"pack": true'))
    samples = ssd_jax.load(about.parent).generate(["", ""], stop_at_end=False, max_new_tokens=9)
    assert samples[0].tokens == [fox] + [end] * 8 and caplog.text.count("only end tokens") == 1


def test_constraints_hold_across_new_documents_whatever_the_batch(toy):
    model, _, end = ending_at_once(toy)
    settings = {"require": ["map", "bell"], "ban": "fox", "stop_at_end": False}
    samples = model.generate(["", "The"], max_new_tokens=7, **settings)
    assert samples[:1] == model.generate([""], max_new_tokens=7, batch_size=2, **settings)
    for each in samples:
        assert len(each.tokens) == 7 and end in each.tokens
        assert {"map", "bell"} <= set(each.text.split()) and "fox" not in each.text


def test_the_clock_stands_still_while_jax_compiles(monkeypatch):
    ticks = iter([100.0, 110.0])
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks, 110.0))
    with timing.clock_without_compiling() as clock:
        began = clock()
        for start, end in [(2, 3), (1, 4), (5, 9)]:  # the first is inside the second
            jax.monitoring.record_event_time_span("/jax/core/compile/any", start, end)
        assert clock() - began == 10 - 7


def test_a_runs_speed_leaves_compiling_out(tmp_path, monkeypatch):
    """Each step seems to take an hour, all but a few milliseconds of which is compiling."""
    hours, real = [], time.perf_counter

    def compile_for_an_hour(*_):
        hours.append(start := time.time() + 3600 * len(hours))
        jax.monitoring.record_event_time_span("/jax/core/compile/any", start, start + 3600)

    monkeypatch.setattr(time, "perf_counter", lambda: real() + 3600 * len(hours))
    monkeypatch.setattr(Reporter, "show", compile_for_an_hour)
    ssd_jax.fit(toy_config(), tmp_path, callbacks=[lambda progress: progress.stop()])
    assert len(hours) == 5 and column(tmp_path, "steps_per_second")[0] > 10 / 3600


@pytest.mark.parametrize(
    "given, expected",
    [
        ({}, ("compiled", 2**31, 0.2)),
        ({"jax_persistent_cache_min_compile_time_secs": 5.0}, ("compiled", 2**31, 5.0)),
        ({"jax_compilation_cache_max_size": 99}, ("compiled", 99, 0.2)),
        ({"jax_compilation_cache_dir": "mine"}, ("mine", -1, 1.0)),
        ({"jax_enable_compilation_cache": False}, ("None", -1, 1.0)),
    ],
)
def test_the_compile_cache_leaves_the_users_options_alone(given, expected, tmp_path, monkeypatch):
    defaults = {
        "jax_compilation_cache_dir": None,
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
    }
    options = defaults | {"jax_enable_compilation_cache": True} | given
    monkeypatch.setattr(type(jax.config), "values", options)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in defaults:
        monkeypatch.delenv(name.upper(), raising=False)
    caches.keep_compiled_programs.__wrapped__()
    folder, *others = map(options.get, defaults)
    assert (str(folder).split("/")[-1], *others) == expected
