"""Reads a corpus as releases up to 0.2 did, so that a run which one of them began can resume."""

import glob
import itertools
from pathlib import Path

from ssd_jax.data.files import ATTRIBUTES_AND_TEXT, JSON, SUFFIXES, Reading, local_path
from ssd_jax.data.folders import is_stored
from ssd_jax.data.text_files import format_of, is_compressed, read_lines
from ssd_jax.utils.errors import InputError


def find_files(pattern: str) -> list[Path]:
    """They took cards and licences for text, and read a file again for each link to it."""
    path = local_path(pattern, "data.path")
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    files = {x for each in matches for x in (_files_in(each) if each.is_dir() else [each])}
    if not files:
        raise InputError(f"No file of text is at {pattern}")
    return sorted(files)


def _files_in(folder: Path) -> list[Path]:
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    files = (x for x in paths if x.is_file() and format_of(x) in SUFFIXES)
    files = (x for x in files if not any(map(is_stored, (x, *x.parents))))
    kept = [x for x in files if not is_compressed(x) or x.suffix.lower() == ".gz"]
    plain = [path for path in kept if format_of(path) != JSON or is_compressed(path)]
    has_text = any(path.stem.lower() != "readme" for path in plain)
    return plain if has_text else sorted(set(kept) - set(plain)) or plain


def reading_of(path: Path, reading: Reading) -> Reading:
    """They told attributes||text by the first lines, and knew no line that parts documents."""
    is_default = (reading.format, reading.text_unit) == ("auto", "line")
    if is_default and reading.format_of(path) == ".text":
        first = itertools.islice(filter(None, map(str.strip, read_lines(path))), 20)
        is_attributes = all(map(ATTRIBUTES_AND_TEXT.fullmatch, first))
        reading = reading._replace(format="attributes" if is_attributes else "text")
    return reading._replace(separators=())
