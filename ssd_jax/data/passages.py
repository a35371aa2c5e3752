"""Cuts documents into passages of whole sentences, for models that take one text to a row."""

import re
from collections.abc import Iterator

from ssd_jax.data.words import split_words

_SENTENCE_END = re.compile(r"""(?:(?<=[.!?])|(?<=[.!?]["”']))\s+""")


def passages_of(document: str, most_words: int) -> Iterator[str]:
    """Words are counted as a treebank tokenizer does. A longer sentence is cut at its spaces."""
    passage: list[str] = []
    used = 0
    for sentence in _SENTENCE_END.split(" ".join(document.split())):
        is_long = len(split_words(sentence)) > most_words
        for piece in sentence.split() if is_long else [sentence]:
            size = len(split_words(piece))
            if passage and used + size > most_words:
                yield " ".join(passage)
                passage, used = [], 0
            passage, used = [*passage, piece], used + size
    if used:
        yield " ".join(passage)
