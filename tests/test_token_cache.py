import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import REFERENCE, TESTS, column, config_flags, files_of, run_config, write_wordpiece

import ssd_jax
from ssd_jax import prepare
from ssd_jax.config.sections import TokenizerConfig, check_config
from ssd_jax.data import cache as cache_module
from ssd_jax.data import preparation, split, tokenizer_training
from ssd_jax.data.cache import TokenCache
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.data.toy import toy_corpus

pytestmark = pytest.mark.usefixtures("shared_shapes")
CORPUS = toy_corpus(200)
VERSIONS = sorted((TESTS / "stored").glob("v*/tokens"))


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_PIECE_DOCUMENTS", 30)
    (tmp_path / "text.txt").write_text("\n".join(CORPUS))
    return tmp_path / "text.txt"


@pytest.fixture
def encoded(monkeypatch):
    """Every text that is tokenized."""
    seen, encode = [], Tokenizer.encode_literally
    monkeypatch.setattr(
        Tokenizer, "encode_literally", lambda self, x: seen.extend(x) or encode(self, x)
    )
    return seen


def settings(path="", cache="", tokenizer=(), **data):
    data |= {"path": str(path), "cache": str(cache), "toy_documents": 0}
    return run_config(data=data, tokenizer=dict(tokenizer))


def tokenize(*given, **changes):
    return preparation.tokenize(check_config(settings(*given, **changes)))


def texts(cache, documents):
    each = np.split(documents.tokens, documents.ends[:-1])
    assert {(ids[0], ids[-1]) for ids in each} == {(0, 1)}  # the start and the end
    return [cache.tokenizer.decode(ids[1:-1].tolist()).strip() for ids in each]


def arrays(folder):
    return {path.name: x for path, x in files_of(folder).items() if path.name != "cache.json"}


def test_the_cache_has_each_document_on_its_own_side(text):
    cache = tokenize(text, tokenizer={"kind": "bpe"})
    held_out = texts(cache, cache.held_out(10**6))
    assert held_out == sorted(set(CORPUS), key=split.digest)[:10]
    assert texts(cache, cache.training()) == [each for each in CORPUS if each not in held_out]
    assert texts(cache, cache.held_out(30)) == held_out[:2]
    assert isinstance(cache.training().tokens, np.memmap)


def test_a_corpus_longer_than_its_opening_holds_out_about_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_OPENING_DOCUMENTS", 1000)
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(10_000))))
    counts = tokenize(tmp_path / "a.txt", validation_fraction=0.2).contents.counts
    assert 1700 < counts["held_out.ends"] < 2300 and counts["train.ends"] > 7000


def test_ids_past_16_bits_are_kept(tmp_path):
    words = ["".join(chr(97 + n // 26**k % 26) for k in range(4)) for n in range(66_000)]
    (tmp_path / "a.txt").write_text(" ".join(words))
    cache = tokenize(tmp_path / "a.txt", tokenizer={"vocab_size": 10**5}, validation_fraction=0.0)
    assert texts(cache, cache.training()) == [" ".join(words)]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_it_goes_on_where_it_was_interrupted(text, tmp_path, monkeypatch, encoded, failure):
    tokenize(text, tmp_path / "whole")
    commit = TokenCache.commit

    def fail_at_the_third_piece(self, **changes):  # after its tokens are written
        if self.document_count == 90:
            raise failure
        commit(self, **changes)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, ssd_jax.InputError)):
        patch.setattr(TokenCache, "commit", fail_at_the_third_piece)
        tokenize(text, tmp_path / "stopped")
    encoded.clear()
    tokenize(text, tmp_path / "stopped")
    assert encoded == CORPUS[60:] and arrays(tmp_path / "stopped") == arrays(tmp_path / "whole")


def test_the_same_text_is_tokenized_once_wherever_it_goes(text, tmp_path, encoded):
    first = tokenize(text, tmp_path / "tokens").contents
    moved = shutil.move(text, tmp_path / "moved.txt")
    for path in (moved, moved, ""):
        assert tokenize(path, tmp_path / "tokens").contents.fingerprint == first.fingerprint
    assert encoded == CORPUS


def edit_keeping_the_size_and_time(path):
    before = path.stat()
    path.write_text(path.read_text().replace("fox", "owl"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        edit_keeping_the_size_and_time,
        lambda path: path.write_text("\n".join([*CORPUS, "An owl."])),
        lambda path: path.write_text("\n".join(CORPUS[:-1])),
    ],
)
def test_changed_text_replaces_our_own_cache_but_not_the_users(text, tmp_path, change):
    named = tokenize(text, tmp_path / "tokens"), tokenize(text)
    before, mapped = files_of(tmp_path / "tokens"), named[1].training()
    change(text)
    fresh = str(split.Fingerprint(text.read_text().split("\n")))
    assert tokenize(text).contents.fingerprint == fresh != named[1].contents.fingerprint
    np.testing.assert_equal(mapped, named[0].training())  # a run that is under way is not upset
    with pytest.raises(ssd_jax.InputError, match="the text has changed.*--overwrite"):
        tokenize(text, tmp_path / "tokens")
    assert files_of(tmp_path / "tokens") == before

    prepare.main([*config_flags(settings(text, tmp_path / "tokens")), "--overwrite"])
    assert tokenize(text, tmp_path / "tokens").contents.fingerprint == fresh


def test_another_tokenizer_or_split_is_noticed(text, tmp_path):
    theirs = shutil.copytree(REFERENCE / "ssdlm", tmp_path / "theirs")
    hub, folder = {"kind": "hub", "name": str(theirs)}, tmp_path / "tokens"
    tokenize(text, folder, hub)
    with pytest.raises(ssd_jax.InputError, match="it has data.validation_fraction=0.05"):
        tokenize(text, folder, hub, validation_fraction=0.5)
    merges = (theirs / "merges.txt").read_text().splitlines(keepends=True)
    (theirs / "merges.txt").write_text("".join(merges[:-1]))
    for path, tokenizer in [(text, hub), ("", hub), (text, {"kind": "word"})]:
        with pytest.raises(ssd_jax.InputError, match="another tokenizer"):
            tokenize(path, folder, tokenizer)


@pytest.mark.parametrize("name", ["train.tokens", "cache.json", "tokenizer.json"])
def test_a_cache_that_is_cut_short_says_so(text, tmp_path, name):
    path = tokenize(text, tmp_path / "tokens").folder / name
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ssd_jax.InputError, match="is damaged.*--overwrite"):
        tokenize(text, tmp_path / "tokens")


