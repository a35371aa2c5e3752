"""Reads texts that are labelled with attributes, tags or trees from the user's files."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ssd_jax.data.files import USUAL, Reading, read_records
from ssd_jax.data.text_files import find_column, format_of, no_column, read_lines
from ssd_jax.data.trees import Parse, parse_tree, tree_texts
from ssd_jax.data.words import split_words
from ssd_jax.utils.errors import InputError, located

CONLLU = (".conllu", ".conll")
TREES = (".trees", ".tree", ".mrg", ".ptb", ".txt")
_ATTRIBUTE = r"(?<![^\[\],=])([^\[\],=]+)\[([^\[\]]*)\]"
_CONLLU_COLUMNS = 10


class Labelled(NamedTuple):
    parse: Parse  # with no tags or spans, if the file has none
    attributes: dict[str, str] = {}


def parse_attributes(text: str) -> dict[str, str]:
    """Parses attributes in E2E's format: name[The Eagle], food[French]."""
    if re.sub(_ATTRIBUTE, "", text).strip(", \t\n"):
        raise InputError(f"attributes have the form field[value], ..., not {text[:60]!r}")
    attributes: dict[str, str] = {}
    for pair in re.findall(_ATTRIBUTE, text):
        field, value = (" ".join(part.split()) for part in pair)
        if attributes.setdefault(field, value) != value:
            raise InputError(f"the field {field!r} has two values")
    return attributes


def read_attributes(
    path: Path,
    text_column: str,
    attribute_column: str,
    reading: Reading = USUAL,
    split: Callable[[str], list[str]] = split_words,
) -> Iterator[Labelled]:
    reading = reading.with_column(attribute_column)
    for text, fields, place in read_records(path, [text_column], reading):
        if (name := find_column(fields, [attribute_column])) is None:
            raise no_column(place, list(fields), [attribute_column])
        if words := split(text):
            with located(place):
                attributes = parse_attributes(str(fields[name] or ""))
            yield Labelled(Parse(words, [], []), attributes)


def read_parses(path: Path, needs_spans: bool) -> Iterator[Labelled]:
    """Yields the sentences in a file of bracketed trees or, unless `needs_spans`, CoNLL-U."""
    suffix = format_of(path)
    if suffix not in TREES and (needs_spans or suffix not in CONLLU):
        others = "" if needs_spans else f", or CoNLL-U ({CONLLU[0]})"
        raise InputError(
            f"{path} must hold bracketed trees ({', '.join(TREES)}){others}. "
            "`python -m ssd_jax.prepare labels` makes trees from text."
        )
    if suffix in CONLLU:
        yield from map(Labelled, _conllu(path))
        return
    for line, text in tree_texts(path):
        with located(f"{path}, line {line}"):
            parse = parse_tree(text)
        yield Labelled(parse)


def _conllu(path: Path) -> Iterator[Parse]:
    sentence = Parse([], [], [])
    for number, line in enumerate(read_lines(path), start=1):
        cells = [cell.strip() for cell in line.strip().split("\t")]
        if sentence.words and (line.isspace() or cells[0] == "1"):
            yield sentence
            sentence = Parse([], [], [])
        if line.isspace() or line.lstrip().startswith("#"):
            continue
        if len(cells) != _CONLLU_COLUMNS or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
            raise InputError(
                f"{path}, line {number}: a word of CoNLL-U has its number and nine more columns, "
                "with tabs between."
            )
        if not cells[0].isdecimal():  # a contraction, whose words follow, or an empty node
            continue
        if cells[3] in ("_", ""):
            raise InputError(f"{path}, line {number}: the fourth column has no universal tag.")
        sentence.words.append(cells[1])
        sentence.tags.append(cells[3])
    if sentence.words:
        yield sentence
