"""Reads a file of any format as records, a few at a time."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ssd_jax.data import objects, text_files
from ssd_jax.data.tables import read_table
from ssd_jax.data.text_files import Cell, Record, check_length, find_column, format_of, read_lines
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path

JSON, JSON_LINES, TABLES, PARQUET = ".json", (".jsonl", ".ndjson"), (".csv", ".tsv"), ".parquet"
_STRUCTURED = (JSON, *JSON_LINES, *TABLES, PARQUET)
SUFFIXES = (".txt", ".text", ".md", *_STRUCTURED)
_OTHER_FORMATS = (".xlsx", ".xls", ".docx", ".pdf", ".arrow")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4")
_FORMATS = (
    "Use plain text, .json, .jsonl, .csv or .tsv, which may be compressed as .gz, .bz2, .xz or "
    ".zst, or use .parquet."
)
# The Diffusion-LM authors' form of E2E: "name : Aromi | food : Italian||Aromi serves ...".
ATTRIBUTES_AND_TEXT = re.compile(r"([^|:]+:[^|]*(?:\|[^|:]+:[^|]*)*)\|\|(.*)")
_ATTRIBUTES = "mr"  # their column in E2E's own files


class Reading(NamedTuple):
    """The settings that say how files are read. `DataConfig` describes them."""

    format: str = "auto"
    quoting: str = "auto"
    text_unit: str = "line"
    separators: tuple[str, ...] = ("<|endoftext|>", "<|end_of_text|>")  # lines between documents

    def format_of(self, path: Path) -> str:
        suffix = format_of(path)
        if suffix in _STRUCTURED:
            return suffix
        return ".text" if self.format == "auto" else f".{self.format}"

    def with_column(self, column: str) -> "Reading":
        """To name the column mr is to ask for attributes||text, as no other text file has it."""
        is_asked = self.format == "auto" and column == _ATTRIBUTES
        return self._replace(format="attributes") if is_asked else self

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
    for value, fields, place, column in read_cells(path, columns, reading):
        for text in value if lists and value and isinstance(value, list) else [value]:
            yield Record(objects.as_text(text, column, place), fields, place)


def read_cells(path: Path, columns: Sequence[str], reading: Reading = USUAL) -> Iterator[Cell]:
    """Like `read_records`, but a value may be anything that the file's format can hold."""
    _check_readable(path)
    suffix = reading.with_column(columns[0] if columns else "").format_of(path)
    if suffix == PARQUET:
        return objects.cells_of(objects.parquet_rows(path), columns, has_nulls=True)
    if suffix in (JSON, *JSON_LINES):
        rows = objects.json_rows(path, columns) if suffix == JSON else objects.json_lines(path)
        return objects.cells_of(rows, columns)
    if suffix in TABLES:
        return read_table(path, columns, suffix == ".tsv", reading.quoting)
    if suffix == ".attributes":
        return _attributes_and_texts(path, columns)
    if reading.format == "auto" and reading.text_unit == "line":
        _refuse_ambiguous(path, columns)
    return _plain_text(path, reading)


def parallel_lines(prompts: Path, responses: Path) -> Iterator[tuple[str, str]]:
    """Pairs each line of one file with the same line of the other. Blank lines count."""
    counts, filled = [], 0
    for path in (prompts, responses):
        _check_readable(path)
        if format_of(path) in _STRUCTURED:
            raise InputError(
                f"data.prompt_path pairs the lines of two text files, and {path} is not one. "
                "For a table or JSON, set data.prompt_column instead."
            )
        for count, line in enumerate(text_files.aligned_lines(path), start=1):
            filled = max(filled, count) if line.strip() else filled
        counts.append(count)
    if filled > min(counts):
        raise InputError(
            f"{prompts} has {counts[0]:,} lines, and {responses} has {counts[1]:,}. "
            "Each prompt needs its response on the same line of the other file."
        )
    pairs = zip(*map(text_files.aligned_lines, (prompts, responses)), strict=False)
    return itertools.islice(pairs, filled)


def _check_readable(path: Path) -> None:
    suffix = format_of(path)
    if suffix in (*_OTHER_FORMATS, *_ARCHIVES) or suffix.startswith(f"{PARQUET}."):
        raise InputError(f"{path}: {suffix} files can't be read. {_FORMATS}")


def _refuse_ambiguous(path: Path, columns: Sequence[str]) -> None:
    """A text file that opens as JSON does, or with a header of the wanted column, may be either."""
    filled = filter(None, map(str.strip, read_lines(path)))
    first, second = next(filled), next(filled, "")
    names = [name.strip('"') for name in re.split(r"[\t,;|]", first)]
    if re.match(r'[{\[]\s*"', first) and objects.is_json(first):
        name, ending = "JSON Lines", "jsonl"
    elif re.match(r'\[\s*\{\s*("|$)|[{\[]\n"', f"{first}\n{second}"):
        name, ending = "JSON", "json"
    elif second and len(names) > 1 and max(map(len, names)) <= 40 and find_column(names, columns):
        name, ending = "a table", "tsv" if "\t" in first else "csv"
    else:
        return
    raise InputError(
        f"{path} looks like {name}. To read it so, end its name in .{ending}, or set "
        f"data.format (or --format) to {ending}. To read it as it is, set that to text."
    )


def _attributes_and_texts(path: Path, columns: Sequence[str]) -> Iterator[Cell]:
    """The attributes get the column and the spelling that they have in E2E's own files."""
    for line, _, place, _ in _plain_text(path, Reading(separators=())):
        if not (parts := ATTRIBUTES_AND_TEXT.fullmatch(line.strip())):
            raise InputError(f"{place} isn't of the form field : value | ...||text.")
        pairs = (each.partition(":") for each in parts[1].split("|"))
        attributes = ", ".join(f"{field.strip()}[{value.strip()}]" for field, _, value in pairs)
        if find_column([_ATTRIBUTES], columns):
            yield Cell(attributes, {"ref": parts[2].strip()}, place, _ATTRIBUTES)
        else:
            yield Cell(parts[2].strip(), {_ATTRIBUTES: attributes}, place, "ref")


def _plain_text(path: Path, reading: Reading) -> Iterator[Cell]:
    unit, lines = reading.text_unit, enumerate(read_lines(path), start=1)

    def is_gap(line: str) -> bool:
        return line.strip() in reading.separators or (unit != "file" and line.isspace())

    if unit == "line" and not _has_separator(path, reading):
        filled = ((n, line.removesuffix("\n")) for n, line in lines if not is_gap(line))
        yield from (Cell(line, {}, f"{path}, line {n}", "text") for n, line in filled)
        return
    unit = "file" if unit == "line" else unit
    for is_between, document in itertools.groupby(lines, lambda each: is_gap(each[1])):
        kept, size = [], 0
        for each in () if is_between else document:
            kept.append(each)
            size += len(each[1])
            check_length(f"With data.text_unit={reading.text_unit}, {path}", size)
        if (text := "".join(line for _, line in kept)).strip():
            yield Cell(text.removesuffix("\n"), {}, f"{path}, line {kept[0][0]}", "text")


def _has_separator(path: Path, reading: Reading) -> bool:
    """Looks only as far as the longest document would reach."""
    size = 0
    for line in read_lines(path):
        if line.strip() in reading.separators:
            return True
        if (size := size + len(line)) > text_files.MAX_CHARACTERS:
            break
    return False
