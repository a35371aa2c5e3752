"""Gives samples their references: by line from text files, or by prompt from files of pairs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ssd_jax.data.columns import pairs_in, text_columns
from ssd_jax.data.files import Reading, read_cells
from ssd_jax.data.objects import is_conversation
from ssd_jax.data.text_files import Cell, check_size
from ssd_jax.data.words import composed
from ssd_jax.evaluation.entries import Entry, check_not_a_list, lines_of
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)


def read_aligned(paths: Sequence[Path], reading: Reading) -> list[tuple[str, ...]]:
    """The references on each line of the files. A file with a blank line there has none to add."""
    check_size(paths)
    files = [lines_of(path, reading) for path in paths]
    count, longest = max((_filled(x), path) for x, path in zip(files, paths, strict=True))
    for path, lines in zip(paths, files, strict=True):
        if len(lines) < count:
            raise InputError(
                f"{path} has {len(lines):,} lines, and {longest} has {count:,}. "
                "Each file of references needs a line for each sample."
            )
    references = [tuple(x[n] for x in files if x[n].strip()) for n in range(count)]
    if () in references:
        raise InputError(
            f"Line {references.index(()) + 1} is blank in every file of references, "
            "so its sample would have none."
        )
    return references


def with_aligned(entries: Sequence[Entry], references: Sequence[tuple[str, ...]]) -> list[Entry]:
    """Blank lines after the last reference's are only the end of a file."""
    filled = _filled([x.prompt + x.text for x in entries])
    if not filled <= len(references) <= len(entries):
        count = filled if filled > len(references) else len(entries)
        raise InputError(
            f"there are {count:,} samples, and {len(references):,} lines of references. "
            "Each sample needs its own line, even if it is empty"
        )
    pairs = zip(entries, references, strict=False)
    return [entry._replace(gold=gold, is_response=True) for entry, gold in pairs]


def _filled(lines: Sequence[str]) -> int:
    """The number of the last line that isn't blank."""
    return max((n for n, line in enumerate(lines, start=1) if line.strip()), default=0)


def read_by_prompt(
    paths: Sequence[Path], column: str, prompt_column: str, reading: Reading
) -> dict[str, list[str]]:
    """Each prompt's references. A row may have one, or a list of them."""
    check_size(paths)
    references: dict[str, list[str]] = {}
    for path in paths:
        cells = read_cells(path, text_columns(column, prompt_column), reading)
        pairs = [x for x in pairs_in(_singly(cells), prompt_column) if x[1].strip()]
        if not pairs:
            raise InputError(f"{path} has no text in the column {column!r}.")
        check_not_a_list(path, [text for _, text in pairs], reading)
        for prompt, text in pairs:
            references.setdefault(_key(prompt), []).append(text.strip())
    return references


def _singly(cells: Iterator[Cell]) -> Iterator[Cell]:
    for cell in cells:
        is_list = isinstance(cell.value, list) and not is_conversation(cell.value)
        yield from (cell._replace(value=x) for x in (cell.value if is_list else [cell.value]))


def _key(prompt: str) -> str:
    return composed(prompt).strip()


def with_references(entries: Sequence[Entry], references: Mapping[str, list[str]]) -> list[Entry]:
    """Gives each sample its prompt's references as its gold."""
    prompts = [_key(entry.prompt) for entry in entries]
    if not any(prompts) and "" not in references:
        raise InputError(
            "the samples have no prompts by which to find their references. Give them a prompt "
            "column, or give the references as text files with a line for each sample"
        )
    if lacking := [x for x in prompts if x not in references]:
        raise InputError(
            f"the references lack {len(lacking):,} samples' prompts, such as {lacking[0]!r:.80}"
        )
    if unanswered := len(references.keys() - set(prompts)):
        log.warning(
            f"{unanswered:,} of {len(references):,} prompts with references have no sample."
        )
    pairs = zip(entries, prompts, strict=True)
    return [x._replace(gold=tuple(references[prompt]), is_response=True) for x, prompt in pairs]
