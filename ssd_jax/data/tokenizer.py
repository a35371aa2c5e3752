"""Converts between text and token ids, by a model's own conventions."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
import tokenizers
from jaxtyping import Bool
from tokenizers import decoders, pre_tokenizers

from ssd_jax.data import words
from ssd_jax.data.conventions import Conventions
from ssd_jax.data.text_files import check_length
from ssd_jax.utils.errors import InputError

_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_NOT_UNICODE = "A text holds half of a surrogate pair, so it isn't Unicode."


class Tokenizer:
    """Converts between text and token ids. A model's tokenizer is `lm.tokenizer`.

    The public members are `encode`, `decode`, `piece`, `special_ids` and the attributes below.
    The other members are for the library's own use, and may change.

    Attributes:
        vocab_size: The number of token ids.
        start_id: The token that opens a document.
        end_id: The token that closes a document. It may be the same as `start_id`.
        unknown_id: The token for text outside the vocabulary, or None if there is no such token.
    """

    def __init__(
        self, definition: str, start_id: int, end_id: int, conventions: Conventions | None = None
    ) -> None:
        self.definition, self.start_id, self.end_id = definition, start_id, end_id
        self.conventions = conventions or Conventions()
        self.end_ids = (end_id, *self.conventions.other_end_ids)
        self._backend = _backend_of(definition)
        self._backend.encode_special_tokens = not self.conventions.reads_markers
        self.vocab_size = max(self._backend.get_vocab().values()) + 1

    def as_record(self) -> dict[str, Any]:
        """What a checkpoint or an export stores beside the definition."""
        conventions = dataclasses.asdict(self.conventions)
        return {"start_id": self.start_id, "end_id": self.end_id, "conventions": conventions}

    @classmethod
    def from_record(cls, definition: str, record: Mapping[str, Any]) -> Self:
        conventions = Conventions.from_record(record["conventions"])
        return cls(definition, int(record["start_id"]), int(record["end_id"]), conventions)

    def with_conventions(self, **changes: Any) -> Self:
        conventions = dataclasses.replace(self.conventions, **changes)
        return type(self)(self.definition, self.start_id, self.end_id, conventions)

    @functools.cached_property
    def unknown_id(self) -> int | None:
        model = self._backend.model
        if isinstance(model, tokenizers.models.Unigram):  # which has no attribute for it
            return json.loads(self.definition)["model"]["unk_id"]
        return self._backend.token_to_id(model.unk_token) if model.unk_token else None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the definition and the start and end ids, for comparing tokenizers."""
        return hashlib.sha256(
            f"{self.start_id} {self.end_id} {self.definition}".encode()
        ).hexdigest()

    @overload
    def encode(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]

    @overload
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def encode(self, texts: str | Sequence[str]) -> list[int] | list[list[int]]:
        """Returns the ids of a text, or of each of a list of texts, with no start or end token.

        To a model from the Hub, a marker such as <|im_end|> is that token, as in transformers.
        To a model that was trained from scratch, it is text.
        """
        if isinstance(texts, str):
            return self.encode([texts])[0]
        if not self.conventions.reads_markers:
            return self.encode_literally(texts)
        return [encoding.ids for encoding in _encoded(self._backend.encode_batch_fast, texts)]

    def encode_literally(self, texts: Sequence[str]) -> list[list[int]]:
        """Like `encode`, but a marker is always text, as it must be in a corpus."""
        rows = (each.ids for each in _encoded(self._literal_backend.encode_batch_fast, texts))
        markers = self.markers.keys() - {self.unknown_id}
        # A Unigram or word-level vocabulary has the markers among its own pieces too.
        return [
            ids
            if markers.isdisjoint(ids)
            else [x for id_ in ids for x in (self.spelled_out(id_) if id_ in markers else [id_])]
            for ids in rows
        ]

    def encode_with_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Each token that `encode` gives, with its span of characters."""
        (encoding,) = _encoded(self._backend.encode_batch, [text])
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    @functools.cached_property
    def markers(self) -> dict[int, str]:
        """The tokens that stand for no text, with their names."""
        added = self._backend.get_added_tokens_decoder().items()
        template = self.conventions.chat_template
        ids = [n for n, x in added if x.special or (x.content.strip() and x.content in template)]
        ids += [self.start_id, *self.end_ids]
        return dict(zip(ids, self.words(ids), strict=True))

    def spelled_out(self, marker: int) -> list[int]:
        """The ordinary tokens that spell a marker's name."""
        name, model = self.markers[marker], self._backend.model
        if self._is_byte_level:
            name = "".join(x for x, _ in _BYTES.pre_tokenize_str(name))
        return [token.id for part in (name[:1], name[1:]) for token in model.tokenize(part)]

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        return _backend_of(self.definition) if self.conventions.reads_markers else self._backend

    @functools.cached_property
    def content_digest(self) -> str:
        """Like `digest`, but the same however an editor or Git has laid out the definition."""
        content = json.dumps(
            [self.start_id, self.end_id, json.loads(self.definition)], sort_keys=True
        )
        return hashlib.sha256(content.encode()).hexdigest()

    def opened(self, ids: list[int]) -> list[int]:
        """Puts the start token before a text's ids, unless they open with a marker of their own."""
        openers = self.markers if self.conventions.start == "separator" else [self.start_id]
        is_open = ids and ids[0] in openers and ids[0] != self.unknown_id
        return ids if is_open else [self.start_id, *ids]

    @property
    def window_token(self) -> int | None:
        """The token that takes the first place in each window of a long text, if any does."""
        return self.start_id if self.conventions.start == "window" else None

    def trimmed(self, prompt: str) -> str:
        """A prompt as a model reads it. A final space belongs to the next token, so it is cut."""
        if self.conventions.trimming == "none":
            return prompt
        after = prompt[len(prompt.rstrip()) :].removesuffix(self.cut_space(prompt))
        return self.conventions.trimmed(prompt) + after if prompt.strip() else ""

    def cut_space(self, prompt: str) -> str:
        """The white space that `trimmed` cuts from the end of a prompt that has any text."""
        if self.conventions.trimming == "none" or not (kept := prompt.rstrip()):
            return ""
        after = prompt[len(kept) :]
        return after[after.rfind("\n") + 1 :] if self._keeps_line_breaks else after

    @functools.cached_property
    def _keeps_line_breaks(self) -> bool:
        return "\n" in self.decode(self.encode("a\na"))

    def split_words(self, text: str) -> list[str]:
        """Splits by a treebank tokenizer's own rule, which may be an earlier release's."""
        check_unicode(text)
        return [x for x, _ in self._backend.pre_tokenizer.pre_tokenize_str(words.composed(text))]

    def word_ids(self, words: Sequence[str]) -> list[int]:
        """Looks up each word whole, in a treebank tokenizer. One it lacks gets `unknown_id`."""
        ids = (self._backend.token_to_id(self.normalized(word)) for word in words)
        lacking = None, self.start_id, self.end_id
        return [self.unknown_id if id_ in lacking else id_ for id_ in ids]  # type: ignore[misc]

    def words(self, ids: Sequence[int]) -> list[str]:
        return [self._backend.id_to_token(id_) or "" for id_ in ids]

    def template(self, texts: int) -> list[tuple[int | None, int, int]]:
        """How an encoder reads one text or two: for each part, which text, what id and what type.

        A part is a special token if its text is None.
        """
        example = self._backend.encode("a", "a" if texts == 2 else None)
        owners = example.sequence_ids
        if texts == 2 and None not in owners:
            raise InputError("This tokenizer has no separator for a pair of texts.")
        parts = zip(owners, example.ids, example.type_ids, strict=True)
        # "a" may be several tokens, of which the first stands for the text.
        return [x for n, x in enumerate(parts) if x[0] is None or owners.index(x[0]) == n]

    def token_ends(self, text: str) -> list[int]:
        """Returns the character offset in `text` at which each of its tokens ends."""
        return [end for _, end in _encoded(self._literal_backend.encode_batch, [text])[0].offsets]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, with special tokens spelled out."""
        return self._backend.decode(self._with_whole_characters(ids), skip_special_tokens=False)

    def _with_whole_characters(self, ids: Sequence[int]) -> list[int]:
        """SentencePiece's decoder spoils a whole run of byte tokens if one character is cut."""
        byte_of = {id_: byte for byte, id_ in self._byte_tokens.items()}
        mended: list[int] = []
        for is_bytes, run in itertools.groupby(map(int, ids), byte_of.__contains__):
            if is_bytes:
                valid = bytes(map(byte_of.__getitem__, run)).decode(errors="replace").encode()
                run = (self._byte_tokens[x] for x in valid if x in self._byte_tokens)
            mended += run
        return mended

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The id of each byte that SentencePiece spells as in <0xE2>."""
        ids = {byte: self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        return {byte: id_ for byte, id_ in ids.items() if id_ is not None}

    def piece(self, token: int) -> str:
        """Returns the text of the id `token`, with any leading space, or "" if out of range."""
        return self.pieces[token].decode(errors="replace") if 0 <= token < self.vocab_size else ""

    def as_written(self, text: str) -> str:
        """Returns `text` as decoding would spell it, such as in lower case if uncased."""
        (ids,) = self.encode([text])
        # A byte-level tokenizer of whole words may lack some, so its ids are not decoded.
        return self.normalized(text) if self._is_byte_level else self.decode(ids)

    def normalized(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """Each token's UTF-8 bytes, with any leading space. They may be part of a character."""
        ids = range(self.vocab_size)
        if not self._is_byte_level:
            pairs = [[self.start_id, id_] for id_ in ids]
            before = self.decode([self.start_id])
            texts = self._backend.decode_batch(pairs, skip_special_tokens=False)
            pieces = [text.removeprefix(before).encode() for text in texts]
            for byte, id_ in self._byte_tokens.items():  # which by itself decodes to U+FFFD
                pieces[id_] = bytes([byte])
            return pieces
        # Byte-level tokens spell printable bytes as themselves, and the others from U+0100 on.
        letters = set(pre_tokenizers.ByteLevel.alphabet())
        others = [byte for byte in range(256) if chr(byte) not in letters]
        to_latin_1 = {256 + rank: byte for rank, byte in enumerate(others)}
        names = (self._backend.id_to_token(id_) or "" for id_ in ids)
        return [
            name.translate(to_latin_1).encode("latin-1") if set(name) <= letters else name.encode()
            for name in names
        ]

    @functools.cached_property
    def follows_a_space(self) -> Bool[np.ndarray, " vocab"]:
        """The tokens that a prompt's final space may stand before. The end token is one."""

        def may_follow(piece: str) -> bool:
            is_spaced = piece[:1] in (" ", "\t") and not words.closes(piece[1:2].strip("-"))
            return is_spaced or words.lacks_spaces(piece[:1]) or piece[:1] == "\ufffd"

        found = np.array([may_follow(self.piece(id_)) for id_ in range(self.vocab_size)])
        found |= not found.any()
        found[list(self.end_ids)] = True
        return found

    @property
    def special_ids(self) -> set[int]:
        """The ids of tokens such as <s> and <pad>, which stand for no text."""
        return set(self.markers)

    @property
    def _is_byte_level(self) -> bool:
        return isinstance(self._backend.decoder, decoders.ByteLevel)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None


def _backend_of(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True  # which makes "</s>" in a text only text
    return backend


def _encoded(encode: Callable[..., Any], texts: Sequence[str]) -> list[tokenizers.Encoding]:
    check_length("The input", max(map(len, texts), default=0))
    try:
        return encode(list(texts), add_special_tokens=False)
    except TypeError:
        raise InputError(_NOT_UNICODE) from None
