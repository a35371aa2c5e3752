"""Runs the examples of docs/steering.md as they are written, and reads what they print."""

import re
import shlex

import pytest
from helpers import TESTS

import ssd_jax
from ssd_jax import sample

PAGE = (TESTS.parent / "docs/steering.md").read_text(encoding="utf-8")
SST2 = re.search("SST2=(.*)", PAGE)[1]
BLOCKS = re.findall(r"```(bash|python)\n(.*?)```", PAGE.replace("\\\n", ""), re.DOTALL)
COMMANDS = [x for kind, code in BLOCKS if kind == "bash" for x in re.findall("python.*", code)]
EXAMPLES = COMMANDS + [code for kind, code in BLOCKS if kind == "python"]
# A part of each example, what its lines must match, and how many of them.
OFFLINE = [
    ("def mentions", r"(?i)river", 3),
    ("def facts", r"(?=.*Japanese)(?=.*riverside)(?=.*cheap)", 2),
    ("--require", r"(?i)^(?!.*\b(pub|coffee shop)\b)(?=.*riverside)(?=.*Italian)", 4),
    ("--template", r"^The [A-Z](?!.* is .* is near).* is near the river\.$", 3),
]
FROM_THE_HUB = [
    ("--label negative", r"\b(poor|poorly|low|not)\b", 3),
    ("nli-MiniLM2", r"(?i)^(?!.*\b(not|non)\b).*(kid|child|famil)", 3),
    ("Embedder(", r"Japanese|sushi|river", 2),
    ("--edit", r"^The Mill is an? .*(pub|shop) with (a )?(great|good|high) customer", 1),
]


def test_every_example_is_run():
    parts = [part for part, *_ in OFFLINE + FROM_THE_HUB]
    assert [sum(part in each for part in parts) for each in EXAMPLES] == [1] * len(parts)


@pytest.mark.parametrize(
    "part, pattern, fewest",
    OFFLINE + [pytest.param(*each, marks=pytest.mark.torch) for each in FROM_THE_HUB],
    ids=[part for part, *_ in OFFLINE + FROM_THE_HUB],
)
def test_an_example_does_what_it_says_and_repeats_no_word(part, pattern, fewest, capsys):
    (example,) = (each for each in EXAMPLES if part in each)
    if example in COMMANDS:
        sample.main(shlex.split(example.replace("$SST2", SST2))[3:])
    else:
        exec(example, {"ssd_jax": ssd_jax, "lm": ssd_jax.load("demo")})
    lines = capsys.readouterr().out.splitlines()
    assert sum(bool(re.search(pattern, line)) for line in lines) >= fewest, lines
    assert not any(re.search(r"\b(\w+)( and)? \1\b", line) for line in lines), lines
