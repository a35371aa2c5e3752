import re

import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    ONE_LAYER,
    random_model,
    random_word_model,
    read_rows,
    tiny_config,
)

import ssd_jax
from ssd_jax import sample
from ssd_jax.api import model_of
from ssd_jax.cli.watch import Screen
from ssd_jax.guidance.lexical.constraints import gaps_of
from ssd_jax.guidance.lexical.layout import TEXT, Layout
from ssd_jax.sampling.gaps import Gap, fill
from ssd_jax.sampling.pipeline import samples_of
from ssd_jax.sampling.plan import make_plan

pytestmark = pytest.mark.usefixtures("shared_shapes")

QUICK = {"attempts": 1, "max_new_tokens": 24, "steps": 2}
TEMPLATES = ["a ___ b", "___ c d ___ e", "f g ___"]


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


def with_gaps(template, gaps):
    return template.replace("___", "{}").format(*gaps)


@pytest.mark.parametrize("config", [ONE_LAYER, AUTOREGRESSIVE, DIFFUSION_LM], ids=str)
def test_each_template_of_a_list_is_its_sample_less_the_gaps(config):
    model = (random_word_model if config is DIFFUSION_LM else random_model)(tiny_config(config))
    samples = model.generate(template=TEMPLATES, num_samples=2)
    for each, template in zip(samples, np.repeat(TEMPLATES, 2), strict=True):
        assert each.text == with_gaps(template, each.gaps) and all(each.gaps)
        assert len(each.tokens) <= 12


@pytest.mark.parametrize("steps, sees", [(1, False), (3, True)])
def test_a_gap_is_drawn_given_what_follows_it(model, steps, sees):
    """A single step has no second call in which to read the given tokens."""
    writer = make_plan(model_of(model), steps=steps).writer
    writer = writer._replace(guidance=(Layout.of(model.tokenizer),))
    before, fills = model.encode("a b"), []
    for after in model.tokenizer.encode(["c d", "e f"]):
        fills.append([x.tokens for x in fill(writer, [Gap(before, TEXT, 2, after)] * 32, seed=0)])
    assert (fills[0] != fills[1]) == sees and {len(x) for x in fills[0]} == {2}


def test_a_template_is_filled_in_one_attempt_whatever_the_batch(model):
    whole = model.generate(["a", "b c"], template=TEMPLATES[:2], num_samples=2)
    assert [(x.prompt, x.info["attempts"]) for x in whole] == 2 * [("a", 1)] + 2 * [("b c", 1)]
    assert (
        model.generate(["a", "b c"], template=TEMPLATES[:2], num_samples=2, batch_size=1) == whole
    )


@pytest.mark.parametrize("template", ["The ___ is near the river.", 'Try "___" (or ___)!', "un___"])
def test_a_template_is_kept_to_the_letter(template):
    pattern = "(.+)".join(map(re.escape, template.split("___")))
    for each in ssd_jax.load("demo").generate(template=template, **QUICK):
        assert re.fullmatch(pattern, each.text) and len(each.gaps) == template.count("___")


def test_gaps_are_read_from_a_text():
    assert gaps_of(["The ", " is ", "."], " The pub is what it is.") == ["pub", "what it is"]
    assert gaps_of(["", " a ", ""], "a a b") == ["a", "b"]


@pytest.mark.parametrize(
    "prompts, template, message",
    [
        ("", [], "0 templates"),
        (["a", "b"], TEMPLATES, "3 templates and 2 prompts"),
        ("", ["a ___", "b"], "has no gap"),
        ("", ["a ___", 3], "must be a string"),
        ("", ["a ___", "a b c d e f g h ___"], "No text of"),
        ("", "zebra ___", "doesn't know"),
    ],
)
def test_bad_templates(model, prompts, template, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        model.stream(prompts, template=template)


def test_the_command_takes_several_templates(model, tmp_path):
    model.save(tmp_path / "model")
    flags = [f"--model={tmp_path}/model", f"--output={tmp_path}/out.jsonl"]
    sample.main(flags + [f"--template={each}" for each in TEMPLATES])
    rows = read_rows(tmp_path / "out.jsonl")
    assert [x["text"] for x in rows] == list(map(with_gaps, TEMPLATES, (x["gaps"] for x in rows)))


def test_only_the_chosen_candidates_are_watched(model):
    plan = make_plan(model_of(model), ["a", "b"], template="c ___ d ___ e", batch_size=1)
    screen = Screen(model.tokenizer, plan.writer.codec.text_before)
    watched = list(samples_of(plan, watcher=screen))
    screen.clear()
    recorded = model.generate(["a", "b"], template="c ___ d ___ e", trajectory=True)
    assert [x.tokens for x in watched] == [x.tokens for x in recorded]
    for each in recorded:
        first = model.tokenizer.encode(each.gaps[0])[0]
        assert each.trajectory.blocks[0][-1][0] == first


def test_a_line_break_that_the_tokenizer_would_make_a_space_is_kept():
    (each,) = ssd_jax.load("demo").generate(template="The ___\nIt is ___.", **QUICK)
    assert "\nIt is " in each.text and len(each.gaps) == 2
