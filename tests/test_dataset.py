import numpy as np
import pytest
from helpers import REFERENCE, WORDS

import ssd_jax
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import split
from ssd_jax.data.dataset import Documents
from ssd_jax.data.rows import Dataset
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.data.toy import toy_corpus

LETTERS = build_tokenizer(TokenizerConfig(kind="word"), [WORDS])
CORPUS = toy_corpus(300)


def dataset(texts, row_length, pack):
    wrapped = [[LETTERS.start_id, *ids, LETTERS.end_id] for ids in LETTERS.encode(texts)]
    documents = Documents(np.concatenate(wrapped), np.cumsum(list(map(len, wrapped))))
    return Dataset(documents, row_length, pack)


def split_documents(documents, fraction):
    bound = split.held_out_bound(documents, fraction)
    training = [each for each in documents if split.digest(each) > bound]
    return training, sorted(set(documents) - set(training))


def shown(documents, row_length, pack):
    data = dataset(documents, row_length, pack)
    batch = data.rows(np.arange(len(data))).examples
    return [LETTERS.decode(row.tolist()) for row in batch.tokens], batch.length.tolist()


def test_one_document_to_a_row_and_a_long_one_goes_on():
    assert shown(["a b", "c d e f g h"], 5, pack=False) == (
        ["<s> a b</s></s>", "<s> c d e f", " g h</s></s></s>"],
        [4, 5, 3],
    )


def test_packed_rows():
    assert shown(["a b", "c d e f g h"], 5, pack=True) == (
        ["<s> a b</s><s>", " c d e f g", " h</s></s></s></s>"],
        [5, 5, 2],
    )


def test_each_epoch_has_every_row_once_in_a_new_order():
    data = dataset(WORDS.split()[:10], 4, pack=False)
    seen = np.concatenate(
        [data.rows(data.draw(0, step, 4)).examples.tokens[:, 1] for step in range(5)]
    )
    assert len(set(seen[:10])) == len(set(seen[10:])) == 10
    assert seen[:10].tolist() != seen[10:].tolist()
    assert data.rows(data.draw(0, 1, 4)).examples.tokens[:, 1].tolist() == seen[4:8].tolist()
    assert data.rows(data.draw(1, 1, 4)).examples.tokens[:, 1].tolist() != seen[4:8].tolist()


@pytest.mark.parametrize("pack", [False, True])
def test_rows_hold_every_token_but_one_that_would_be_alone(pack):
    rng = np.random.default_rng(0)
    for length in range(2, 9):
        sizes = rng.integers(2, 20, size=30)
        data = Dataset(Documents(np.arange(sizes.sum()), sizes.cumsum()), length, pack)
        streams = np.split(data.tokens, [] if pack else sizes.cumsum()[:-1])
        cut = [x[i : i + length].tolist() for x in streams for i in range(0, len(x), length)]
        batch = data.rows(np.arange(len(data))).examples
        found = [row[:size].tolist() for row, size in zip(*batch[:2], strict=True)]
        assert found == [row for row in cut if len(row) > 1]


def test_the_split_keeps_copies_together_whatever_the_order():
    documents = [str(number % 100) for number in range(300)]
    training, held_out = split_documents(documents, 0.1)
    assert len(held_out) == 10 and len(training) == 270 and not set(training) & set(held_out)
    assert split_documents(documents[::-1], 0.1)[1] == held_out


def test_one_document_can_not_be_split():
    assert split_documents(["a"], 0) == (["a"], [])
    with pytest.raises(ssd_jax.InputError, match="validation_fraction=0"):
        split_documents(["a", "a"], 0.1)


def test_bpe_takes_any_text_and_gives_it_back():
    tokenizer = build_tokenizer(TokenizerConfig(vocab_size=300), CORPUS)
    assert tokenizer.vocab_size == 300
    rng = np.random.default_rng(0)
    pieces = ["fox", " ", "\n", "日本", "é", "🙂", "</s>", "<s>", ".", "\x1b", "£"]
    for _ in range(100):
        text = "A" + "".join(rng.choice(pieces, size=8))
        (ids,) = tokenizer.encode([text])
        assert tokenizer.decode(ids) == " " + text
        assert not {tokenizer.start_id, tokenizer.end_id} & set(ids)


def test_the_word_tokenizer_keeps_case_and_spacing():
    tokenizer = build_tokenizer(TokenizerConfig(kind="word", tidy_spaces=True), CORPUS)
    (ids,) = tokenizer.encode(["At dusk ,  a fox found a zebra ."])
    assert len(ids) == 9 and tokenizer.decode(ids) == " At dusk, a fox found a<unk>."


def test_a_hub_tokenizer_agrees_with_transformers():
    import transformers

    name = str(REFERENCE / "ssdlm")
    ours = build_tokenizer(TokenizerConfig(kind="hub", name=name), [])
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(CORPUS[:5])  # longer than its model_max_length
    assert [ours.start_id, *ours.encode([text])[0], ours.end_id] == theirs(text)["input_ids"]
    assert ours.vocab_size == len(theirs)


def test_a_tokenizer_that_can_not_be_loaded(tmp_path):
    with pytest.raises(ssd_jax.InputError, match="Can't load the tokenizer"):
        build_tokenizer(TokenizerConfig(kind="hub", name=str(tmp_path)), [])
