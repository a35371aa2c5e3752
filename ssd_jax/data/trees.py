"""Bracketed trees, as words, tags and labelled spans."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ssd_jax.data.text_files import read_lines
from ssd_jax.utils.errors import InputError

UNIVERSAL_TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)
_PENN_TAG = re.compile(
    r"C[CD]|[PW]?DT|EX|FW|IN|JJ[RS]?|LS|MD|NNP?S?|POS|(PRP|WP)\$?|W?RB[RS]?|RP|TO|UH|VB[DGNPZ]?"
    r"|HYPH|NFP|ADD|AFX|XX|-\w+-|\W+"
)
_PENN_PHRASE = re.compile(r"S(BAR|INV)?Q?|(WH)?(N|P|ADJ|ADV)P|(V|Q|UC|CONJ)P|NML|FRAG|PR[TN]")
_ROOTS, _EMPTY, _NO_TAG = ("", "TOP", "ROOT"), "-NONE-", "X"
_ESCAPES = {"(": "-LRB-", ")": "-RRB-"}
_UNESCAPES = {name: bracket for bracket, name in _ESCAPES.items()}


class Span(NamedTuple):
    first: int  # from 0
    last: int  # inclusive
    label: str


class Parse(NamedTuple):
    words: list[str]
    tags: list[str]
    spans: list[Span]  # where two cover the same words, the outer comes first


def unchained(first: int, last: int, chain: str) -> list[Span]:
    """Splits a unary chain such as S::VP into spans, dropping function tags as in NP-SBJ."""
    labels = (re.sub(r"(?<=\w)[-=].*", "", label) for label in chain.split("::"))
    return [Span(first, last, label) for label in labels]


def _is_tag(label: str, word: str) -> bool:
    """Whether `label` in (label word) is a tag. If the word is *, only a known tag counts."""
    name = unchained(0, 0, label)[0].label.upper()
    if word == "*":
        return name in UNIVERSAL_TAGS or bool(_PENN_TAG.fullmatch(label.upper()))
    return not _PENN_PHRASE.fullmatch(name)


def parse_tree(text: str) -> Parse:
    """Parses one bracketed tree, in which a leaf is (TAG word), (word) or a bare word."""
    parse, pieces = Parse([], [], []), re.findall(r"[()]|[^\s()]+", text)
    opened: list[tuple[str, int, int]] = []  # a label, and the words and the spans before it

    def add(word: str, tag: str = _NO_TAG) -> None:
        if tag != _EMPTY:
            parse.words.append(_UNESCAPES.get(word, word))
            parse.tags.append(tag)

    if pieces[:1] != ["("]:
        raise InputError("a tree begins with an opening bracket, as in (S (NP * *) (VP *))")
    at = 0
    while at < len(pieces):
        piece, ahead = pieces[at], pieces[at + 1 : at + 4]
        shape = "".join(x if x in _ESCAPES else "w" for x in ahead)
        if at and not opened:
            raise InputError(f"the tree is followed by {piece[:20]!r}")
        if piece == ")":
            label, first, place = opened.pop()
            if label not in _ROOTS and first < len(parse.words):
                parse.spans[place:place] = unchained(first, len(parse.words) - 1, label)
        elif piece != "(":
            add(piece)
        elif shape.startswith(")") or (shape.startswith("w)") and _PENN_PHRASE.fullmatch(ahead[0])):
            raise InputError("the tree has brackets that hold no word")
        elif shape.startswith("w)"):
            add(ahead[0])
            at += 2
        elif shape == "ww)" and _is_tag(*ahead[:2]):
            add(ahead[1], ahead[0])
            at += 3
        else:
            is_labelled = shape.startswith("w")
            opened.append((ahead[0] if is_labelled else "", len(parse.words), len(parse.spans)))
            at += is_labelled
        at += 1
    if opened:
        raise InputError(f"the tree lacks {len(opened)} of its closing brackets")
    if not parse.words:
        raise InputError("the tree has no words")
    return parse


def format_tree(parse: Parse) -> str:
    """Writes a parse as a bracketed tree on one line. Its spans must not cross."""
    opening, closing = [""] * len(parse.words), collections.Counter(x.last for x in parse.spans)
    for span in sorted(parse.spans, key=lambda span: -span.last):
        opening[span.first] += f"({span.label} "
    leaves = (
        f"{opening[index]}({tag} {_ESCAPES.get(word, word)}){')' * closing[index]}"
        for index, (word, tag) in enumerate(zip(parse.words, parse.tags, strict=True))
    )
    return f"(TOP {' '.join(leaves)})"


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", ";;", "*x*"))


def tree_texts(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each tree's first line number and its text. Indented lines continue a tree."""
    lines: list[str] = []
    first = depth = 0
    for number, line in enumerate(read_lines(path), start=1):
        if line.isspace() or (depth <= 0 and is_comment(line)):
            continue
        if lines and (depth <= 0 or line.startswith("(")):
            yield first, " ".join(lines)
            lines, depth = [], 0
        first = first if lines else number
        lines.append(line.strip())
        depth += line.count("(") - line.count(")")
    if lines:
        yield first, " ".join(lines)
