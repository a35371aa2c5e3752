"""Prompts: read from a file, or cut from documents along with their gold continuations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ssd_jax.data.files import USUAL, Reading, read_records
from ssd_jax.data.text_files import Record, check_size
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError

PROMPT_COLUMNS = ("prompt", "context_string")


def read_prompts(path: Path, reading: Reading = USUAL) -> list[Record]:
    if not path.exists():
        raise InputError(f"There is no file {path}. For one prompt, use --prompt.")
    check_size([path])
    records = list(read_records(path, [*PROMPT_COLUMNS, "text"], reading))
    if not records:
        raise InputError(f"{path} has no prompts.")
    return records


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
