"""Brings a corpus's token cache up to date, by creating, resuming or reusing it."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, TokenizerConfig
from ssd_jax.data import split
from ssd_jax.data.cache import LOCK, SUBFOLDERS, Contents, DamagedCache, TokenCache, record_checksum
from ssd_jax.data.files import local_path
from ssd_jax.data.pairs import Document, encode_documents, texts_of
from ssd_jax.data.sources import Corpus, has_source
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.tokenizer_training import build_tokenizer, sample_of
from ssd_jax.utils.caches import cache_folder
from ssd_jax.utils.errors import InputError, explained

log = logging.getLogger(__name__)

# The tokenizer spreads a chunk over all the cores. Its objects take far more memory than the text.
_PIECE_DOCUMENTS, _PIECE_CHARACTERS = 50_000, 4 * 10**6
_SECONDS_BETWEEN_REPORTS = 30
_MOST_UNKNOWN = 0.05  # of the tokens, before a warning; the Penn Treebank has a little less
_TOKENS_LOOKED_AT = 10**7


def tokenize(
    config: Config, tokenizer: Tokenizer | None = None, overwrite: bool = False
) -> TokenCache:
    """Returns the corpus's finished token cache, tokenizing whatever it still lacks.

    `tokenizer` is the one that the run's weights already use, if any. A cache of another text or
    tokenizer is replaced, unless the user named it in `data.cache`.
    """
    if tokenizer is None and config.tokenizer.kind == "hub":
        tokenizer = build_tokenizer(config.tokenizer)
    cache = _up_to_date(config, tokenizer, overwrite)
    cache.tokenizer = tokenizer or cache.tokenizer  # a cache doesn't store the conventions
    _warn_of_unknown_words(cache)
    return cache


def _warn_of_unknown_words(cache: TokenCache) -> None:
    if (unknown := cache.tokenizer.unknown_id) is None:
        return
    tokens, ends = cache.training()
    spread = tokens[:: 1 + len(tokens) // _TOKENS_LOOKED_AT]
    share = np.mean(spread == unknown) * len(tokens) / max(len(tokens) - 2 * len(ends), 1)
    if share > _MOST_UNKNOWN:
        remedy = "Lower tokenizer.min_count, raise tokenizer.vocab_size, or set tokenizer.kind=bpe."
        if not cache.contents.trained_with:
            remedy = "Give a tokenizer.name or a model.init_from that suits this text."
        log.warning(f"{share:.0%} of the corpus's tokens are the unknown token, <unk>. {remedy}")


def _up_to_date(config: Config, tokenizer: Tokenizer | None, overwrite: bool) -> TokenCache:
    folder = _folder_for_reader(_folder(config), config, overwrite)
    TokenCache.check_free(folder)
    cache = None if overwrite else _open(folder, config)
    if cache and cache.contents.finished and not has_source(config.data):
        _refuse_if_named(config, _settings_mismatch(cache, config, tokenizer))
        return cache

    corpus = Corpus(config.data)
    stamp = corpus.stamp()
    is_current = cache and cache.contents.finished and cache.contents.stamp == stamp
    if cache and is_current and not _settings_mismatch(cache, config, tokenizer):
        return cache  # with no lock, so it may be on a read-only disk

    with explained(f"Can't create the token cache {folder}", "Set data.cache to another folder."):
        folder.mkdir(parents=True, exist_ok=True)
        lock = _lock(folder)
    with lock:
        if not overwrite and _contents(folder) != (cache and cache.contents):
            cache = _open(folder, config)  # another process has written meanwhile
        try:
            return _update(folder, cache, corpus, stamp, config, tokenizer)
        except OSError as error:
            raise InputError(
                f"Can't write the token cache {folder}: {error.strerror}. "
                "Fix that, and the same command resumes from here."
            ) from error


def _folder(config: Config) -> Path:
    """Returns `data.cache`, or else a folder named by a hash of the corpus and its settings."""
    if config.data.cache:
        return local_path(config.data.cache, "data.cache")
    address, fraction = Corpus(config.data).address, config.data.held_out_fraction
    fields = "kind name vocab_size tidy_spaces" + " min_count" * (config.tokenizer.min_count != 1)
    tokenizer = ", ".join(f"{x}={getattr(config.tokenizer, x)!r}" for x in fields.split())
    # Every release looks for a cache under this spelling.
    key = f"[{address!a}, {fraction}, TokenizerConfig({tokenizer}), {config.model.init_from!a}]"
    return (
        cache_folder()
        / "tokens"
        / hashlib.sha256(key.encode("ascii", "backslashreplace")).hexdigest()[:16]
    )


def _folder_for_reader(folder: Path, config: Config, overwrite: bool) -> Path:
    """Earlier releases read and split text otherwise, and their runs still need their caches."""
    version = config.data.reader_version
    if (inside := folder / SUBFOLDERS[version]).exists():
        return inside
    found = _contents(folder)
    is_others = found and (found.copies == "exact") != (version == 1)
    return inside if is_others and has_source(config.data) and not overwrite else folder


def _contents(folder: Path) -> Contents | None:
    with contextlib.suppress(DamagedCache):
        return TokenCache.contents_of(folder)
    return None


def _open(folder: Path, config: Config) -> TokenCache | None:
    """A damaged cache counts as none, unless it is the user's own."""
    try:
        return TokenCache.open(folder)
    except DamagedCache as error:
        if config.data.cache:
            raise
        log.info("Tokenizing again, since the cache is damaged: %s.", error.__cause__)
        return None


