"""Makes the tokenizer that a config asks for, most often by training it on the corpus."""

import random
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import words
from ssd_jax.data.hub_tokenizers import for_new_model, from_hub
from ssd_jax.data.tokenizer import Tokenizer

_START, _END = "<s>", "</s>"
_SAMPLE_TEXTS, _SAMPLE_CHARACTERS = 10**6, 5 * 10**7
_EXCERPT = re.compile(r".{1,10000}(?=\s|\Z)|.{10000}", re.DOTALL)  # it ends at a space, if it can
_LONGEST_PIECE = 256  # in bytes. Learning merges takes time in the square of a piece's length.


def sample_of(texts: Iterable[str]) -> list[str]:
    """Draws evenly from a corpus of any size, in one pass. Long texts are drawn in excerpts."""
    rng, share, characters = random.Random(0), 1.0, 0
    kept: list[tuple[float, str]] = []
    for excerpt in (x for text in texts for x in _EXCERPT.findall(text)):
        if (draw := rng.random()) < share:
            kept.append((draw, excerpt))
            characters += len(excerpt)
        while characters > _SAMPLE_CHARACTERS or len(kept) > _SAMPLE_TEXTS:
            share *= 0.9
            kept = [each for each in kept if each[0] < share]
            characters = sum(len(text) for _, text in kept)
    return [text for _, text in kept]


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
    whole: Any = backend.pre_tokenizer
    if config.kind == "bpe":
        cutting = pre_tokenizers.Split(Regex(f".{{{_LONGEST_PIECE}}}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*whole, cutting])
    backend.train_from_iterator(documents, trainer)
    backend.pre_tokenizer = whole
    ids = backend.get_vocab()
    return Tokenizer(backend.to_str(), ids[_START], ids[_END])
