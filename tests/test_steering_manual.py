"""Runs the examples of docs/steering.md for more samples, and checks what the page claims."""

import re
import shlex

import pytest
from helpers import TESTS
from scipy import stats

import ssd_jax
from ssd_jax import sample

PAGE = (TESTS.parent / "docs/steering.md").read_text(encoding="utf-8")
SST2 = re.search("SST2=(.*)", PAGE)[1]
BLOCKS = re.findall(r"```(bash|python)\n(.*?)```", PAGE.replace("\\\n", ""), re.DOTALL)
COMMANDS = [x for kind, code in BLOCKS if kind == "bash" for x in re.findall("python.*", code)]
EXAMPLES = COMMANDS + [code for kind, code in BLOCKS if kind == "python"]
SAMPLES, UNGUIDED_SAMPLES = 16, 128

# A part of each example, its prompt, and what it asks for, as a pattern that steers nothing.
STEERED = [
    ("def mentions", "The Mill is", r"\briver\b"),
    ("def facts", "", r"(?=.*Japanese)(?=.*riverside)(?=.*cheap)"),
]
FROM_THE_HUB = [
    ("--label negative", "The Eagle is", r"\b(poor|poorly|low|not|expensive|high.priced)\b"),
    ("nli-MiniLM2", "The Eagle is", r"(?i)^(?!.*\b(not|non)\b).*(kid|child|famil)"),
    ("Embedder(", "The Eagle is", r"(?i)Japanese|sushi|river|water"),
]
CONSTRAINED = [
    ("--require", r"(?i)^(?!.*\b(pub|coffee shop)\b)(?=.*\briverside\b)(?=.*\bItalian\b)"),
    ("--template", r"^The \S.* is near the river\.$"),
]


@pytest.fixture(scope="module")
def demo():
    return ssd_jax.load("demo")


def printed_by(part, demo, capsys):
    (example,) = (each for each in EXAMPLES if part in each)
    code = re.sub(r"(num_samples.)4", rf"\g<1>{SAMPLES}", example)
    if example in COMMANDS:
        sample.main(shlex.split(code.replace("$SST2", SST2))[3:])
    else:
        exec(code, {"ssd_jax": ssd_jax, "lm": demo})
    return capsys.readouterr().out.splitlines()


def matches(pattern, texts):
    return sum(bool(re.search(pattern, text)) for text in texts)


def test_every_example_is_run():
    parts = [part for part, *_ in STEERED + FROM_THE_HUB + CONSTRAINED] + ["--edit"]
    assert [sum(part in each for part in parts) for each in EXAMPLES] == [1] * len(parts)


@pytest.mark.parametrize(
    "part, prompt, wanted",
    STEERED + [pytest.param(*each, marks=pytest.mark.torch) for each in FROM_THE_HUB],
    ids=[part for part, *_ in STEERED + FROM_THE_HUB],
)
def test_steering_gives_what_it_asks_for_more_often_than_chance(part, prompt, wanted, demo, capsys):
    lines = printed_by(part, demo, capsys)
    unguided = demo.generate(prompt, num_samples=UNGUIDED_SAMPLES)
    ours, theirs = matches(wanted, lines), matches(wanted, [each.whole for each in unguided])
    table = [[ours, SAMPLES - ours], [theirs, UNGUIDED_SAMPLES - theirs]]
    assert stats.fisher_exact(table, "greater").pvalue < 0.01, (table, lines)
    assert len(lines) == SAMPLES and not matches(r"\b(\w+)( and \1\b){2}", lines), lines


@pytest.mark.parametrize("part, wanted", CONSTRAINED, ids=[part for part, _ in CONSTRAINED])
def test_constraints_hold_in_every_sample(part, wanted, demo, capsys):
    assert matches(wanted, lines := printed_by(part, demo, capsys)) == SAMPLES, lines


@pytest.mark.torch
def test_an_edit_gains_the_label_and_keeps_half_of_the_words(demo, capsys):
    (edited,), (original,) = printed_by("--edit", demo, capsys), re.findall('--edit "(.*)"', PAGE)
    before, after = ssd_jax.Classifier(SST2).logits([original, edited]).argmax(axis=1)
    kept = set(re.findall(r"\w+", edited)) & set(words := re.findall(r"\w+", original))
    assert (before, after) == (0, 1) and len(kept) >= len(words) / 2, edited