def _lock(folder: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(folder / LOCK)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another process, which is preparing %s.", folder)
        return lock.acquire()


def _settings_mismatch(cache: TokenCache, config: Config, tokenizer: Tokenizer | None) -> str:
    """Says how the cache's settings differ from the config's, or returns "" if they don't."""
    if cache.contents.validation_fraction != config.data.held_out_fraction:
        return f"it has data.validation_fraction={cache.contents.validation_fraction}"
    if cache.contents.has_prompts != bool(config.data.prompt_column):
        return f"it was made {'with' if cache.contents.has_prompts else 'without'} a prompt_column"
    if config.data.reader_version == 1 and cache.contents.copies != "exact":
        return "it holds out other documents than this run did when an earlier release began it"
    if tokenizer:
        is_same = tokenizer.digest == cache.tokenizer.digest
        is_same &= cache.contents.template_checksum in (None, _template_checksum(tokenizer))
    else:
        theirs = cache.contents.trained_with  # an older one may lack fields
        is_same = theirs is not None and updated(TokenizerConfig(), theirs) == config.tokenizer
    return "" if is_same else "it has another tokenizer"


def _template_checksum(tokenizer: Tokenizer) -> int:
    conventions = tokenizer.conventions
    return record_checksum([conventions.chat_template, sorted(conventions.template_tokens)])


def _refuse_if_named(config: Config, difference: str) -> None:
    if difference and config.data.cache:
        raise InputError(
            f"The token cache {config.data.cache} doesn't fit: {difference}. Give data.cache "
            "another folder, or replace it with `python -m ssd_jax.prepare --overwrite`."
        )


def _update(
    folder: Path,
    cache: TokenCache | None,
    corpus: Corpus,
    stamp: str,
    config: Config,
    tokenizer: Tokenizer | None,
) -> TokenCache:
    if cache and cache.document_count:
        if not (difference := _settings_mismatch(cache, config, tokenizer)):
            if cache.contents.finished and cache.contents.stamp == stamp:
                return cache
            if not (rest := _unread(cache, corpus)):
                difference = "the text has changed"
            elif _keeps_its_plan(cache, corpus, stamp, config, tokenizer):
                cache.tokenizer = tokenizer or cache.tokenizer
                cache.commit(stamp=stamp)
                _fill(cache, *rest)
                return cache
        _refuse_if_named(config, difference)  # with none, it is unfinished, so no run has used it
        log.info("Tokenizing again, since %s.", difference or "the later text has changed")

    contents, tokenizer, documents = _plan(corpus, stamp, config, tokenizer)
    cache = TokenCache.create(folder, contents, tokenizer)
    _fill(cache, documents, split.Fingerprint())
    return cache


def _plan(
    corpus: Corpus, stamp: str, config: Config, tokenizer: Tokenizer | None
) -> tuple[Contents, Tokenizer, Iterator[Document]]:
    """Chooses a new cache's split and its tokenizer. Also returns the documents to put in it."""
    copies, rest = split.copies_for(config.data, tokenizer), iter(corpus)
    opening = split.opening(rest)
    documents: Iterator[Document] = itertools.chain(opening, rest)
    if config.data.swap_fields:
        bound = corpus.held_out_bound(opening)
    else:
        bound = split.held_out_bound(opening, config.data.held_out_fraction, copies)
    trained_with = None if tokenizer else dataclasses.asdict(config.tokenizer)
    if tokenizer is None:
        more = list(itertools.islice(rest, 1))
        whole = itertools.chain(opening, more, rest)
        training = (each for each in whole if split.side_digest(each, copies) > bound)
        texts = sample_of(text for each in training for text in texts_of(each))
        tokenizer = build_tokenizer(config.tokenizer, texts)
        documents = iter(corpus if more else opening)
    contents = Contents(
        stamp=stamp,
        validation_fraction=config.data.held_out_fraction,
        held_out_bound=bound.hex(),
        trained_with=trained_with,
        start_id=tokenizer.start_id,
        end_id=tokenizer.end_id,
        tokenizer_digest=tokenizer.digest,
        has_prompts=bool(config.data.prompt_column),
        copies=copies,
        template_checksum=_template_checksum(tokenizer),
    )
    return contents, tokenizer, documents


def _unread(
    cache: TokenCache, corpus: Corpus
) -> tuple[Iterator[Document], split.Fingerprint] | None:
    """The documents that the cache lacks, and a hash of the rest, or None if those changed."""
    contents = cache.contents
    log.info(f"Checking the {cache.document_count:,} documents in {cache.folder}.")
    documents = iter(corpus)
    so_far = split.Fingerprint(itertools.islice(documents, cache.document_count))
    if str(so_far) != contents.fingerprint or (contents.finished and next(documents, None)):
        return None
    return documents, so_far


def _keeps_its_plan(
    cache: TokenCache, corpus: Corpus, stamp: str, config: Config, tokenizer: Tokenizer | None
) -> bool:
    """The split and the tokenizer also depend on text that an unfinished cache hasn't reached."""
    old = cache.contents
    if old.finished or old.stamp == stamp:
        return True
    new = _plan(corpus, stamp, config, tokenizer)[0]
    return (old.held_out_bound, old.tokenizer_digest) == (new.held_out_bound, new.tokenizer_digest)


def _fill(cache: TokenCache, documents: Iterator[Document], so_far: split.Fingerprint) -> None:
    """Tokenizes `documents` into the cache, committing each chunk, and marks it finished."""

    def encode_next() -> tuple[list[Document], list[list[int]]]:
        chunk = split.take(documents, _PIECE_DOCUMENTS, _PIECE_CHARACTERS)
        return chunk, encode_documents(cache.tokenizer, chunk)

    reported = time.monotonic()
    with ThreadPoolExecutor(1) as thread:  # tokenizes a chunk while the last is written
        chunk, encoded = encode_next()
        while chunk:
            coming = thread.submit(encode_next)
            digests = [so_far.add(document) for document in chunk]
            sides = [split.side_digest(each, cache.contents.copies) for each in chunk]
            cache.append(encoded, digests, sides)
            cache.commit(fingerprint=str(so_far))
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                log.info(f"Tokenized {cache.document_count:,} documents into {cache.folder}.")
                reported = time.monotonic()
            chunk, encoded = coming.result()
    cache.commit(finished=True)
