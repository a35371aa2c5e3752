"""Reads samples to score, from our own files, the SSD-LM authors' files or plain text."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.data.files import JSON, JSON_LINES, PARQUET, TABLES, USUAL, Reading, read_records
from ssd_jax.data.objects import as_text, with_nested
from ssd_jax.data.parser import MOST_WORDS
from ssd_jax.data.prompts import PROMPT_COLUMNS
from ssd_jax.data.targets import Target, check_controls, parse_target
from ssd_jax.data.text_files import (
    Record,
    check_size,
    find_column,
    no_column,
    read_lines,
)
from ssd_jax.utils.errors import InputError, located
from ssd_jax.utils.files import job_record_of

log = logging.getLogger(__name__)

MAX_ENTRIES = 10**6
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


def with_references(entries: Sequence[Entry], references: Mapping[str, list[str]]) -> list[Entry]:
    """Gives each sample its prompt's references as its gold."""
    if lacking := [x.prompt for x in entries if x.prompt.strip() not in references]:
        raise InputError(
            f"the references lack {len(lacking):,} samples' prompts, such as {lacking[0]!r:.80}"
        )
    if unanswered := len(references.keys() - {x.prompt.strip() for x in entries}):
        log.warning(
            f"{unanswered:,} of {len(references):,} prompts with references have no sample."
        )
    return [x._replace(gold=tuple(references[x.prompt.strip()]), is_response=True) for x in entries]


def as_gold(value: Any, place: str) -> tuple[str, ...]:
    texts = [as_text(value, "gold", place)] if isinstance(value, str | dict) else value
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts)):
        raise InputError(f"{place}: gold must be a string or a list of them, not {value!r:.40}.")
    if not (filled := tuple(as_text(x, "gold", place) for x in texts if x.strip())):
        raise InputError(f"{place}: the gold text is empty. Fill it in, or remove the row.")
    return filled


def read_entries(
    path: Path,
    columns: Sequence[str] = ("text", "string"),
    gold_column: str | None = None,
    label_column: str | None = None,
    reading: Reading = USUAL,
) -> list[Entry]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    check_size([path])
    if job_record_of(path.resolve()).exists() or job_record_of(path).exists():
        rows = path.read_bytes().count(b"\n")
        raise InputError(
            f"{path} is from a job that is unfinished, and has {rows:,} rows so far. Run its "
            "command again to finish it, or copy it under another name to score those rows."
        )
    records = list(read_records(path, columns, reading, lists=True))
    entries = entries_of(records, path, gold_column, label_column)
    suffix = reading.format_of(path)
    if suffix not in (JSON, *JSON_LINES, PARQUET) and not records[0].other_fields:
        _warn_of_blank_lines(path, [record.text for record in records], suffix in TABLES)
    return entries


def _warn_of_blank_lines(path: Path, texts: Sequence[str], has_header: bool) -> None:
    """They may be empty samples."""
    lines = sum(1 for _ in read_lines(path)) - has_header
    if blank := lines - sum(1 + text.count("\n") for text in texts):
        log.warning(
            f"Blank lines in {path}, which are not read as samples: {blank:,}. "
            "To have empty samples counted, use JSON Lines."
        )


def entries_of(
    records: Sequence[Record], path: Path, gold_column: str | None, label_column: str | None
) -> list[Entry]:
    if not 0 < len(records) <= MAX_ENTRIES:
        raise InputError(f"{path} has {len(records):,} texts. Give from 1 to {MAX_ENTRIES:,}.")
    gold_columns = [gold_column] if gold_column else _GOLD_COLUMNS
    # If any row has gold, all must, or the scores against gold would cover only part of the file.
    needs_gold = gold_column or any(find_column(x.other_fields, gold_columns) for x in records)

    def entry(record: Record) -> Entry:
        fields = with_nested(record.other_fields, [*gold_columns, label_column or ""])
        place = record.place

        def field(names: Sequence[str], needed: object, default: Any = None) -> Any:
            name = find_column(fields, names)
            if name is None and needed:
                raise no_column(place, list(fields), names)
            return default if name is None else fields[name]

        prompt = as_text(field(PROMPT_COLUMNS, False, ""), "prompt", place)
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
