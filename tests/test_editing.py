import shutil

import numpy as np
import pytest
from helpers import (
    DIFFUSION_LM,
    ONE_LAYER,
    WORDS,
    random_model,
    random_word_model,
    read_rows,
    tiny_config,
)
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax import sample
from ssd_jax.sampling.editing import changed_words

pytestmark = pytest.mark.usefixtures("shared_shapes")


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


def lacks_token(draft):
    return -draft.probs[:, draft.params].sum()


@pytest.fixture(scope="module")
def no_q(model):
    return [ssd_jax.Guide(lacks_token, params=model.encode("q")[-1])]


def test_an_edit_changes_the_word_that_counts_and_keeps_the_layout(model, no_q):
    (edited,) = model.edit("  a b c d.\n\ne f g q h i j k\n", guides=no_q)
    assert edited.text.startswith("  a b c d.\n\ne f") and edited.text.endswith("j k\n")
    assert "q" not in edited.text


def test_a_text_that_needs_no_edit_or_may_have_none_is_returned_whole(model, no_q):
    texts = ["a b c", "", " \n", "a  b,\tc!"]
    assert [each.text for each in model.edit(texts, guides=no_q)] == texts
    assert model.edit("a q", guides=no_q, amount=0)[0].text == "a q"


@pytest.mark.parametrize("seed", range(3))
def test_an_edit_stays_within_its_amount(model, no_q, seed):
    rng, amount = np.random.default_rng(seed), (0.1, 0.2, 0.4)[seed]
    words = tuple(rng.permutation([*rng.choice(WORDS.split()[:-1], 5), *"qqqqq"]))
    (edited,) = model.edit(" ".join(words), guides=no_q, amount=amount, seed=seed)
    assert changed_words(words, tuple(edited.text.split())) <= 10 * amount
    assert 5 - 10 * amount <= edited.text.count("q") < 5


@pytest.mark.parametrize(
    "after, count", [("a b c", 0), ("a x c", 1), ("a c", 1), ("x y a b c", 2), ("x y", 3)]
)
def test_changed_words(after, count):
    assert changed_words(("a", " b", " c"), tuple(after.split())) == count


def test_the_command_edits_a_file(model, shallow_classifier, tmp_path):
    sharp = shutil.copytree(shallow_classifier, tmp_path / "sharp")  # so that one word can matter
    tensors = load_file(sharp / "model.safetensors")
    tensors["classifier.out_proj.weight"] = 300 * tensors["classifier.out_proj.weight"]
    save_file(tensors, sharp / "model.safetensors")
    model.save(tmp_path / "model")
    texts = ["a b c d e f", "g h i j k l"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    sample.main(
        f"--model {tmp_path}/model --edits {tmp_path}/texts.txt --output {tmp_path}/out.jsonl "
        f"--classifier {sharp} --label neutral --amount 0.2".split()
    )
    rows, reward = (
        read_rows(tmp_path / "out.jsonl"),
        ssd_jax.Classifier(sharp).reward(1),
    )
    assert [row["original"] for row in rows] == texts
    assert (reward([row["text"] for row in rows]) > reward(texts)).all()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--edit a", "needs a guide"),
        ("--amount 0.5", "is for --edit"),
        ("--edit a GUIDE --amount 2", "amount must be"),
        ("--edit a GUIDE --guidance_strength 3", "no guide's strength"),
        ("--edit a GUIDE --require b", "no lexical constraint"),
        ("--edit a GUIDE --best_of 2", "no lexical constraint"),
        (f"--edit {'a' * 20_001} GUIDE", "at most 20,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_flags(shallow_classifier, flags, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        sample.main(flags.replace("GUIDE", f"--classifier {shallow_classifier} --label 0").split())


def test_an_edit_that_misses_its_label_says_so(model, shallow_classifier, caplog):
    guide = ssd_jax.Classifier(shallow_classifier).guide(1, confidence=0.999999)
    (edited,) = model.edit("a b c", guides=[guide])
    assert edited.info["passed"] is False and "1 of 1 samples missed" in caplog.text


def test_a_word_keeps_its_quotes(model, no_q):
    for each in model.edit('a "q" b c', guides=no_q, amount=1, num_samples=4):
        assert each.text.count('"') == 2
        assert not each.text.split('"')[1].startswith(" ")


def test_a_span_may_grow_or_shrink(model, no_q):
    lengths = {len(x.text.split()) for x in model.edit("a b q c d e", guides=no_q, num_samples=4)}
    wants_q = [ssd_jax.Guide(lambda draft: -lacks_token(draft), params=model.encode("q")[-1])]
    longer = model.edit("q q", guides=wants_q, amount=1, num_samples=4)
    assert min(lengths) < 6 and max(len(x.text.split()) for x in longer) > 2


def test_the_editors_own_prompts_bring_no_warning(model, no_q, caplog):
    model.edit("a zebra b q", guides=no_q)
    assert "Prompts" not in caplog.text


def test_a_diffusion_lm_points_to_templates(no_q):
    with pytest.raises(ssd_jax.InputError, match="can't edit.*template"):
        random_word_model(tiny_config(DIFFUSION_LM)).edit("a", guides=no_q)
