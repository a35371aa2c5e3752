"""The labelled texts that a latent classifier trains on."""

import dataclasses
import itertools
import logging

import numpy as np

from ssd_jax.config.sections import Config, EmbeddingConfig, ModelConfig
from ssd_jax.data import labels, split
from ssd_jax.data.cache import Documents
from ssd_jax.data.dataset import TrainingData
from ssd_jax.data.labels import Labelled
from ssd_jax.data.rows import Dataset
from ssd_jax.data.sources import Corpus, find_files
from ssd_jax.data.text_files import check_size
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.embedding.control.network import classifier_template
from ssd_jax.families.embedding.control.tasks import TASKS
from ssd_jax.families.family import Model
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_MOST_LABELLED, _MOST_LABELS = 10**6, 10**4
_MOST_UNKNOWN = 0.1  # of the words, before a warning


def labelled_data(config: Config, model: Model) -> tuple[Config, TrainingData]:
    """Returns the config, completed from the frozen `model` and the labels, and the data."""
    frozen, tokenizer = model.config, model.tokenizer
    if config.embedding not in (EmbeddingConfig(), frozen.embedding):
        log.warning("The embedding section doesn't apply: a classifier takes its model's.")
    if config.model.max_length not in (ModelConfig.max_length, frozen.model.max_length):
        log.warning("model.max_length doesn't apply: a classifier takes its model's.")
    texts = _read(config, tokenizer, room=frozen.model.max_length - 2)
    names = TASKS[config.classifier.task].labels_in(texts)
    if not 0 < len(names) <= _MOST_LABELS:
        raise InputError(
            f"The data has {len(names):,} labels for the task {config.classifier.task}. "
            f"A classifier takes from 1 to {_MOST_LABELS:,}."
        )
    if config.classifier.task == "pos" and len(names) == 1:
        raise InputError(f"Every word has the tag {names[0]}. A tree's leaf is (TAG word).")
    config = dataclasses.replace(
        config,
        model=dataclasses.replace(config.model, max_length=frozen.model.max_length),
        embedding=frozen.embedding,
        classifier=dataclasses.replace(config.classifier, labels="\n".join(names)),
    )
    task = classifier_template(config, tokenizer.vocab_size).task
    ids = [tokenizer.word_ids(text.parse.words) for text in texts]
    unknown = np.mean(np.concatenate(ids) == tokenizer.unknown_id)
    if unknown > _MOST_UNKNOWN:
        log.warning(f"{unknown:.0%} of the labelled words are outside the model's vocabulary.")

    def dataset(indices: np.ndarray) -> Dataset:
        documents = Documents.of((ids[index] for index in indices), tokenizer)
        asked = np.stack([task.of_text(texts[index]).astype(np.int16) for index in indices])
        return Dataset(documents, config.model.max_length, pack=False, labels=asked)

    sentences = [" ".join(text.parse.words) for text in texts]
    bound = split.held_out_bound(sentences, config.data.validation_fraction)
    is_held_out = np.array([split.digest(sentence) <= bound for sentence in sentences])
    return config, TrainingData(
        tokenizer,
        dataset(np.flatnonzero(~is_held_out)),
        dataset(np.flatnonzero(is_held_out)) if is_held_out.any() else None,
        str(split.Fingerprint(map(_stored_spelling, texts))),
        bound.hex(),
    )


def _stored_spelling(text: Labelled) -> str:
    """Spells out a text for the run's fingerprint. Unlike `repr`, it survives renamed classes."""
    words, tags, spans = text.parse
    listed = ", ".join("Span(first={}, last={}, label={!r})".format(*span) for span in spans)
    parse = f"Parse(words={words}, tags={tags}, spans=[{listed}])"
    return f"Labelled(parse={parse}, attributes={text.attributes})"


def _read(config: Config, tokenizer: Tokenizer, room: int) -> list[Labelled]:
    """Reads the task's labelled texts, and skips those of more than `room` words."""
    data, own = config.data, config.classifier
    if own.task == "attribute" and (data.path or data.url):
        files = (corpus := Corpus(data)).files
        settings = data.column, own.attribute_column, corpus.reading, tokenizer.split_words
        read = (labels.read_attributes(path, *settings) for path in files)
    elif data.path:
        Corpus(data).reading.check_applies([])  # trees and CoNLL-U take neither setting
        files = find_files(data.path, (*labels.TREES, *labels.CONLLU))
        read = (labels.read_parses(x, needs_spans=own.task == "span") for x in files)
    else:
        raise InputError("A classifier needs labelled texts. Set --config.data.path to their file.")
    check_size(files)
    texts = list(itertools.islice(itertools.chain.from_iterable(read), _MOST_LABELLED + 1))
    if len(texts) > _MOST_LABELLED:
        raise InputError(
            f"A classifier takes at most {_MOST_LABELLED:,} texts. Use a part of them."
        )
    fitting = [text for text in texts if len(text.parse.words) <= room]
    if not fitting:
        raise InputError(f"{files[0]} has no labelled text of 1 to {room} words.")
    if skipped := len(texts) - len(fitting):
        log.warning(f"Skipped {skipped:,} texts that are longer than the model's {room} words.")
    return fitting
