"""Makes the tokenizer that a config asks for, most often by training it on the corpus."""

import re
from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import words
from ssd_jax.data.hub_tokenizers import for_new_model, from_hub
from ssd_jax.data.tokenizer import Tokenizer

_START, _END = "<s>", "</s>"


def build_tokenizer(config: TokenizerConfig, documents: Sequence[str] = ()) -> Tokenizer:
    if config.kind == "hub":
        return for_new_model(from_hub(config.name))
    return _train(config, documents)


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
