"""A run's data: its training rows, its held-out rows, and any held-out references."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ssd_jax.config.rules import check_value
from ssd_jax.config.sections import Config
from ssd_jax.data import split
from ssd_jax.data.cache import Documents, TokenCache
from ssd_jax.data.conventions import trim
from ssd_jax.data.pair_rows import PairDataset
from ssd_jax.data.pairs import Document, Pair, decode_pair, encode_documents, references_of
from ssd_jax.data.preparation import tokenize
from ssd_jax.data.rows import Batch, Dataset
from ssd_jax.data.sources import Corpus, has_source, read_held_out
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.protocols import Example
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_MOST_REFERENCE_TOKENS, _USUAL_WINDOW = 10**7, 1024


class TrainingData(NamedTuple):
    tokenizer: Tokenizer
    training: Dataset
    held_out: Dataset | None
    fingerprint: str  # of the text, so that a run resumes only on the same text
    held_out_bound: str  # the largest hash of a held-out document
    references: dict[str, list[str]] = {}  # of held-out prompts, in a fixed random order


def read_text_data(config: Config, tokenizer: Tokenizer | None, cut: bool) -> TrainingData:
    """Reads the corpus's rows from its token cache. `tokenizer` comes with any given weights."""
    data, length = config.data, config.model.max_length
    own = read_held_out(data)  # first, since a mistake in it shouldn't wait for the tokenizing
    cache = tokenize(config, tokenizer)
    training, fingerprint = cache.training(), cache.contents.fingerprint
    if (cut or data.prompt_column) and (
        longer := np.sum(np.diff(training.ends, prepend=0) > length)
    ):
        log.log(
            logging.WARNING if 100 * longer > len(training.ends) else logging.INFO,
            f"{'Pairs' if data.prompt_column else 'Documents'} that are cut to model.max_length: "
            f"{longer:,} of {len(training.ends):,}.",
        )
    enough = (config.train.eval_rows + 1) * (length + 1)
    if own:
        fingerprint += f" {split.Fingerprint(own)}"
        first = split.take(iter(sorted(set(own), key=split.digest)), enough, 10 * enough)
        held_out: Documents | None = _tokenized(cache.tokenizer, first)
    else:
        held_out = cache.held_out(enough)

    def dataset(documents: Documents, dropout: float = 0.0) -> Dataset:
        if data.prompt_column:
            return PairDataset(documents, length, data.pack, dropout, keep_places=cut)
        return Dataset(documents, length, data.pack, cut)

    return TrainingData(
        cache.tokenizer,
        dataset(training, data.prompt_dropout),
        dataset(held_out) if held_out else None,
        fingerprint,
        cache.contents.held_out_bound,
        _references(config, own, cache) if data.prompt_column else {},
    )


def _references(config: Config, own: Sequence[Document], cache: TokenCache) -> dict[str, list[str]]:
    if not own and config.train.best_by != "loss" and has_source(config.data):
        bound = bytes.fromhex(cache.contents.held_out_bound)  # decoding may not give the text back
        copies = cache.contents.copies
        own = [each for each in Corpus(config.data) if split.side_digest(each, copies) <= bound]
    pairs = [each for each in own if isinstance(each, Pair)]
    if not own and (held_out := cache.held_out(_MOST_REFERENCE_TOKENS)):
        rows = np.split(held_out.tokens, held_out.ends[:-1])
        pairs = [decode_pair(cache.tokenizer, row[1:-1].tolist()) for row in rows]
    return dict(sorted(references_of(pairs).items(), key=lambda each: split.digest(each[0])))


def _tokenized(tokenizer: Tokenizer, documents: Sequence[Document]) -> Documents:
    return Documents.of(encode_documents(tokenizer, documents), tokenizer)


def batch_of_texts(
    tokenizer: Tokenizer, texts: Sequence[str], window: int, prompts: Sequence[str] | None = None
) -> Batch:
    """Returns a batch with one row for each text, or each pair, tokenized as in training."""
    trimmed = tokenizer.conventions.trimmed if prompts is None else trim
    is_list = isinstance(texts, Iterable) and not isinstance(texts, str)
    if not (is_list and (texts := [trimmed(check_value("A text", x, str)) for x in texts])):
        raise InputError("Give a list of one text or more.")
    given: Sequence[Document] = texts
    if prompts is not None:
        if isinstance(prompts, str) or len(prompts) != len(texts):
            raise InputError(f"Give a list with a prompt for each of the {len(texts)} texts.")
        given = list(map(Pair, (trim(check_value("A prompt", x, str)) for x in prompts), texts))
    documents = _tokenized(tokenizer, given)
    for number, size in enumerate(np.diff(documents.ends, prepend=0), start=1):
        if size > window:
            raise InputError(f"Text {number} takes {size:,} tokens, and the window is {window}.")
    dataset = (Dataset if prompts is None else PairDataset)(documents, window, pack=False)
    return dataset.rows(np.arange(len(texts)))


def without_long_padding(batch: Batch) -> Batch:
    """Narrows the rows of a vast window, such as a Llama's, whose attention would fill memory."""
    width = -(-int(np.max(batch.examples.length)) // _USUAL_WINDOW) * _USUAL_WINDOW
    fields: Any = batch.examples
    narrow: Any = (x[:, :width] if np.ndim(x) == 2 else x for x in fields)
    return batch._replace(examples=Example(*narrow))
