"""Reads text, JSON Lines, CSV and TSV files as records."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax._errors import InputError

MAX_BYTES = 2 * 10**9
JSON_LINES, TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".md", *JSON_LINES, *TABLES)
_OTHER_FORMATS = (".json", ".parquet", ".gz", ".zip", ".xlsx", ".xls", ".docx", ".pdf", ".arrow")
_FORMATS = "Use plain text, JSON Lines (.jsonl), .csv or .tsv."


class Record(NamedTuple):
    text: str
    other_fields: dict[str, Any]
    line: int = 0  # where it starts; in plain text, its number among the units


def check_size(paths: Sequence[Path]) -> None:
    size = sum(path.stat().st_size for path in paths)
    if size > MAX_BYTES:
        raise InputError(
            f"The input is {size / 1e9:.1f} GB. It is held in memory, and the limit is "
            f"{MAX_BYTES / 1e9:.0f} GB: use a part of it."
        )


def read_records(
    path: Path, columns: Sequence[str], text_unit: str = "line", lists: bool = False
) -> Iterator[Record]:
    """A file's records, less blank rows. The text is in the first of `columns` that exists.

    With `lists`, that may be a JSON list of texts, which gives a record for each.
    """
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path}: {suffix} files can't be read. {_FORMATS}")
    content = _read_text(path)
    if suffix in JSON_LINES:
        return _json_lines(path, content, columns, lists)
    if suffix in TABLES:
        return _table(path, content, columns)
    separator = {"line": r"\n", "paragraph": r"\n\s*\n", "file": r"\Z"}[text_unit]
    texts = enumerate(re.split(separator, content), start=1)
    return (Record(text, {}, number) for number, text in texts if text.strip())


def _read_text(path: Path) -> str:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if "\0" in content:
        raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not content.strip():
        raise InputError(f"{path} is empty.")
    return content


def find_column(names: Collection[str], columns: Sequence[str]) -> str | None:
    """The name that matches a wanted column: exactly, or else in any case and spacing."""
    for column in columns:
        alike = [name for name in names if name.strip().casefold() == column.strip().casefold()]
        if alike:
            return column if column in alike else alike[0]
    return None


def no_column(place: str, names: Sequence[str], columns: Sequence[str]) -> InputError:
    wanted, found = " or ".join(map(repr, columns)), ", ".join(repr(n[:40]) for n in names[:30])
    return InputError(f"{place} has no column {wanted}. It has: {found or 'none'}.")


def _json_lines(path: Path, content: str, columns: Sequence[str], lists: bool) -> Iterator[Record]:
    for number, line in enumerate(content.split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place} is not JSON ({error.msg}). Each line must hold one whole object."
            ) from None
        if not isinstance(fields, dict):
            raise InputError(f'{place} must be an object, such as {{"{columns[0]}": "..."}}.')
        name = find_column(list(fields), columns)
        if name is None:
            raise no_column(place, list(fields), columns)
        value = fields.pop(name)
        for text in value if lists and value and isinstance(value, list) else [value]:
            if not isinstance(text, str):
                shown = json.dumps(text)[:40]
                raise InputError(f"{place}: {name!r} must be a string, not {shown}.")
            yield Record(text, fields, number)


def _table(path: Path, content: str, columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    first_line = re.search(r"^.*[^\s,;].*$|\Z", content, re.MULTILINE)
    assert first_line is not None
    # With one column the header has no separator, and the first of these stands.
    usual_first = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    unquoted = re.sub(r'"[^"]*"', "", first_line[0])
    delimiter = max(usual_first, key=unquoted.count)

    # A continuation starts with a space of its own, so spaces are padding only if the header's are.
    rows = _rows(path, content, delimiter, padded=f"{delimiter} " in unquoted)
    _, header = next(rows, (0, []))
    name = find_column(header, columns)
    if name is None:
        raise no_column(f"The first row of {path}", header, columns)
    if header.count(name) > 1:
        raise InputError(f"{path} has more than one column named {name!r}. Rename the others.")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= header.index(name):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put text that holds {delimiter!r} or a line break in double quotes."
            )
        fields = dict(zip(header, cells, strict=False))
        yield Record(fields.pop(name), fields, line)


def _rows(
    path: Path, content: str, delimiter: str, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't blank, each with the line that it starts on."""
    reader = csv.reader(
        io.StringIO(content), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a stray or unclosed double quote ({error}). "
            "Quote the whole cell, and double the quotes inside it."
        ) from None
