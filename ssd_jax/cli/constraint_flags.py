"""The sampling command's flags for stop strings and lexical constraints, some from columns."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ssd_jax.data.objects import is_json
from ssd_jax.data.text_files import Record, find_column, no_column
from ssd_jax.utils.errors import InputError

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def _words(text: str) -> list[str]:
    return [word for word in text.split(",") if word.strip()] or [text]


def _unescaped(text: str) -> str:
    """A shell makes it hard to type a line break."""
    return re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], text)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("lexical constraints, which every sample meets").add_argument
    for flag, rule in (("--require", "must appear"), ("--ban", "must not appear")):
        meaning = f"words or phrases that {rule}, separated by commas; a|b is either word"
        add(flag, type=_words, action="extend", default=[], metavar="WORDS", help=meaning)
    add("--length", type=int, nargs=2, metavar=("MIN", "MAX"), help="end after MIN to MAX tokens")
    meaning = 'the whole text, with gaps: "The ___ is near the river."; may be repeated'
    add("--template", action="append", help=meaning)
    for name in _READERS:
        meaning = f"the column of --prompts that has each prompt's --{name}"
        add(f"--{name}_column", metavar="NAME", help=meaning)
    meaning = r"end a sample before this text, where \n is a line break; may be repeated"
    add("--stop", type=_unescaped, action="append", metavar="TEXT", help=meaning)


def arguments(args: argparse.Namespace, records: Sequence[Record]) -> dict[str, Any]:
    """`generate`'s arguments. A column's words are added to those of --require or --ban."""
    found = {name: getattr(args, name) for name in (*_READERS, "stop")}
    for name, read in _READERS.items():
        if (column := getattr(args, f"{name}_column")) is None:
            continue
        if not args.prompts:
            raise InputError(f"--{name}_column is for --prompts.")
        values = [_cell(each, column, read) for each in records]
        if read is _listed_words:
            values = [found[name] + each for each in values]
        elif found[name]:
            raise InputError(f"Give --{name} or --{name}_column, not both.")
        found[name] = values
    return found


def _cell(record: Record, column: str, read: Callable[[Any], Any]) -> Any:
    if (name := find_column(record.other_fields, [column])) is None:
        raise no_column(record.place, list(record.other_fields), [column])
    value = record.other_fields[name]
    try:
        return read(value)
    except ValueError as error:
        shown = json.dumps(value, default=repr)[:40]
        raise InputError(f"{record.place}: {name!r} must be {error}, not {shown}.") from None


def _listed_words(value: Any) -> list[str]:
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        value = json.loads(value) if is_json(value) else {}  # such as pandas's ['a', 'b']
    if value is None or isinstance(value, str):
        return [word for word in (value or "").split(",") if word.strip()]
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return value
    raise ValueError("words with commas between them, or a JSON list of strings")


def _length(value: Any) -> list[int]:
    text = value if isinstance(value, str) else json.dumps(value, default=repr)
    if not (match := re.fullmatch(r"[\s\[(]*(\d{1,9})[\s,]+(\d{1,9})[\s\])]*", text)):
        raise ValueError("the fewest tokens and the most, as in 8 20")
    return list(map(int, match.groups()))


def _template(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a text with ___ for each gap")
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "require": _listed_words,
    "ban": _listed_words,
    "length": _length,
    "template": _template,
}