def test_any_changed_byte_is_refused_in_the_users_cache_and_mended_in_ours(text, tmp_path):
    named, own = tokenize(text, tmp_path / "tokens").folder, tokenize(text).folder
    for path, content in files_of(named).items():
        if path.name != ".lock":
            at = content.find(b'bound": "') + 20 if path.name == "cache.json" else len(content) // 2
            changed = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
            for folder in (named, own):
                (folder / path.name).write_bytes(changed)
            with pytest.raises(ssd_jax.InputError, match="is damaged.*--overwrite"):
                tokenize(text, named)
            path.write_bytes(content)
            assert arrays(tokenize(text).folder) == arrays(named)


def test_an_older_cache_with_an_id_outside_the_vocabulary_is_refused(tmp_path):
    folder = shutil.copytree(TESTS / "stored/v2/tokens", tmp_path / "tokens")
    np.memmap(folder / "train.tokens", np.uint8)[5] = 200
    with pytest.raises(ssd_jax.InputError, match="train.tokens has changed"):
        tokenize(cache=folder)


@pytest.mark.parametrize("named", [False, True])
def test_later_text_that_changed_after_an_interruption_trains_the_tokenizer(
    text, tmp_path, monkeypatch, named
):
    folder, append = tmp_path / "tokens" if named else "", TokenCache.append

    def stop_at_the_second_piece(self, *arguments):
        if self.document_count:
            raise KeyboardInterrupt
        append(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenCache, "append", stop_at_the_second_piece)
        tokenize(text, folder)
    text.write_text("\n".join([*CORPUS[:100], *(f"Zebras ate {n} figs." for n in range(100))]))
    assert arrays(tokenize(text, folder).folder) == arrays(tokenize(text, tmp_path / "new").folder)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_older_cache_serves_its_own_runs_and_no_new_one(tmp_path, monkeypatch, version, named):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stored = TokenCache.open(TESTS / "stored" / version / "tokens")
    cached = json.loads((stored.folder.parent / "expected.json").read_text())["cached_texts"]
    (path := tmp_path / "text.txt").write_text(
        "\n".join(toy_corpus(20) if version == "v1" else cached)
    )
    fresh, cache = tokenize(path, tmp_path / "fresh"), tmp_path / "tokens" if named else ""
    shutil.rmtree(folder := tokenize(path, cache).folder)
    shutil.copytree(stored.folder, folder)

    new = tokenize(path, cache)
    assert new.contents == fresh.contents and arrays(new.folder) == arrays(fresh.folder)
    assert (
        files_of(stored.folder).items()
        == {stored.folder / x.name: x.read_bytes() for x in folder.iterdir() if x.is_file()}.items()
    )
    config = check_config(settings(path, cache, reader_version=1))
    old = preparation.tokenize(config, stored.tokenizer)
    assert old.folder == folder and old.contents.checksums is None  # so it wasn't made again


