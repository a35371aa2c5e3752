"""Users' own families, schedules, transitions and losses, and the page that explains them."""

import itertools
import re
import runpy
import shutil
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    NO_HEAD,
    ONE_LAYER,
    TESTS,
    column,
    config_flags,
    random_word_model,
    read_rows,
    run_config,
    tiny_config,
)
from toy_family import ToyFamily, toy_config

import ssd_jax
from ssd_jax import InputError, diffusion, extend, sample, sweep, train
from ssd_jax.config import extensions
from ssd_jax.data.toy import toy_corpus
from ssd_jax.families.registry import check_training_config

pytestmark = pytest.mark.usefixtures("shared_shapes")


def forget_extensions(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(extensions, "_registered", {})


def test_the_manual_runs_on_public_names_in_an_empty_folder(tmp_path, monkeypatch, capsys):
    page = (TESTS.parent / "docs/extending.md").read_text(encoding="utf-8")
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert set(re.findall(r"(?m)^\s*(?:from|import) (ssd_jax\S*)", script)) == {"ssd_jax"}
    assert not re.search(r"\._(?!replace)[a-z]", script)
    script = script.replace("steps=4000", "steps=1500").replace("steps=300", "steps=4")
    script = script.replace(
        "toy_documents = 1000", "update(toy_documents=200, validation_fraction=0)"
    )
    plain = "config.diffusion.update(next_token_weight=0.0, self_conditioning=False)"
    script = script.replace(
        "    return config", f"    {plain}\n    return config"
    )  # compiles sooner
    (tmp_path / "manual.py").write_text(script)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    runpy.run_path(str(tmp_path / "manual.py"))

    printed = capsys.readouterr().out
    whole, ablated = re.search(r"Loss: ([\d.]+), and ([\d.]+) without", printed).groups()
    assert float(whole) < float(ablated)
    assert re.search(r"(?m)^SSD-LM: The Eagle is( \w+){4}", printed)
    assert re.search(r"(?m)^Diffusion-LM: <s> [A-Z].*\. </s>$", printed)
    assert re.search(r"(?m)^Quiet: [A-Z]\w*( \S+){6}", printed)
    assert len(re.findall("(?m)^Rule: The Mill is a pub$", printed)) > 4  # unguided, a twentieth
    assert min(x.count(",") for x in re.findall("(?m)^Search: .*", printed)) >= 3
    known = {pair for text in toy_corpus(1000) for pair in itertools.pairwise(text.split())}
    uniform = [text.split() for text in re.findall("(?m)^Uniform: (.*)", printed)]
    pairs = [pair for words in uniform for pair in itertools.pairwise(words)]
    assert np.mean([pair in known for pair in pairs]) > 0.5  # of random words, a twentieth are
    assert column(tmp_path / "empty/runs/quadratic", "table_norm")[0] > 0
    assert ssd_jax.load("runs/later").config.model.family == "later-tokens"

    # Sampling needs the schedule alone, and resuming needs the loss too.
    schedule = extensions.find("schedule", "quadratic", {})
    forget_extensions(monkeypatch)
    with pytest.raises(InputError, match=r"needs the schedule 'quadratic'.*--import .*manual\.py"):
        ssd_jax.load("runs/quadratic")
    extend.register_schedule("quadratic")(schedule)
    model = ssd_jax.load("runs/quadratic")
    assert model.process.alpha_bar(0.3) == pytest.approx(0.49)
    with pytest.raises(InputError, match="needs the loss 'noisy-first'"):
        ssd_jax.fit(model.config, "runs/quadratic")


def test_a_new_family_trains_resumes_exports_and_samples(toy_run, tmp_path):
    losses = column(toy_run, "loss")
    assert losses[-1] < losses[0] / 2 and len(column(toy_run, "samples")[-1]) == 2

    stopped = shutil.copytree(toy_run, tmp_path / "run")
    shutil.rmtree(stopped / "checkpoints/40")
    resumed = ssd_jax.fit(toy_config(), stopped)
    assert column(stopped, "loss") == losses

    resumed.save(tmp_path / "export")
    samples = ssd_jax.load(tmp_path / "export").generate(num_samples=2)
    assert [each.text for each in samples] == column(toy_run, "samples")[-1]
    openings = {text.split()[0] for text in toy_corpus(200)}
    assert {each.text.split()[0] for each in samples} <= openings


def test_a_users_own_family_named_masked_still_opens(toy_run, tmp_path, monkeypatch):
    """The manual of release 0.2 gave its example that name."""
    ssd_jax.load(toy_run).save(tmp_path / "own")
    record = tmp_path / "own/config.json"
    record.write_text(record.read_text().replace('"toy"', '"masked"'))
    forget_extensions(monkeypatch)
    with pytest.raises(InputError, match="needs the family 'masked'"):
        ssd_jax.load(tmp_path / "own")
    extend.register_family("masked")(type("Own", (ToyFamily,), {}))
    samples = ssd_jax.load(tmp_path / "own").generate(num_samples=2)
    assert [each.text for each in samples] == column(toy_run, "samples")[-1]
    with pytest.raises(InputError, match="built-in family masked.*Give yours a new name"):
        ssd_jax.load(TESTS / "reference/bd3lm")


def test_a_new_family_is_steered_as_any_other(toy_run):
    model = ssd_jax.load(toy_run)
    (heron,) = model.tokenizer.encode("heron")
    guide = ssd_jax.Guide(lambda x: x.probs[:, heron].sum(), strength=100, rule=extend.Rule())
    (sample,) = model.generate(guides=[guide], require="spoon", length=(5, 5))
    assert sorted(sample.text.split()) == ["heron"] * 4 + ["spoon"]
    with pytest.raises(InputError, match="This model is toy, and has no setting steps"):
        model.generate(steps=2)


def test_commands_say_which_file_to_import(toy_run, tmp_path, monkeypatch, capsys, caplog):
    ssd_jax.load(toy_run).save(tmp_path / "export")
    assert str(TESTS) not in (tmp_path / "export/config.json").read_text()
    forget_extensions(monkeypatch)
    flags = [f"--model={tmp_path}/export", "--num_samples=2"]
    with pytest.raises(InputError, match="needs the family 'toy'.*`--import toy_family.py`"):
        sample.main(flags)
    with pytest.raises(InputError, match=re.escape(f"`--import {TESTS}/toy_family.py`")):
        train.main([*config_flags(toy_config()), f"--workdir={toy_run}"])

    source = (TESTS / "toy_family.py").read_text()
    (tmp_path / "edited.py").write_text(source.replace('"block_size": 1}', '"block_size": 3}'))
    sample.main([*flags, f"--import={tmp_path}/edited.py"])
    assert capsys.readouterr().out.splitlines() == column(toy_run, "samples")[-1]
    assert "The code of the family 'toy' has changed" in caplog.text


@pytest.mark.parametrize(
    "custom, message",
    [
        ("block_sise=2", "Did you mean custom.block_size?"),
        ("block_size=two", "custom.block_size must be a whole number"),
        ("block_size=3", "custom.block_size was 2, and is now 3"),
    ],
)
def test_a_familys_own_settings_are_checked(toy_run, custom, message):
    with pytest.raises(InputError, match=message):
        train.main(
            [*config_flags(toy_config()), f"--workdir={toy_run}", f"--config.custom.{custom}"]
        )


def test_a_run_with_its_own_loss_trains_on_it_and_resumes(tmp_path):
    extend.register_loss("position-count")(lambda inputs: 0 * inputs.losses + len(inputs.targets))
    config = toy_config(
        model={"family": "autoregressive", "layers": 1},
        train={"loss": "position-count", "steps": 10, "eval_samples": 0},
        data={"validation_fraction": 0},
    ) | {"custom": {}}
    ssd_jax.fit(config, tmp_path, callbacks=[lambda progress: progress.stop()])
    ssd_jax.fit(config, tmp_path)
    assert column(tmp_path, "step") == [5, 10] and column(tmp_path, "loss") == pytest.approx(
        [19] * 2
    )


def model_of_family(family, **sections):
    return random_word_model(tiny_config(family, ONE_LAYER, **sections))


@pytest.mark.parametrize("family", [NO_HEAD, AUTOREGRESSIVE, DIFFUSION_LM], ids=str)
def test_a_loss_is_given_the_logits_that_the_familys_own_loss_comes_from(family):
    """The mean of |own loss - cross-entropy| is 0, but for Diffusion-LM's further terms."""

    def difference(inputs):
        assert inputs.time.shape == inputs.losses.shape
        picked = jax.nn.log_softmax(inputs.logits)[np.arange(len(inputs.targets)), inputs.targets]
        return abs(inputs.losses + picked)

    extend.register_loss(name := f"difference {family}")(difference)
    loss = model_of_family(family, train={"loss": name}).loss(["a b c d e f g"])
    assert loss > 0.1 if family is DIFFUSION_LM else loss < 1e-5


def test_a_loss_of_the_wrong_shape_is_named():
    extend.register_loss("mean")(lambda inputs: inputs.losses.mean())
    with pytest.raises(InputError, match=r"'mean' must give a number for each position.*\(19,\)"):
        model_of_family(AUTOREGRESSIVE, train={"loss": "mean"}).loss(["a"])


@pytest.mark.parametrize("family, name", [({}, "renoise"), (DIFFUSION_LM, "ddpm")], ids=str)
def test_a_transition_of_ones_own_steps_as_the_built_in_one_of_the_same_formula(family, name):
    def generate(transition):
        samples = model.generate(transition=transition, num_samples=4, steps=4, **separate)
        return [each.tokens for each in samples]

    model, levels = model_of_family(family), []
    separate = {} if family else {"projection": "sampling"}

    @extend.register_transition(f"my {name}")
    def mine(x_0, x_t, alpha_bar_t, alpha_bar_s):
        jax.debug.callback(lambda *pair: levels.append(pair), alpha_bar_t, alpha_bar_s)
        return getattr(diffusion, name)(x_0, x_t, alpha_bar_t, alpha_bar_s)

    assert generate(f"my {name}") == generate(name)
    expected = np.append(model.process.alpha_bar(model.process.times(4)), 1)
    found = np.array(sorted(np.array(levels[:4]).tolist()))
    np.testing.assert_allclose(found, np.stack([expected[:-1], expected[1:]], 1), atol=1e-6)


def test_a_schedule_in_jax_serves_a_diffusion_lm():
    extend.register_schedule("straight")(lambda time: 1 - jax.numpy.asarray(time))
    model = model_of_family(DIFFUSION_LM, embedding={"schedule": "straight", "timesteps": 10})
    # Level t has had t + 1 steps of noise.
    np.testing.assert_allclose(jax.jit(lambda t: model.process.alpha_bar(t))(0.3), 0.6, atol=1e-6)


@pytest.mark.parametrize(
    "field, definition, message",
    [
        ("diffusion.schedule", lambda time: time, "falling from about 1"),
        ("diffusion.schedule", float, "fails on an array of times"),
        ("sample.transition", lambda x_0, x_t, at_t, at_s: x_0, "returned no pair"),
        ("sample.transition", lambda x_0: x_0, "takes 1 positional argument.*Its form is"),
    ],
)
def test_a_definition_that_fails_is_refused_before_training(field, definition, message, tmp_path):
    (section, kind), name = field.split("."), f"fails: {message}"
    getattr(extend, f"register_{kind}")(name)(definition)
    with pytest.raises(InputError, match=message):
        ssd_jax.fit(run_config(**{section: {kind: name}}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def register_toy_with(**attributes):
    name = f"toy with {attributes}"
    return extend.register_family(name)(type("Changed", (ToyFamily,), attributes)).name


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


def test_a_network_with_other_arrays_than_params_is_refused(tmp_path):
    name = register_toy_with(network=lambda self, config, vocab_size, rngs: Stateful(rngs))
    with pytest.raises(InputError, match=r"must be an nnx.Param.*dropout\.rngs"):
        ssd_jax.fit(toy_config(model={"family": name}), tmp_path)


def test_a_failure_at_an_evaluation_loses_no_step(tmp_path):
    name = register_toy_with(diagnose=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ssd_jax.fit(
            toy_config(model={"family": name}, train={"eval_every": 5, "eval_samples": 0}), tmp_path
        )
    assert (tmp_path / "checkpoints/5").is_dir()


def test_a_loss_that_a_new_family_would_not_use_is_named(caplog):
    extend.register_loss("unused")(lambda inputs: inputs.losses)
    check_training_config(toy_config(train={"loss": "unused"}))
    assert "don't apply to toy: train.loss=unused" in caplog.text


def test_an_imported_file_finds_its_neighbours_and_its_mistakes_have_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "beside_mine.py").write_text("ZERO = 0")
    (tmp_path / "mine.py").write_text("from beside_mine import ZERO\n1 / ZERO")
    with pytest.raises(InputError, match="mine.py failed at line 2: division by zero"):
        sample.main([f"--import={tmp_path}/mine.py"])


def test_a_sweep_is_not_continued_with_changed_code(toy_run, tmp_path, monkeypatch):
    flags = [f"--model={toy_run}", f"--output={tmp_path}/sweep", "--judge=none", "--num_samples=2"]
    sweep.main(flags)
    forget_extensions(monkeypatch)
    (tmp_path / "edited.py").write_text((TESTS / "toy_family.py").read_text().replace("1}", "3}"))
    with pytest.raises(InputError, match="differs in the models' own settings or code"):
        sweep.main([*flags, f"--import={tmp_path}/edited.py"])


@pytest.mark.parametrize(
    "register, message",
    [
        (lambda: register_toy_with(custom_settings={"sizes": (1, 2)}), "must be a bool, an int"),
        (lambda: register_toy_with(sections=("mine",)), "no section 'mine'"),
        (lambda: extend.register_family("again")(ToyFamily), "is the family 'toy' already"),
        (lambda: extend.register_schedule("cosine"), "a name that ssd_jax does not use"),
        (lambda: extend.register_loss(len), 'as in @register_loss\\("mine"\\)'),
        (lambda: extend.register_transition("number")(3), "must be a function"),
        (lambda: extend.register_family("plain")(dict), "subclass of ssd_jax.extend.TextFamily"),
        (
            lambda: extend.register_family("empty")(type("Empty", (extend.TextFamily,), {})),
            "must define network and objective and sampler",
        ),
    ],
)
def test_a_bad_definition_is_refused_where_it_is_registered(register, message):
    with pytest.raises(InputError, match=message):
        register()


@pytest.mark.parametrize(
    "field", ["model.family", "diffusion.schedule", "train.loss", "sample.transition"]
)
def test_an_unknown_name_is_refused_before_training(field, tmp_path):
    with pytest.raises(InputError, match=f"no {field.split('.')[1]} 'mine'.*--import FILE.py"):
        train.main(["--config=quickstart", f"--config.{field}=mine", f"--workdir={tmp_path}/run"])
    assert not (tmp_path / "run").exists()


def test_the_command_takes_a_rule_and_a_search_from_a_file(toy_run, shallow_classifier, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from ssd_jax import extend\n"
        "class Idle(extend.Rule):\n def shift(self, step, logits, context): return 0 * step\n"
        "class Last(extend.BestOf):\n def best(self, scores): return len(scores) - 1\n"
    )
    flags = [f"--model={toy_run}", f"--output={tmp_path}/out.jsonl", "--best_of=3", "--attempts=1"]
    flags += [f"--classifier={shallow_classifier}", "--label=0", "--guidance_strength=99"]
    flags += [f"--guidance_rule={tmp_path}/mine.py:Idle", f"--search={tmp_path}/mine.py:Last"]
    sample.main(flags)
    (row,) = read_rows(tmp_path / "out.jsonl")
    assert row["tokens"] == ssd_jax.load(toy_run).generate(num_samples=3)[-1].tokens
