"""Reads samples to score, from our own files, the SSD-LM authors' files or plain text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.data.files import TABLES, USUAL, Reading, read_cells, read_records
from ssd_jax.data.objects import as_text, with_nested
from ssd_jax.data.parser import MOST_WORDS
from ssd_jax.data.prompts import PROMPT_COLUMNS
from ssd_jax.data.targets import Target, check_controls, parse_target
from ssd_jax.data.text_files import (
    Record,
    aligned_lines,
    check_size,
    find_column,
    no_column,
    read_lines,
)
from ssd_jax.utils.errors import InputError, located
from ssd_jax.utils.files import job_record_of

MAX_ENTRIES = 10**6
SAMPLE_COLUMNS = ("text", "string")
_GOLD_COLUMNS = ("gold", "gold_string")


class Attempt(NamedTuple):
    """A Diffusion-LM's target, and the words and gaps that a sample wrote for it."""

    target: Target
    words: tuple[str, ...]
    gaps: tuple[str, ...] | None = None


def attempt_of(fields: Mapping[str, Any], place: str) -> Attempt | None:
    """Reads a row's attempt, or returns None if it lacks a control, a target or its words."""
    words, gaps, control = (fields.get(name) for name in ("words", "gaps", "control"))
    if not (control and "target" in fields and isinstance(words, list)):
        return None
    with located(place):
        if not isinstance(gaps, list | None) or not isinstance(control, str):
            raise InputError("gaps must be a list, and control a string")
        if not all(isinstance(x, str) and x for x in words + (gaps or [])):
            raise InputError("words and gaps must be lists of strings that aren't empty")
        if len(words) > MOST_WORDS:
            raise InputError(f"a sample with a target can have at most {MOST_WORDS:,} words")
        controls = check_controls(control)
    target = parse_target(fields["target"], controls, place)
    return Attempt(target, tuple(words), None if gaps is None else tuple(gaps))


class Entry(NamedTuple):
    """One text to score, with whatever else is known about it."""

    text: str
    prompt: str = ""
    gold: tuple[str, ...] = ()  # human continuations; the first stands for human text
    label: str | int | None = None  # the label that a classifier should give it
    network_calls: int | None = None
    attempt: Attempt | None = None
    is_response: bool = False

    @property
    def context(self) -> str:
        """What the text is read after. A response stands by itself."""
        return "" if self.is_response else self.prompt


def groups_of(entries: Sequence[Entry]) -> list[list[int]]:
    """Groups the indices of the entries that share a prompt, gold continuations and target."""
    groups: dict[Any, list[int]] = {}
    for index, entry in enumerate(entries):
        target = entry.attempt and repr(entry.attempt.target.given)
        groups.setdefault((entry.prompt, entry.gold, target), []).append(index)
    return list(groups.values())


def as_gold(value: Any, place: str) -> tuple[str, ...]:
    is_one = isinstance(value, str | dict | int | float)
    texts = [as_text(value, "gold", place, numbers=True)] if is_one else value
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts)):
        raise InputError(f"{place}: gold must be a string or a list of them, not {value!r:.40}.")
    if not (filled := tuple(as_text(x, "gold", place) for x in texts if x.strip())):
        raise InputError(f"{place}: the gold text is empty. Fill it in, or remove the row.")
    return filled


def is_plain(path: Path, reading: Reading) -> bool:
    return reading.format_of(path) == ".text"


def lines_of(path: Path, reading: Reading) -> list[str]:
    """Every line of a text file, blank or not."""
    read_cells(path, SAMPLE_COLUMNS, reading)  # which refuses a file of another format
    return list(aligned_lines(path))


