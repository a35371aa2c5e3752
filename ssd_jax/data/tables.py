"""Reads CSV and TSV files."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssd_jax.data import text_files
from ssd_jax.data.text_files import Record, find_column, no_column, read_lines
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_SETTING = "data.quoting (or --quoting)"
_EITHER_WAY = f"Set {_SETTING} to none if the quotes are text, or to csv if they enclose cells."


def read_table(path: Path, columns: Sequence[str], is_tsv: bool, quoting: str) -> Iterator[Record]:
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
    if header.count(name) > 1:
        raise InputError(f"{path} has more than one column named {name!r}. Rename the others.")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= header.index(name):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put text that holds {delimiter!r} or a line break in double quotes"
                + (f", and set {_SETTING} to csv." if quoting == "none" else ".")
            )
        fields = dict(zip(header, cells, strict=False))
        yield Record(fields.pop(name), fields, f"{path}, line {line}")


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
    """Spreadsheets and pandas quote a TSV's cells, and most corpora don't. The rows tell which."""
    lines: list[str] = []  # of the row that is being read

    def noted() -> Iterator[str]:
        for line in read_lines(path):
            lines.append(line)
            yield line

    reader = csv.reader(noted(), delimiter="\t", strict=True)
    merged, doubtful, has_bare_quote = 0, 0, False  # the first two are line numbers
    try:
        for cells in reader:
            plain = [line.removesuffix("\n").split("\t") for line in lines if not line.isspace()]
            has_quote, first = '"' in "".join(cells), reader.line_num - len(lines) + 1
            fit = [len(each) == width for each in plain]
            if plain in ([cells], []):
                has_bare_quote |= has_quote
            elif not all(fit) or (has_quote and '""' in "".join(lines)):
                if not (len(fit) > 1 and width > 1 and fit[0] and fit[-1]):
                    return "csv"
                doubtful = doubtful or first
            elif has_quote or len(cells) != width:
                has_bare_quote = True
            elif len(lines) > 1:
                merged = merged or first
            elif "," not in lines[0]:  # Excel quotes a cell for that
                doubtful = doubtful or first * any(cells)
            lines.clear()
    except csv.Error:
        return "none"
    if has_bare_quote:
        return "none"
    if merged and width > 1:
        raise InputError(
            f"{path}, line {merged} opens a double quote that a later line closes, and each of "
            f"those lines would also do as a row. {_EITHER_WAY}"
        )
    if line := merged or doubtful:
        log.warning(f"{path}, line {line}: the double quotes are taken as a cell's. {_EITHER_WAY}")
    return "csv"
