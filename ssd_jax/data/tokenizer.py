"""Tokenizers: trained on the corpus, or taken from the Hub."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from ssd_jax._config import TokenizerConfig
from ssd_jax._errors import InputError, explained

_START, _END, _UNKNOWN = "<s>", "</s>", "<unk>"


class Tokenizer:
    """A `tokenizers` model, and the tokens that open and close a document."""

    def __init__(self, definition: str, start_id: int, end_id: int) -> None:
        self.definition, self.start_id, self.end_id = definition, start_id, end_id
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "</s>" in a user's text is only text
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        unknown = getattr(self._backend.model, "unk_token", None)
        self.unknown_id: int | None = self._backend.token_to_id(unknown) if unknown else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no start or end token."""
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except TypeError:
            raise InputError(
                "A text holds half of a surrogate pair, so it isn't Unicode."
            ) from None
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)


def build_tokenizer(config: TokenizerConfig, documents: Sequence[str]) -> Tokenizer:
    return from_hub(config.name) if config.kind == "hub" else _train(config, documents)


def from_hub(name: str) -> Tokenizer:
    import transformers  # takes seconds

    with explained(
        f"Can't load the tokenizer {name}", "Give a Hub id, or a folder with its files."
    ):
        loaded = transformers.AutoTokenizer.from_pretrained(
            str(Path(name).expanduser()) if name.startswith("~") else name, trust_remote_code=False
        )
        definition = loaded.backend_tokenizer.to_str()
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
            special_tokens=[_START, _END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
    else:
        backend = tokenizers.Tokenizer(models.WordLevel(unk_token=_UNKNOWN))
        trainer = trainers.WordLevelTrainer(
            vocab_size=config.vocab_size,
            special_tokens=[_START, _END, _UNKNOWN],
            show_progress=False,
        )
    steps: list[normalizers.Normalizer] = [normalizers.NFC()]
    if config.tidy_spaces:
        steps.append(normalizers.Replace(Regex(r"\s+"), " "))
        steps.append(normalizers.Replace(Regex(r" (?=[.,;:!?]+( |$))"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    # A token carries the space before it, so decoding gives the text back as it was written.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(documents, trainer)
    return Tokenizer(backend.to_str(), backend.token_to_id(_START), backend.token_to_id(_END))
