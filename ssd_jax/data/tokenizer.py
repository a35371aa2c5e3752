"""Tokenizers: trained on the corpus, or taken from the Hub."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
import tokenizers
from jaxtyping import Bool
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import words
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

_START, _END = "<s>", "</s>"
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

    def __init__(self, definition: str, start_id: int, end_id: int) -> None:
        self.definition, self.start_id, self.end_id = definition, start_id, end_id
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "</s>" in a user's text is only text
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        unknown = getattr(self._backend.model, "unk_token", None)
        self.unknown_id: int | None = self._backend.token_to_id(unknown) if unknown else None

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
        """Returns the ids of a text, or of each of a list of texts, with no start or end token."""
        if isinstance(texts, str):
            return self.encode([texts])[0]
        return [encoding.ids for encoding in _encoded(self._backend.encode_batch_fast, texts)]

    @functools.cached_property
    def content_digest(self) -> str:
        """Like `digest`, but the same however an editor or Git has laid out the definition."""
        content = json.dumps(
            [self.start_id, self.end_id, json.loads(self.definition)], sort_keys=True
        )
        return hashlib.sha256(content.encode()).hexdigest()

    def trimmed(self, prompt: str) -> str:
        """A prompt as a model reads it. A final space belongs to the next token, so it is cut."""
        kept = prompt.strip()
        after = prompt.lstrip()[len(kept) :]
        return kept + after[: after.rfind("\n") + 1] if self._keeps_line_breaks else kept

    def owes_space(self, prompt: str) -> bool:
        """Whether `trimmed` cuts white space from the prompt's end."""
        return self.trimmed(prompt) != prompt.lstrip()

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
        if texts == 1:
            return [(None, self.start_id, 0), (0, 0, 0), (None, self.end_id, 0)]
        return self._pair_template

    @functools.cached_property
    def _pair_template(self) -> list[tuple[int | None, int, int]]:
        pair = self._backend.encode("a", "a")
        parts = list(zip(pair.sequence_ids, pair.ids, pair.type_ids, strict=True))
        if None not in pair.sequence_ids:
            raise InputError("This tokenizer has no separator for a pair of texts.")
        # "a" may be several tokens, of which the first stands for the text.
        return [
            x for n, x in enumerate(parts) if x[0] is None or pair.sequence_ids.index(x[0]) == n
        ]

    def token_ends(self, text: str) -> list[int]:
        """Returns the character offset in `text` at which each of its tokens ends."""
        return [end for _, end in _encoded(self._backend.encode_batch, [text])[0].offsets]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, with special tokens spelled out."""
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=False)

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
            # SentencePiece spells a byte as <0xE2>, which by itself decodes to U+FFFD.
            as_bytes = (re.fullmatch("<0x([0-9A-F]{2})>", name) for name in self.words(ids))
            return [
                bytes.fromhex(byte[1]) if byte else text.removeprefix(before).encode()
                for byte, text in zip(as_bytes, texts, strict=True)
            ]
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
            is_spaced = piece[:1] == " " and not words.closes(piece[1:2].strip("-"))
            return is_spaced or words.lacks_spaces(piece[:1]) or piece[:1] == "\ufffd"

        found = np.array([may_follow(self.piece(id_)) for id_ in range(self.vocab_size)])
        found |= not found.any()
        found[self.end_id] = True
        return found

    @property
    def special_ids(self) -> set[int]:
        """The ids of tokens such as <s> and <pad>, which stand for no text."""
        added = self._backend.get_added_tokens_decoder().items()
        return {self.start_id, self.end_id} | {id_ for id_, token in added if token.special}

    @property
    def _is_byte_level(self) -> bool:
        return isinstance(self._backend.decoder, decoders.ByteLevel)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None


def _encoded(encode: Callable[..., Any], texts: Sequence[str]) -> list[tokenizers.Encoding]:
    try:
        return encode(list(texts), add_special_tokens=False)
    except TypeError:
        raise InputError(_NOT_UNICODE) from None


def build_tokenizer(config: TokenizerConfig, documents: Sequence[str]) -> Tokenizer:
    return from_hub(config.name) if config.kind == "hub" else _train(config, documents)


def hub_tokenizer(name: str) -> Any:
    """Loads transformers' own tokenizer object, from a Hub id or a folder."""
    import transformers  # takes seconds

    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(
            str(user_path(name)) if name.startswith("~") else name, trust_remote_code=False
        )


def _loading(name: str) -> Any:
    remedy = "Give a folder with its files, or check the Hub id and that it can be downloaded."
    return explained(f"Can't load the tokenizer {name}", remedy)


def from_hub(name: str) -> Tokenizer:
    loaded = hub_tokenizer(name)
    with _loading(name):
        definition = loaded.backend_tokenizer.to_str()
        # With only a config.json to go by, transformers makes a tokenizer that knows no words.
        if len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("it has no vocabulary file")
    end = loaded.eos_token_id if loaded.eos_token else loaded.sep_token_id
    if end is None:
        raise InputError(f"The tokenizer {name} has no end-of-text or separator token.")
    start = next(id_ for id_ in (loaded.bos_token_id, loaded.cls_token_id, end) if id_ is not None)
    return Tokenizer(definition, start, end)


def _train(config: TokenizerConfig, documents: Sequence[str]) -> Tokenizer:
    trainer: trainers.Trainer
    if config.kind == "bpe":
        backend = tokenizers.Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=config.vocab_size,
            min_frequency=config.min_count,
            special_tokens=[_START, _END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
    else:
        backend = tokenizers.Tokenizer(models.WordLevel(unk_token=words.UNKNOWN))
        trainer = trainers.WordLevelTrainer(
            vocab_size=config.vocab_size,
            min_frequency=config.min_count,
            special_tokens=[_START, _END, words.UNKNOWN],
            show_progress=False,
        )
        # Counted as a word too, it would get a second id.
        documents = [re.sub(f" ?{words.UNKNOWN}", "", text) for text in documents]
    steps: list[normalizers.Normalizer] = [normalizers.NFC()]
    if config.tidy_spaces:
        steps.append(normalizers.Replace(Regex(r"\s+"), " "))
        steps.append(normalizers.Replace(Regex(r" (?=[.,;:!?]+( |$))"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    if config.kind == "treebank":
        backend.pre_tokenizer = pre_tokenizers.Split(
            Regex(words.TREEBANK_WORD), "removed", invert=True
        )
        spaced = decoders.WordPiece(prefix="\0", cleanup=False)  # no word has that prefix
        unspaced = decoders.Replace(Regex(words.NO_SPACE), "")
        backend.decoder = decoders.Sequence([spaced, decoders.Fuse(), unspaced])
    else:
        # A token carries the space before it, so decoding gives the text back as it was written.
        piece = words.BPE_PIECE if config.kind == "bpe" else words.WORD_PIECE
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", split=False),  # which puts a space before the text
                pre_tokenizers.Split(Regex(piece), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(documents, trainer)
    ids = backend.get_vocab()
    return Tokenizer(backend.to_str(), ids[_START], ids[_END])
