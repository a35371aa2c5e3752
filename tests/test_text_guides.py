"""Classifiers of pairs, NLI models, regression heads and sentence embedders."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REFERENCE, tokenizer_of, write_wordpiece
from safetensors.numpy import load_file, save_file
from scipy import special

import ssd_jax
from ssd_jax import convert, sample
from ssd_jax.guidance.guide import Draft, spec_of

TEXTS = ["The food was late.", "Superb!", "a b c"]
PAIRS = list(zip(TEXTS, ["the food was cold", "It is good.", "d"], strict=True))


def changed_copy(folder, new, **changes):
    shutil.copytree(folder, new)
    config = json.loads((new / "config.json").read_text())
    (new / "config.json").write_text(json.dumps(config | changes))
    return new


def drafted_score(guide, encoder, prompt, text):
    """What the guide gives a block that is sure of `text`."""
    spec, tokenizer = spec_of(guide), tokenizer_of(encoder)
    context, block = tokenizer.encode([prompt, text])
    params = spec.params_for(tokenizer, len(block), False)
    probs = jax.nn.one_hot(jnp.array(block), tokenizer.vocab_size)
    padded = jnp.array([tokenizer.start_id, *context, 7, 7])
    return jax.jit(spec.score)(Draft(probs, padded, 1 + len(context), 0, params, None))


@pytest.fixture(scope="module")
def nli(shallow_classifier, tmp_path_factory):
    labels = {"id2label": {0: "contradiction", 1: "ENTAILMENT", 2: "neutral"}, "label2id": None}
    folder = tmp_path_factory.mktemp("nli") / "model"
    return ssd_jax.Classifier(changed_copy(shallow_classifier, folder, **labels))


def test_a_sentence_is_a_hypothesis_for_an_nli_model(nli):
    hypothesis, text = "It is about food.", "The food was very good"
    expected = special.log_softmax(nli.logits([(text, hypothesis)])[0])[1]
    assert nli.reward(hypothesis)([text]) == pytest.approx([expected], abs=1e-5)
    found = drafted_score(nli.guide(hypothesis), nli, "The food was", " very good")
    assert found == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ssd_jax.InputError, match="no label 'entails'.*takes a sentence"):
        nli.guide("entails")


def test_the_generated_text_can_be_either_of_a_pair(nli):
    chances = special.log_softmax(nli.logits([("x y", "good"), ["good", "x y"]]), axis=1)[:, 2]
    found = [nli.reward("neutral", **{place: "x y"})(["good"])[0] for place in ("before", "after")]
    assert found == pytest.approx(chances, abs=1e-5) and abs(found[0] - found[1]) > 1e-3
    with pytest.raises(ssd_jax.InputError, match="Give before or after"):
        nli.guide(0, before="a", after="b")


@pytest.mark.parametrize("texts", ["one text", [("a", "b", "c")], [3], [("a", None)]])
def test_what_is_neither_texts_nor_pairs_is_refused(nli, texts):
    with pytest.raises(ssd_jax.InputError, match="list of texts|a text or a pair"):
        nli.logits(texts)


def test_a_regression_head_is_a_score(shallow_classifier, tmp_path):
    folder = changed_copy(shallow_classifier, tmp_path / "c", id2label={0: "x"}, label2id=None)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: x[:1] for name, x in tensors.items() if "out_proj" in name}
    save_file(tensors, folder / "model.safetensors")
    scorer, expected = ssd_jax.Classifier(folder), ssd_jax.Classifier(shallow_classifier)
    expected = expected.logits(TEXTS)[:, 0]
    np.testing.assert_allclose(scorer.reward()(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(scorer.reward(away=True)(TEXTS), -expected, atol=1e-5)
    with pytest.raises(ssd_jax.InputError, match="gives a score and no label"):
        ssd_jax.Evaluator(judge=None, classifier=scorer).score(TEXTS, label="x")


@pytest.fixture
def embedder_folder(shallow_classifier, tmp_path):
    folder = changed_copy(shallow_classifier, tmp_path / "e", architectures=["RobertaModel"])
    tensors = load_file(folder / "model.safetensors")
    body = {name: x for name, x in tensors.items() if "classifier" not in name}
    save_file(body, folder / "model.safetensors")
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "p"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "p").mkdir()
    (folder / "p/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def test_an_embedder_scores_by_cosine_similarity(embedder_folder):
    embedder = ssd_jax.Embedder(embedder_folder)
    aim, text = embedder.embed(["a b c", "The food was very good"])
    assert embedder.reward("a b c")(["a b c"]) == pytest.approx([1], abs=1e-5)
    found = drafted_score(
        embedder.guide("a b c", away=True), embedder, "The food", " was very good"
    )
    assert found == pytest.approx(-aim @ text, abs=1e-4)


def test_an_embedder_follows_its_sentence_bert_config(embedder_folder):
    plain, text = ssd_jax.Embedder(embedder_folder), "The Food Was Very Good, And So Was The Soup"
    settings = '{"max_seq_length": 6, "do_lower_case": true}'
    (embedder_folder / "sentence_bert_config.json").write_text(settings)
    start = tokenizer_of(plain).decode(tokenizer_of(plain).encode(text.lower())[:4])
    found = ssd_jax.Embedder(embedder_folder).embed([text])
    np.testing.assert_allclose(found, plain.embed([start]), atol=1e-6)


def test_a_converted_embedder_gives_the_same_vectors(embedder_folder, tmp_path):
    (embedder_folder / "sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    (embedder_folder / "p/config.json").write_text('{"pooling_mode_cls_token": true}')
    convert.main([f"--model={embedder_folder}", f"--output={tmp_path}/new"])
    before, after = (ssd_jax.Embedder(x).embed(TEXTS) for x in (embedder_folder, tmp_path / "new"))
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("p/config.json", '{"pooling_mode_max_tokens": true}', "pools by max_tokens"),
        ("modules.json", '[{"type": "models.Dense", "path": "d"}]', "has a Dense module"),
        ("modules.json", "[3]", "is damaged"),
    ],
)
def test_an_embedder_that_would_be_misread_is_refused(embedder_folder, file, text, message):
    (embedder_folder / file).write_text(text)
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.Embedder(embedder_folder)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--embedder E", "--close_to or --far_from"),
        ("--close_to x", "need an --embedder"),
        ("--embedder E --close_to x --label 0", "are for a --classifier"),
        ("--classifier C --label 0 --as_reward --guidance_every 2", "--as_reward takes none"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        sample.main(flags.split())


def their_outputs(name, kind, *texts):
    import torch
    import transformers

    batch = transformers.AutoTokenizer.from_pretrained(name)(
        *map(list, texts), padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return getattr(transformers, kind).from_pretrained(name).eval()(**batch), batch


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["roberta", "bert"])
def test_pairs_match_transformers(kind, tmp_path):
    import torch
    import transformers

    folder = REFERENCE / "classifier"
    if kind == "bert":  # which marks the second text with a token type
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(
            vocab_size=write_wordpiece(tmp_path),
            intermediate_size=8,
            initializer_range=0.3,
            **sizes,
        )
        transformers.BertForSequenceClassification(config).save_pretrained(folder := tmp_path)
    theirs, _ = their_outputs(
        folder, "AutoModelForSequenceClassification", *zip(*PAIRS, strict=True)
    )
    ours = ssd_jax.Classifier(folder)
    np.testing.assert_allclose(ours.logits(PAIRS), theirs.logits, atol=1e-4)
    found = drafted_score(ours.guide(1, before=TEXTS[0]), ours, "the food", " was cold")
    assert found == pytest.approx(float(theirs.logits[0].log_softmax(0)[1]), abs=1e-4)


@pytest.mark.torch
def test_an_embedder_from_the_hub_matches_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    theirs, batch = their_outputs(name, "AutoModel", TEXTS)
    sums = (theirs.last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1).numpy()
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(ssd_jax.Embedder(name).embed(TEXTS), expected, atol=1e-4)
