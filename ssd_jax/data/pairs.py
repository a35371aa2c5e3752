"""Pairs of a prompt and its response: their tokens and their references."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ssd_jax.data.chat import encode_chat
from ssd_jax.data.conventions import trim
from ssd_jax.data.conversations import Conversation, messages_in
from ssd_jax.data.tokenizer import Tokenizer


class Pair(NamedTuple):
    prompt: str
    text: str  # the response


Document = str | Pair


def texts_of(document: Document) -> Sequence[str]:
    return [document] if isinstance(document, str) else document


def prompt_context(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """What a response follows. A second start token parts them, since every tokenizer has one."""
    return [tokenizer.start_id, *encode_documents(tokenizer, [Pair(trim(prompt), "")])[0]]


def encode_documents(tokenizer: Tokenizer, documents: Sequence[Document]) -> list[list[int]]:
    """The tokens that go between each document's start and end tokens."""
    if tokenizer.conventions.trimming == "all":
        documents = [x._replace(prompt=x[0].strip()) if type(x) is Pair else x for x in documents]
    encoded = iter(tokenizer.encode_literally([x for each in documents for x in texts_of(each)]))
    rows = []
    for document in documents:
        ids = next(encoded)
        if tokenizer.conventions.chat_template and isinstance(document, Conversation | Pair):
            ids = _by_template(tokenizer, document) or ids
        is_pair = not isinstance(document, str)
        rows.append([*ids, tokenizer.start_id, *next(encoded)] if is_pair else ids)
    return rows


def _by_template(tokenizer: Tokenizer, document: Document) -> list[int]:
    """A conversation's tokens, or a prompt's if it is one, less the start and end that rows add."""
    if not (messages := messages_in(texts_of(document)[0])):
        return []
    ids = encode_chat(tokenizer, messages, for_reply=isinstance(document, Pair))
    ends = [n for n, id_ in enumerate(ids) if id_ == tokenizer.end_id]
    if isinstance(document, str) and ends and not tokenizer.decode(ids[ends[-1] + 1 :]).strip():
        ids = ids[: ends[-1]]
    return ids[1:] if ids[:1] == [tokenizer.start_id] else ids


def decode_pair(tokenizer: Tokenizer, tokens: list[int]) -> Pair:
    """The inverse of `encode_documents`, as far as the tokenizer has one."""
    at = len(tokens) - 1 - tokens[::-1].index(tokenizer.start_id)
    return Pair(*(trim(tokenizer.decode(part)) for part in (tokens[:at], tokens[at + 1 :])))


def references_of(pairs: Iterable[Pair]) -> dict[str, list[str]]:
    """Each distinct prompt, in order, with all of its responses."""
    references: dict[str, list[str]] = {}
    for prompt, text in pairs:
        references.setdefault(prompt, []).append(text)
    return references
