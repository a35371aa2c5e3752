"""Prompts: read from a file, or cut from documents along with their gold continuations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ssd_jax.config.sections import CHAT_COLUMNS
from ssd_jax.data import columns
from ssd_jax.data.files import USUAL, Reading, read_cells
from ssd_jax.data.objects import as_text, is_conversation
from ssd_jax.data.text_files import Cell, Record, check_size
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError

PROMPT_COLUMNS = ("prompt", "context_string")


def read_prompts(path: Path, reading: Reading = USUAL, column: str | None = None) -> list[Record]:
    """With a `column`, the file may be one of pairs, so a prompt that recurs is taken once."""
    if not path.exists():
        raise InputError(f"There is no file {path}. For one prompt, use --prompt.")
    check_size([path])
    if column:
        records = list(_in_column(path, reading, column))
    else:
        cells = read_cells(path, [*PROMPT_COLUMNS, "text", *CHAT_COLUMNS], reading)
        records = [Record(_prompt_in(x), x.other_fields, x.place) for x in cells]
    if not records:
        raise InputError(f"{path} has no prompts.")
    if not column:
        return records
    distinct: dict[str, Record] = {}
    for text, fields, place in records:
        first = distinct.setdefault(text, Record(text, fields, place))
        agreed = {k: x for k, x in first.other_fields.items() if k in fields and fields[k] == x}
        distinct[text] = first._replace(other_fields=agreed)
    return list(distinct.values())


def _prompt_in(cell: Cell) -> str:
    if is_conversation(cell.value):
        return columns.prompt_in(cell)
    return as_text(cell.value, cell.column, cell.place)


def _in_column(path: Path, reading: Reading, column: str) -> Iterator[Record]:
    """The prompts as training reads them, which may be of several columns, or conversations."""
    cells = read_cells(path, [column, column.partition(",")[0]], reading)
    if "," not in column:
        return (Record(columns.prompt_in(x), x.other_fields, x.place) for x in cells)
    rows = [x._replace(value="", other_fields={x.column: x.value, **x.other_fields}) for x in cells]
    pairs = zip(rows, columns.pairs_in(rows, column), strict=True)
    return (Record(prompt, row.other_fields, row.place) for row, (prompt, _) in pairs)


def cut_prompts(
    documents: Sequence[str], tokenizer: Tokenizer, prompt_tokens: int, gold_tokens: int, seed: int
) -> Iterator[dict[str, str] | None]:
    """Yields a prompt and its gold from each distinct document, shuffled; None if too short."""
    distinct = list(dict.fromkeys(documents))
    for index in np.random.default_rng(seed).permutation(len(distinct)):
        document = distinct[index]
        ends = [0, *tokenizer.token_ends(document)]
        middle, end = (ends[min(n, len(ends) - 1)] for n in np.cumsum([prompt_tokens, gold_tokens]))
        prompt = document[:middle].rstrip()  # the sampler ignores space after a prompt
        gold = document[len(prompt) : end]
        yield {"prompt": prompt, "gold": gold} if gold.strip() else None