def test_a_cache_that_release_0_2_left_unfinished_is_finished(tmp_path):
    stored = TESTS / "stored/release-0.2"
    folder = shutil.copytree(stored / "unfinished/tokens", tmp_path / "tokens")
    given = {"tokenizer": {"tidy_spaces": True}, "validation_fraction": 0.25, "reader_version": 1}
    cache, fresh = (tokenize(stored / "inputs/untidy.txt", x, **given) for x in (folder, ""))
    assert cache.contents.checksums is None and arrays(folder) == arrays(fresh.folder)


@pytest.mark.parametrize(
    "copy",
    [
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace(" ", "  ").replace(".", " ."),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        str.upper,
    ],
)
def test_copies_that_get_the_same_tokens_fall_on_one_side(tmp_path, copy):
    originals, tokenizer = [f"Café {x}" for x in CORPUS], {"tidy_spaces": True}
    if copy is str.upper:
        write_wordpiece(tmp_path)
        tokenizer = {"kind": "hub", "name": str(tmp_path)}
    (tmp_path / "a.txt").write_text("\n".join([*originals, *map(copy, originals)]))
    cache = tokenize(tmp_path / "a.txt", tokenizer=tokenizer, validation_fraction=0.2)
    sides = cache.training(), cache.held_out(10**6)
    training, held_out = (set(map(bytes, np.split(x.tokens, x.ends[:-1]))) for x in sides)
    assert len(held_out) == 40 and len(training) + len(held_out) == len(set(originals))
    assert not training & held_out


@pytest.mark.parametrize("unit", ["line", "file"])
def test_the_tokenizer_sees_all_parts_of_a_sorted_corpus(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(split, "_OPENING_CHARACTERS", 10**5)
    monkeypatch.setattr(tokenizer_training, "_SAMPLE_CHARACTERS", 10**5)
    for word in (words := ["apple", "quince", "яблоко"]):
        (tmp_path / f"{word}.txt").write_text(f"{word} {word} {word}.\n" * 9000)
    cache = tokenize(tmp_path, text_unit=unit, validation_fraction=0.0)
    assert cache.tokenizer.unknown_id not in cache.training().tokens
    assert cache.document_count == (3 if unit == "file" else 27_000)
    assert cache.tokenizer.decode(cache.tokenizer.encode(" ".join(words))).split() == words


def test_a_sample_of_a_corpus_is_even_and_bounded(monkeypatch):
    monkeypatch.setattr(tokenizer_training, "_SAMPLE_TEXTS", 2000)
    drawn = tokenizer_training.sample_of(map(str, range(100_000)))
    counts = np.bincount(np.array(drawn, int) // 25_000)
    assert 1700 < len(drawn) <= 2000 and counts.min() > 0.2 * len(drawn)


@pytest.mark.parametrize("letter", ["a", "猫", "7", "-"])
def test_merges_are_learned_from_bounded_pieces_of_an_unbroken_run(letter):
    """The cost is in the square of a piece's length, which the longest token shows."""
    config, text = TokenizerConfig(vocab_size=300), letter * 10**4
    tokenizer = tokenizer_training.build_tokenizer(config, [text])
    assert 100 < max(map(len, tokenizer.pieces)) <= 256
    assert tokenizer.decode(tokenizer.encode(text)).strip() == text


def test_another_chat_template_is_another_tokenizer(text, tmp_path):
    tokenizer = tokenize(text, tmp_path / "tokens").tokenizer.with_conventions(chat_template="x")
    with pytest.raises(ssd_jax.InputError, match="another tokenizer"):
        preparation.tokenize(check_config(settings(text, tmp_path / "tokens")), tokenizer)


@pytest.mark.parametrize("folder, message", [("", "other files"), ("text.txt", "is a file")])
def test_a_users_own_folder_is_not_made_a_cache(text, tmp_path, folder, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        tokenize(text, tmp_path / folder)


def test_prepared_tokens_train_without_their_text(text, tmp_path, finished_run, capsys):
    prepare.main(config_flags(settings(text, tmp_path / "tokens")))
    assert "190 documents, and 10 more held out" in capsys.readouterr().out
    text.unlink()
    ssd_jax.fit(settings(cache=tmp_path / "tokens"), tmp_path / "run")
    assert column(tmp_path / "run", "loss") == column(finished_run, "loss")


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.parent.name)
def test_each_format_version_still_opens(stored, tmp_path):
    expected = json.loads((stored.parent / "expected.json").read_text())["cached_texts"]
    cache = tokenize(cache=shutil.copytree(stored, tmp_path / "tokens"))
    assert texts(cache, cache.training()) + texts(cache, cache.held_out(100)) == expected

    record = cache.folder / "cache.json"
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ssd_jax.InputError, match="version 99.*Upgrade"):
        tokenize(cache=cache.folder)


def test_the_current_format_version_has_a_stored_example():
    assert TESTS / f"stored/v{cache_module.FORMAT_VERSION}/tokens" in VERSIONS
