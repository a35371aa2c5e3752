"""Reads rows that are objects: JSON Lines, a JSON array, and Parquet."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ssd_jax.data.text_files import Cell, check_length, find_column, no_column, read_lines
from ssd_jax.utils.errors import InputError, explained

MAX_JSON_CHARACTERS = 5 * 10**8  # of one value, which is parsed whole
_DEEPEST = 100
_PARQUET_ROWS = 256  # read at a time

Rows = Iterator[tuple[str, Any]]  # each row's place, and its value


class _Decimal(float):
    """A number that remembers how the file spells it, since 1.50 as an answer is not 1.5."""

    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> Self:
        number = cls(spelling)
        number.spelling = spelling
        return number


_DECODER = json.JSONDecoder(parse_float=_Decimal.parse)


def parse_json(source: object, first_line: int, text: str) -> Any:
    """Parses `text`, which begins at that line of `source`."""
    try:
        value = _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{source}, line {line} is not JSON ({error.msg}).") from None
    except ValueError:
        raise InputError(f"{source}, line {first_line} has a number that is too long.") from None
    except RecursionError:
        is_too_deep = True
    else:
        is_too_deep = text.count("[") + text.count("{") > _DEEPEST and _is_too_deep(value)
    if is_too_deep:
        raise InputError(f"{source}, line {first_line} is nested more than {_DEEPEST} deep.")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        inside = (
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        )
        level = list(itertools.chain.from_iterable(inside))
    return bool(level)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def json_lines(path: Path) -> Rows:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip() in ("[", "{"):
            raise InputError(
                f"{path}, line {number} is not JSON by itself. "
                "If the file is one JSON array, give it a name that ends in .json."
            )
        if not line.isspace():
            yield f"{path}, line {number}", parse_json(path, number, line)


def json_rows(path: Path, columns: Sequence[str]) -> Rows:
    """The entries of an array. Many files named .json are JSON Lines, and are read as that."""
    filled = (line for line in read_lines(path, MAX_JSON_CHARACTERS) if not line.isspace())
    first, *others = itertools.islice(filled, 2)
    if others and is_json(first):
        yield from json_lines(path)
        return
    lines, size = [], 0
    for line in read_lines(path, MAX_JSON_CHARACTERS):
        lines.append(line)
        check_length(path, size := size + len(line), MAX_JSON_CHARACTERS)
    whole = parse_json(path, 1, "".join(lines))
    for number, entry in enumerate(_entries(whole, columns), start=1):
        yield f"{path}, entry {number}", entry


def _entries(whole: Any, columns: Sequence[str]) -> Iterable[Any]:
    """The rows of an array, of an object that wraps one, or of an object of columns."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    if (name := find_column(whole, columns)) is None:
        arrays = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
        return arrays[0] if len(arrays) == 1 else [whole]
    first, values = whole[name], list(whole.values())
    if isinstance(first, dict) and "text" not in first:  # pandas keys each column by the index
        if all(isinstance(x, dict) and x.keys() == first.keys() for x in values):
            return ({column: x[key] for column, x in whole.items()} for key in first)
    elif is_conversation(first):
        return [whole]
    elif all(isinstance(x, list) and len(x) == len(values[0]) for x in values):
        return (dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True))
    return [whole]


def parquet_rows(path: Path) -> Rows:
    from pyarrow import parquet  # imported late, so that --help is quick

    with (
        explained(f"Can't read {path} as Parquet"),
        parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
        yield from ((f"{path}, row {n}", row) for n, row in enumerate(rows, start=1))


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})


def as_text(value: Any, name: str, place: str, numbers: bool = False) -> str:
    """Checks a field's text. It may be nested, as in RealToxicityPrompts: {"text": "..."}.

    With `numbers`, as for an answer, a number, true or false is the text that spells it.
    """
    text = value.get("text", value) if isinstance(value, dict) else value
    if numbers and (isinstance(text, int) or (isinstance(text, float) and math.isfinite(text))):
        return text.spelling if isinstance(text, _Decimal) else json.dumps(text)
    if not isinstance(text, str):
        shown = json.dumps(text, default=repr)[:40]
        raise InputError(f"{place}: {name!r} must be a string, not {shown}.")
    check_length(place, len(text))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: {name!r} holds half of a surrogate pair, as when an emoji is cut in two."
        ) from None
    return text


def with_nested(fields: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """If a column is named as outer.inner, such as translation.en, spreads out that object."""
    spread: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, dict) and any(column.startswith(f"{name}.") for column in columns):
            spread |= with_nested({f"{name}.{key}": x for key, x in value.items()}, columns)
        else:
            spread[name] = value
    return spread


def cells_of(
    rows: Iterable[tuple[str, Any]], columns: Sequence[str], has_nulls: bool = False
) -> Iterator[Cell]:
    """With `has_nulls`, as in a table, a null stands for an empty cell."""
    for place, fields in rows:
        if isinstance(fields, list) and [type(each) for each in fields] == [str]:
            fields = fields[0]  # as the Diffusion-LM authors keep ROCStories
        if isinstance(fields, str) or is_conversation(fields):
            fields = {columns[0]: fields}
        if not isinstance(fields, dict):
            raise InputError(f'{place} must be an object, such as {{"{columns[0]}": "..."}}.')
        name = find_column(fields := with_nested(fields, columns), columns)
        if name is None:
            raise no_column(place, list(fields), columns)
        value = fields.pop(name)
        if isinstance(value, dict):
            fields |= {f"{name}.{key}": x for key, x in value.items() if key != "text"}
        yield Cell("" if value is None and has_nulls else value, fields, place, name)
