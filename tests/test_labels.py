"""Words, trees, CoNLL-U, attributes, and the phrases that are derived from dependencies."""

import random

import pytest
from helpers import needs_spacy

from ssd_jax import InputError, prepare
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data import labels
from ssd_jax.data.constituents import Word, constituents
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.data.trees import Parse, format_tree, parse_tree
from ssd_jax.data.words import join_words, split_words

TEXT = "Café Rouge isn't family-friendly (it's £9.50-20), but it's good."
WORDS = "Café Rouge is n't family - friendly ( it 's £ 9.50 - 20 ) , but it 's good ."


def test_the_tokenizer_cuts_and_joins_as_the_plain_functions_do():
    tokenizer = build_tokenizer(TokenizerConfig(kind="treebank", min_count=2), [TEXT, TEXT, "rare"])
    (ids,) = tokenizer.encode([TEXT])
    assert tokenizer.words(ids) == split_words(TEXT) == WORDS.split()
    assert tokenizer.decode(ids) == join_words(WORDS.split()) == TEXT
    assert (
        tokenizer.word_ids(["rare", "</s>", "Cafe\u0301"]) == [tokenizer.unknown_id] * 2 + ids[:1]
    )


@pytest.mark.parametrize(
    "text",
    [
        "(TOP (S (NP (DT the) (NN pub)) (VP (VBZ closes))))",
        "( (S (NP-SBJ-1 (DT the) (NN pub)) (VP (VBZ closes) (NP (-NONE- *T*)))) )",
        "(S (NP (*) (*)) (VP (*)))",
        "(ROOT(S(NP * *)(VP *)))",
        "(S (NP (DT *) (NOUN *)) (VP *))",
    ],
)
def test_each_way_to_write_a_tree(text):
    assert parse_tree(text).spans == [(0, 2, "S"), (0, 1, "NP"), (2, 2, "VP")]


def test_an_unknown_label_over_a_star_is_kept_for_the_classifier_to_refuse():
    assert parse_tree("(s (np *) (BOGUS *))").spans[1:] == [(0, 0, "np"), (1, 1, "BOGUS")]


def test_combining_marks_stay_in_their_word():
    assert split_words("हिंदी भाषा") == ["हिंदी", "भाषा"]


def test_random_dependencies_give_trees_that_nltk_reads_alike():
    import nltk

    rng = random.Random(0)
    relations = ["nsubj", "conj", "cc", "prep", "pobj", "aux", "mark", "relcl", "amod", "punct"]
    for _ in range(200):
        order = rng.sample(range(size := rng.randint(1, 12)), size)
        heads = {at: rng.choice(order[:n] * 9 + [at]) for n, at in enumerate(order)}
        tags = rng.choices(["NOUN", "VERB", "ADJ", "ADP", "PUNCT", "NUM"], k=size)
        spans = constituents([Word(heads[i], rng.choice(relations), tags[i]) for i in range(size)])
        parse = Parse(rng.choices("a()", k=size), tags, spans)
        assert parse_tree(text := format_tree(parse)) == parse
        tree = nltk.Tree.fromstring(text)
        phrases = [(x.label(), len(x.leaves())) for x in tree.subtrees() if x.height() > 2]
        assert phrases[1:] == [(label, last - first + 1) for first, last, label in spans]


@pytest.mark.parametrize(
    ("dependencies", "expected"),
    [
        (
            "It 2 nsubjpass PRON, is 2 auxpass AUX, located 2 ROOT VERB, near 2 prep ADP, "
            "Ranch 3 pobj PROPN, and 2 cc CCONJ, serves 2 conj VERB, food 6 dobj NOUN, "
            ". 2 punct PUNCT",
            "(S (NP *) (VP (VP * (VP * (PP * (NP *)))) * (VP * (NP *))) *)",
        ),
        (
            "a 1 det DET, pub 1 ROOT NOUN, that 3 nsubj WH, is 1 relcl AUX, cheap 3 acomp ADJ",
            "(NP (NP * *) (SBAR (WHNP *) (S (VP * (ADJP *)))))",
        ),
    ],
)
def test_phrases_follow_the_treebanks_conventions(dependencies, expected):
    rows = (each.split() for each in dependencies.split(", "))
    words = [
        Word(int(at), link, tag.replace("WH", "PRON"), tag == "WH") for _, at, link, tag in rows
    ]
    assert constituents(words) == parse_tree(expected).spans


def conllu(*rows):
    return "".join(
        "\t".join([*row.split(), *"_" * 6]) + "\n" if row[:1].isdigit() else row + "\n"
        for row in rows
    )


def test_conllu_and_trees_give_the_same_tags(tmp_path):
    rows = ["# text = don't", "1-2 don't _ _", "1 do do AUX", "2 n't not PART", "", "1 go go VERB"]
    (tmp_path / "a.conllu").write_text(conllu(*rows), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "a.mrg").write_text("(S (AUX do)\n   (PART n't))\n\n(S (VERB go))")
    for name in ("a.conllu", "a.mrg"):
        read = [text.parse[:2] for text in labels.read_parses(tmp_path / name, needs_spans=False)]
        assert read == [(["do", "n't"], ["AUX", "PART"]), (["go"], ["VERB"])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.trees", "(S (N a))\n(S (N a)\n(S (N a))", "line 2: the tree lacks 1 of its closing"),
        ("a.trees", "\n(S (N a)))", r"line 2: the tree is followed by '\)'"),
        ("a.trees", "(S (NP) (N a))", "line 1: the tree has brackets that hold no word"),
        ("a.txt", "plain text", "line 1: a tree begins with an opening bracket"),
        ("a.conllu", "# a\n1 do do AUX", "line 2: a word of CoNLL-U has"),
        ("a.conllu", conllu("1 do do _"), "line 1: the fourth column has no universal tag"),
        ("a.csv", "text\nhello", "must hold bracketed trees.*prepare labels"),
    ],
)
def test_a_bad_file_of_labels_names_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        list(labels.read_parses(tmp_path / name, needs_spans=False))


def test_attributes():
    parsed = labels.parse_attributes("name[Bar, One], customer rating[5 out of 5]")
    assert parsed == {"name": "Bar, One", "customer rating": "5 out of 5"}
    for text, message in {"food=French": "the form field", "a[b], a[c]": "two values"}.items():
        with pytest.raises(InputError, match=message):
            labels.parse_attributes(text)


@needs_spacy
def test_prepare_writes_a_tree_for_each_text(tmp_path):
    (tmp_path / "a.txt").write_text("The pub is near the river.\n" + "long " * 9)
    flags = [f"--data={tmp_path / 'a.txt'}", f"--output={tmp_path / 'a.trees'}", "--max_words=8"]
    prepare.main(["labels", *flags])
    assert (tmp_path / "a.trees").read_text() == (
        "(TOP (S (NP (DET The) (NOUN pub)) (VP (AUX is) (PP (ADP near) (NP (DET the) "
        "(NOUN river)))) (PUNCT .)))\n"
    )


def test_prepare_says_what_to_install(tmp_path):
    (tmp_path / "a.txt").write_text("A text.")
    flags = [f"--data={tmp_path / 'a.txt'}", f"--output={tmp_path / 'a.trees'}", "--parser=absent"]
    with pytest.raises(InputError, match="`labels` extra|spacy download absent"):
        prepare.main(["labels", *flags])
    assert not (tmp_path / "a.trees").exists()