def read_entries(
    path: Path,
    columns: Sequence[str] = SAMPLE_COLUMNS,
    gold_column: str | None = None,
    label_column: str | None = None,
    reading: Reading = USUAL,
    prompt_column: str | None = None,
    is_aligned: bool = False,
) -> list[Entry]:
    """If the file `is_aligned` with others, a text file has a sample on each and every line."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    check_size([path])
    if job_record_of(path.resolve()).exists() or job_record_of(path).exists():
        rows = path.read_bytes().count(b"\n")
        raise InputError(
            f"{path} is from a job that is unfinished, and has {rows:,} rows so far. Run its "
            "command again to finish it, or copy it under another name to score those rows."
        )
    if is_plain(path, reading):
        records = _plain_records(path, reading, is_aligned)
    else:
        records = list(read_records(path, columns, reading, lists=True))
    has_one_column = reading.format_of(path) in TABLES and not any(x.other_fields for x in records)
    if has_one_column and '""' in map(str.strip, read_lines(path)):
        raise InputError(
            f"{path} has empty samples, which a table of one column would lose as blank rows. "
            "Add a column, such as an id, or use JSON Lines."
        )
    entries = entries_of(records, path, gold_column, label_column, prompt_column)
    check_not_a_list(path, [text for entry in entries for text in entry.gold], reading)
    return entries


def _plain_records(path: Path, reading: Reading, is_aligned: bool) -> list[Record]:
    """A blank line is an empty sample, since leaving it out would flatter the scores."""
    lines = lines_of(path, reading)
    if not is_aligned:
        if any(line.strip() in reading.separators for line in lines):
            return _parted_records(path, lines, reading.separators)
        while not lines[-1].strip():
            lines.pop()
    return [Record(line, {}, f"{path}, line {n}") for n, line in enumerate(lines, start=1)]


def _parted_records(path: Path, lines: Sequence[str], separators: Sequence[str]) -> list[Record]:
    """Samples of several lines. Two separators in a row have an empty one between them."""
    samples: list[list[str]] = [[]]
    for number, line in enumerate(lines, start=1):
        if line.strip() in separators:
            samples.append([])
        elif marker := next((x for x in separators if x in line), None):
            raise InputError(
                f"{path}, line {number} has {marker} beside text, so a line of it alone may be an "
                "empty sample, or may part longer ones. Remove the markers, or use JSON Lines."
            )
        else:
            samples[-1].append(line)
    texts = ["\n".join(each) for each in samples]
    texts = texts[not texts[0].strip() : len(texts) - (not texts[-1].strip())]
    return [Record(text, {}, f"{path}, sample {n}") for n, text in enumerate(texts, start=1)]


def check_not_a_list(path: Path, references: Sequence[str], reading: Reading) -> None:
    """pandas writes a list into a cell as Python spells it, which would be scored as one text."""
    lists = [re.fullmatch(r"""\[['"].*['"]\]""", x.strip(), re.DOTALL) for x in references]
    if reading.format_of(path) in TABLES and lists and all(lists):
        raise InputError(
            f"{path} has a list of references in each cell, which a table can't hold. "
            "Use JSON Lines, or give each reference a row."
        )


def entries_of(
    records: Sequence[Record],
    path: Path,
    gold_column: str | None,
    label_column: str | None,
    prompt_column: str | None = None,
) -> list[Entry]:
    if not 0 < len(records) <= MAX_ENTRIES:
        raise InputError(f"{path} has {len(records):,} texts. Give from 1 to {MAX_ENTRIES:,}.")
    gold_columns = [gold_column] if gold_column else _GOLD_COLUMNS
    prompt_columns = [*PROMPT_COLUMNS, *filter(None, [prompt_column])]
    # If any row has gold, all must, or the scores against gold would cover only part of the file.
    needs_gold = gold_column or any(find_column(x.other_fields, gold_columns) for x in records)

    def entry(record: Record) -> Entry:
        fields = with_nested(
            record.other_fields, [*gold_columns, *prompt_columns, label_column or ""]
        )
        place = record.place

        def field(names: Sequence[str], needed: object, default: Any = None) -> Any:
            name = find_column(fields, names)
            if name is None and needed:
                raise no_column(place, list(fields), names)
            return default if name is None else fields[name]

        prompt = as_text(field(prompt_columns, False, ""), "prompt", place)
        gold = as_gold(field(gold_columns, True), place) if needs_gold else ()
        label = field([label_column], True) if label_column else None
        if label_column and type(label) not in (str, int):
            raise InputError(f"{place}: a label is a name or an index, not {label!r:.40}.")
        calls = str(fields.get("network_calls"))
        count = int(calls) if calls.isdecimal() and len(calls) < 20 else None
        is_response = str(fields.get("is_response")).lower() == "true"
        return Entry(
            record.text, prompt, gold, label, count, attempt_of(fields, place), is_response
        )

    return [entry(record) for record in records]
