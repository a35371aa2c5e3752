"""Every parser that the project wrote itself ends in a result or an InputError."""

import json
import random

import pytest

from ssd_jax import InputError
from ssd_jax.config.sections import SampleConfig, TokenizerConfig
from ssd_jax.data import labels
from ssd_jax.data.files import read_records
from ssd_jax.data.target_files import from_arguments, read_targets
from ssd_jax.data.targets import CONTROLS, parse_target
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.data.trees import parse_tree
from ssd_jax.guidance.lexical.constraints import LexicalConstraints, build_constraint

PIECES = [
    *("(", ")", "(S ", "(NP *)", "(NN pub)", "::", "___", "=", ",", ":", "||", " : ", "#", "-"),
    *('"', "[", "]", "{", "}", "\\", " ", " ", "\n", "\t", "0", "7", "-1", "1e9", "²", "٣", "null"),
    *("a", "food", "food=", "é", "字", "ि", "ß", "İ", "😀", "\u202e", "START", "END", "text"),
    *(f"{name}=" for name in CONTROLS),
]
KEYS = [*CONTROLS, "attr", "spans", "left", "obs1", "words_", "gold", "id"]
TOKENIZERS = [build_tokenizer(TokenizerConfig(kind=x), ["a food 7 é"]) for x in ("bpe", "treebank")]


def text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(8)))


def value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {rng.choice(KEYS): value(rng, depth - 1) for _ in range(rng.randrange(3))}
    return text(rng) if kind else rng.choice([None, True, 0, 3, -2, 2.5, 10**30, float("nan")])


def controls(rng):
    return tuple(rng.sample(CONTROLS, rng.choice([0, 0, 1, 2])))


def in_a_file(rng, folder, ending):
    lines = (rng.choice([text(rng), json.dumps(value(rng))]) for _ in range(rng.randint(1, 2)))
    (path := folder / f"a{ending}").write_text("\n".join(lines), encoding="utf-8")
    return path


def constraint(rng, _):
    given = {"require": [text(rng)], "ban": [text(rng)], "template": text(rng) + "___" + text(rng)}
    chosen = LexicalConstraints(**dict(rng.sample(list(given.items()), rng.randint(1, 2))))
    build_constraint(chosen, rng.choice(TOKENIZERS), SampleConfig(), [text(rng)])


def records(rng, folder):
    ending = rng.choice([".txt", ".json", ".jsonl", ".csv", ".tsv"])
    list(read_records(in_a_file(rng, folder, ending), ["text", "a"]))


PARSERS = {
    "tree": (5000, lambda rng, _: parse_tree("(" + text(rng) + ")")),
    "attributes": (2000, lambda rng, _: labels.parse_attributes(text(rng))),
    "target": (10_000, lambda rng, _: parse_target(value(rng), controls(rng), "It")),
    "typed": (5000, lambda rng, _: from_arguments([text(rng)] * rng.randint(1, 2), controls(rng))),
    "targets": (2000, lambda rng, at: read_targets(in_a_file(rng, at, ".json"), controls(rng))),
    "records": (2000, records),
    "constraint": (100, constraint),
}


@pytest.mark.parametrize("name", PARSERS)
def test_any_input_gives_a_result_or_an_input_error(name, tmp_path):
    (count, parse), rng, refused = PARSERS[name], random.Random(0), 0
    for _ in range(count):
        try:
            parse(rng, tmp_path)
        except InputError:
            refused += 1
    assert 0 < refused < count


@pytest.mark.parametrize("piece", ["(", "(S ", " ", "a", "a ", "a=", ",", "_", "[", "a[", ". "])
def test_a_long_run_of_one_piece_is_not_backtracked_over(piece):
    """Quadratic work on any of these would take minutes."""
    long = piece * (90_000 // len(piece))
    for parse in (parse_tree, labels.parse_attributes, lambda x: parse_target(x, (), "It")):
        with pytest.raises(InputError):
            parse(f"x=y{long}x=")
