"""The lines of a user's file, its format, and the records that every format is read into."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.config.sections import CHAT_COLUMNS
from ssd_jax.utils.errors import InputError

MAX_BYTES = 2 * 10**9  # of input that is held in memory
MAX_CHARACTERS = 10**7  # of one text, for which a tokenizer needs about 100 bytes each


class Record(NamedTuple):
    """One text from a file, and the other columns of its row."""

    text: str
    other_fields: dict[str, Any]
    place: str = ""  # its file, and its line, row or entry there


class Cell(NamedTuple):
    """A record whose value is not yet known to be text."""

    value: Any
    other_fields: dict[str, Any]
    place: str
    column: str = ""


def check_size(paths: Sequence[Path]) -> None:
    size = sum(path.stat().st_size for path in paths)
    if size > MAX_BYTES:
        raise InputError(
            f"The input is {size / 1e9:.1f} GB. It is held in memory, and the limit is "
            f"{MAX_BYTES / 1e9:.0f} GB: use a part of it."
        )


def check_length(place: object, characters: int, most: int | None = None) -> None:
    if characters > (most := most or MAX_CHARACTERS):
        raise InputError(
            f"{place} has a line or a text of over {most:,} characters. Split it into shorter ones."
        )


def _open_zstd(path: Path) -> Any:
    import pyarrow  # unlike the zstandard package, it notices a file that is cut short

    return pyarrow.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def format_of(path: Path) -> str:
    """Returns the suffix that decides how the file is read, ignoring one such as .gz."""
    inner = Path(path.stem if is_compressed(path) else path).suffix.lower()
    return inner + path.suffix.lower() * (is_compressed(path) and inner == ".parquet")


def read_lines(path: Path, longest: int | None = None, newline: str | None = None) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, compressed or not. An empty file is an error."""
    number, is_blank = 0, True
    opener = _DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with io.TextIOWrapper(opener(path), encoding="utf-8-sig", newline=newline) as file:
            while line := file.readline((longest or MAX_CHARACTERS) + 1):
                if "\0" in line:
                    raise InputError(
                        f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8."
                    )
                check_length(path, len(line), longest)
                number, is_blank = number + 1, is_blank and line.isspace()
                yield line
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number}: this is not UTF-8. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Can't read {path}: {os.strerror(error.errno)}.") from None
        if "too much memory" in str(error):
            raise InputError(
                f"{path} was compressed with --long. Unpack it first, with `zstd -d --long=31`."
            ) from None
        raise InputError(
            f"{path} is not a whole {path.suffix} file ({error}). Copy it again."
        ) from None
    if is_blank:
        raise InputError(f"{path} is empty.")


def aligned_lines(path: Path) -> Iterator[str]:
    """Lines with no ends. A stray CR, as in WMT's files, must not shift those that follow it."""
    has_line_feeds = next(read_lines(path, newline="\n")).endswith("\n")
    return (x.rstrip("\r\n") for x in read_lines(path, newline="\n" if has_line_feeds else None))


def find_column(names: Collection[str], columns: Sequence[str]) -> str | None:
    """Finds the first of `columns` in `names`, exactly or ignoring case and outer spaces."""
    for column in columns:
        alike = [name for name in names if name.strip().casefold() == column.strip().casefold()]
        if alike:
            return column if column in alike else alike[0]
    return None


def no_column(place: str, names: Sequence[str], columns: Sequence[str]) -> InputError:
    columns = [x for x in columns if x not in CHAT_COLUMNS] or columns  # keeps the message short
    wanted, found = " or ".join(map(repr, columns)), ", ".join(repr(n[:40]) for n in names[:30])
    return InputError(f"{place} has no column {wanted}. It has: {found or 'none'}.")
