"""Reads a file of any format as records, a few at a time."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.data import objects
from ssd_jax.data.tables import read_table
from ssd_jax.data.text_files import Record, check_length, find_column, format_of, read_lines
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path

JSON, JSON_LINES, TABLES, PARQUET = ".json", (".jsonl", ".ndjson"), (".csv", ".tsv"), ".parquet"
_STRUCTURED = (JSON, *JSON_LINES, *TABLES, PARQUET)
SUFFIXES = (".txt", ".text", ".md", *_STRUCTURED)
_OTHER_FORMATS = (".xlsx", ".xls", ".docx", ".pdf", ".arrow", ".parquet.gz")
_ARCHIVES = (".zip", ".tar", ".tgz", ".xz", ".bz2", ".zst")
_FORMATS = "Use plain text, .json, .jsonl, .csv or .tsv, gzipped or not, or .parquet."
_LINES_LOOKED_AT = 20
# The Diffusion-LM authors' form of E2E: "name : Aromi | food : Italian||Aromi serves ...".
_ATTRIBUTES_AND_TEXT = re.compile(r"([^|:]+:[^|]*(?:\|[^|:]+:[^|]*)*)\|\|(.*)")


class Reading(NamedTuple):
    """The settings that say how files are read. `DataConfig` describes them."""

    format: str = "auto"
    quoting: str = "auto"
    text_unit: str = "line"

    def format_of(self, path: Path) -> str:
        suffix = format_of(path)
        return suffix if suffix in _STRUCTURED or self.format == "auto" else f".{self.format}"

    def acting_on(self, paths: Sequence[Path]) -> "Reading":
        """Resets each setting that would change nothing for these files."""
        has_plain = any(format_of(path) not in _STRUCTURED for path in paths)
        has_table = any(self.format_of(path) in TABLES for path in paths)
        return self._replace(
            format=self.format if has_plain else "auto",
            quoting=self.quoting if has_table else "auto",
        )

    def check_applies(self, paths: Sequence[Path]) -> None:
        if (acting := self.acting_on(paths)).format != self.format:
            raise InputError(
                f"The format {self.format} is for files such as .txt, whose ending doesn't say "
                "what they hold, and there is none."
            )
        if acting.quoting != self.quoting:
            raise InputError(f"The quoting {self.quoting} is for CSV and TSV, and there is none.")


USUAL = Reading()


def local_path(name: str, setting: str) -> Path:
    """Returns `name` as a path, refusing a URL. `setting` names it in the error."""
    if "://" in name:
        raise InputError(f"{setting} must be on a disk, not at {name}. Copy or mount it first.")
    return user_path(name)


def read_records(
    path: Path, columns: Sequence[str], reading: Reading = USUAL, lists: bool = False
) -> Iterator[Record]:
    """Yields a file's records, skipping blank rows. The text is in the first of `columns` found.

    With `lists`, that column may hold a JSON list of texts, which gives a record for each.
    """
    if format_of(path) in (*_OTHER_FORMATS, *_ARCHIVES):
        raise InputError(f"{path}: {format_of(path)} files can't be read. {_FORMATS}")
    suffix = reading.format_of(path)
    if suffix == PARQUET:
        return objects.records_of(objects.parquet_rows(path), columns, lists, has_nulls=True)
    if suffix in (JSON, *JSON_LINES):
        rows = objects.json_rows(path, columns) if suffix == JSON else objects.json_lines(path)
        return objects.records_of(rows, columns, lists)
    if suffix in TABLES:
        return read_table(path, columns, suffix == ".tsv", reading.quoting)
    if reading.format == "auto" and reading.text_unit == "line":
        filled = (line.strip() for line in read_lines(path) if not line.isspace())
        first = list(itertools.islice(filled, _LINES_LOOKED_AT))
        if all(map(_ATTRIBUTES_AND_TEXT.fullmatch, first)):
            return _attributes_and_texts(path, columns)
        if likely := _likely_format(first, columns):
            name, ending = likely
            raise InputError(
                f"{path} looks like {name}. To read it so, end its name in .{ending}, or set "
                f"data.format (or --format) to {ending}. To read it as it is, set that to text."
            )
    return _plain_text(path, reading.text_unit)


def _likely_format(lines: Sequence[str], columns: Sequence[str]) -> tuple[str, str] | None:
    """The name and the ending of the format that a text file's first lines are in, if any."""
    is_row = [re.match(r'[{\[]\s*"', line) and objects.is_json(line) for line in lines]
    if 2 * sum(map(bool, is_row)) > len(lines):
        return "JSON Lines", "jsonl"
    if re.match(r'\[\s*\{\s*"|\[\s*"[^"]*",|\[\n"|\{\n"', "\n".join(x[:500] for x in lines[:3])):
        return "JSON", "json"
    for delimiter in "\t,;|" if len(lines) > 1 else "":
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        header, *rows = csv.reader((x[:5000] for x in lines), delimiter=delimiter, quoting=quoting)
        if len(header) < 2 or not rows:
            continue
        is_even = all(len(x) == len(header) for x in rows)
        is_numbered = all(x[0].isdecimal() for x in rows)
        has_names = len(rows) > 1 and all(x.isascii() and x.isidentifier() for x in header)
        has_column = find_column(header, columns) and max(map(len, header)) <= 40
        if has_column or (is_even and (delimiter == "\t" or is_numbered or has_names)):
            ending = "tsv" if delimiter == "\t" else "csv"
            return "a table, whose first row must name its columns", ending
    return None


def _attributes_and_texts(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    """The attributes get the column and the spelling that they have in E2E's own files."""
    for line, _, place in _plain_text(path, "line"):
        if not (parts := _ATTRIBUTES_AND_TEXT.fullmatch(line.strip())):
            raise InputError(
                f"{place} isn't of the form field : value | ...||text, as the first lines are. "
                "To read the file as it is, set data.format (or --format) to text."
            )
        pairs = (each.partition(":") for each in parts[1].split("|"))
        attributes = ", ".join(f"{field.strip()}[{value.strip()}]" for field, _, value in pairs)
        if find_column(["mr"], columns):
            yield Record(attributes, {"ref": parts[2].strip()}, place)
        else:
            yield Record(parts[2].strip(), {"mr": attributes}, place)


def _plain_text(path: Path, text_unit: str) -> Iterator[Record]:
    lines = enumerate(read_lines(path), start=1)
    if text_unit == "line":
        filled = ((n, line.removesuffix("\n")) for n, line in lines if not line.isspace())
        yield from (Record(line, {}, f"{path}, line {n}") for n, line in filled)
        return
    units = itertools.groupby(lines, lambda each: text_unit == "paragraph" and each[1].isspace())
    for is_gap, unit in units:
        kept, size = [], 0
        for each in unit:
            kept.append(each)
            size += len(each[1])
            check_length(f"With data.text_unit={text_unit}, {path}", size)
        if not is_gap:
            yield Record("".join(line for _, line in kept), {}, f"{path}, line {kept[0][0]}")
