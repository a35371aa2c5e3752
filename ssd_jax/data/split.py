"""Fingerprints a corpus, and chooses its held-out documents, by their hashes."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from ssd_jax.config.sections import DataConfig
from ssd_jax.data.pairs import Document, texts_of
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError

_OPENING_DOCUMENTS, _OPENING_CHARACTERS = 10**6, 5 * 10**7
_SPACE_BEFORE_A_MARK, _ACCENTS = re.compile(" (?=[.,;:!?])"), re.compile("[\u0300-\u036f]")

# Which documents count as copies: equal ones, those that also differ in their Unicode form or their
# spaces, or those that also differ in case and accents.
Copies = Literal["exact", "tidied", "uncased"]


def digest(document: Document) -> bytes:
    # UTF-8 never has the byte between a pair's texts.
    encoded = (text.encode(errors="surrogatepass") for text in texts_of(document))
    return hashlib.sha256(b"\xff".join(encoded)).digest()


def copies_for(config: DataConfig, tokenizer: Tokenizer | None = None) -> Copies:
    """Texts that the run's tokenizer can't tell apart must fall on one side of the split."""
    if config.reader_version == 1:
        return "exact"
    is_uncased = tokenizer is not None and tokenizer.normalized("A") == tokenizer.normalized("a")
    # Values are swapped as the corpus is read, which knows no tokenizer.
    return "uncased" if is_uncased and not config.swap_fields else "tidied"


def side_digest(document: Document, copies: Copies = "exact") -> bytes:
    """Decides whether a document is held out. A prompt's responses all fall on the same side."""
    text = texts_of(document)[0]
    if copies == "tidied":  # which leaves a tidy line as it is
        text = _SPACE_BEFORE_A_MARK.sub("", " ".join(unicodedata.normalize("NFKC", text).split()))
    elif copies == "uncased":
        text = "".join(unicodedata.normalize("NFKD", text).casefold().split())
        text = _ACCENTS.sub("", text)
    return digest(text)


class Fingerprint:
    """A hash of the documents so far, in their order."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self._hash = hashlib.sha256()
        for document in documents:
            self.add(document)

    def add(self, document: Document) -> bytes:
        """Adds a document to the hash, and returns that document's own digest."""
        self._hash.update(own := digest(document))
        return own

    def __str__(self) -> str:
        return self._hash.hexdigest()


def take(documents: Iterator[Document], most: int, characters: int) -> list[Document]:
    """Takes documents until there are `most` of them, or they total at least `characters`."""
    taken = []
    for document in documents:
        taken.append(document)
        characters -= sum(map(len, texts_of(document)))
        if len(taken) == most or characters <= 0:
            break
    return taken


def opening(documents: Iterator[Document]) -> list[Document]:
    """Takes the corpus's first documents, which set the bound of the split."""
    return take(documents, _OPENING_DOCUMENTS, _OPENING_CHARACTERS)


def held_out_bound(
    documents: Sequence[Document], fraction: float, copies: Copies = "exact"
) -> bytes:
    """Returns the largest digest to hold out. Splitting by hash keeps duplicates together."""
    if not fraction:
        return b""
    distinct = sorted({side_digest(each, copies) for each in documents})
    if len(distinct) < 2:
        raise InputError(
            "The corpus has a single document or prompt, so none can be held out. "
            "Split it (see data.text_unit), or set data.validation_fraction=0."
        )
    return distinct[min(math.ceil(fraction * len(distinct)), len(distinct) - 1) - 1]
