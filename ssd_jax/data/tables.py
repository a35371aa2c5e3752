"""Reads CSV and TSV files."""

import collections
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssd_jax.data import text_files
from ssd_jax.data.text_files import Cell, find_column, no_column, read_lines
from ssd_jax.utils.errors import InputError

_SETTING = "data.quoting (or --quoting)"


def read_table(path: Path, columns: Sequence[str], is_tsv: bool, quoting: str) -> Iterator[Cell]:
    csv.field_size_limit(text_files.MAX_CHARACTERS)
    first_line = next((line for line in read_lines(path) if re.search(r"[^\s,;]", line)), "")
    # With one column the header has no separator, and the first of these is assumed.
    unquoted = re.sub(r'"[^"]*"', "", first_line)
    delimiter = max("\t,;|" if is_tsv else ",;\t|", key=unquoted.count)
    delimiter = "\t" if is_tsv and "\t" in unquoted else delimiter
    if quoting == "auto":
        has_quoting = delimiter != "\t" or '"' in first_line
        quoting = "csv" if has_quoting else _quoting_of_tsv(path, 1 + first_line.count("\t"))

    # A continuation starts with a space of its own, so spaces are padding only if the header's are.
    rows = _rows(path, delimiter, quoting, padded=f"{delimiter} " in unquoted)
    _, header = next(rows, (0, []))
    name = find_column(header, columns)
    if name is None:
        raise no_column(f"The first row of {path}", header, columns)
    for twice in (each for each in header if each.strip() and header.count(each) > 1):
        raise InputError(f"{path} has more than one column named {twice!r}. Rename the others.")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= header.index(name):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put text that holds {delimiter!r} or a line break in double quotes"
                + (f", and set {_SETTING} to csv." if quoting == "none" else ".")
            )
        fields = dict(zip(header, cells, strict=False))
        yield Cell(fields.pop(name), fields, f"{path}, line {line}", name)


def _rows(
    path: Path, delimiter: str, quoting: str, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that isn't blank, with the line that it starts on."""
    reader = csv.reader(
        read_lines(path),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=padded,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a stray or unclosed double quote ({error}). Quote the whole "
            f"cell, and double the quotes inside it. Or set {_SETTING} to none, if all are text."
        ) from None


def _quoting_of_tsv(path: Path, width: int) -> str:
    """Spreadsheets quote a TSV's cells, and most corpora don't. One that fits both is refused."""
    first_quoted, needs_quoting = 0, False
    for line, cells in _rows(path, "\t", "none", padded=False):
        quoted = [cell for cell in cells if cell.startswith('"')]
        first_quoted = first_quoted or line * bool(quoted)
        needs_quoting |= len(cells) != width and any('"' in cell for cell in cells)
        needs_quoting |= any('""' in cell[1:] for cell in quoted)
    if not first_quoted:
        return "none"
    try:
        collections.deque(_rows(path, "\t", "csv", padded=False), maxlen=0)
    except InputError:
        return "none"
    if not needs_quoting:
        raise InputError(
            f"{path}, line {first_quoted} opens a double quote that may be text, or may enclose a "
            f"cell. Set {_SETTING} to none if quotes are text, or to csv if they enclose cells."
        )
    return "csv"
