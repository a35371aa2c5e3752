"""A BERT or a RoBERTa, opened as a masked model with no training."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import MASKED, REFERENCE, random_model, tiny_config, tiny_values, write_wordpiece
from safetensors.numpy import load_file, save_file
from scipy import stats

import ssd_jax
from ssd_jax import InputError
from ssd_jax.api import model_of
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.guidance.guide import spec_of
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.sampling.editing import plan_edit
from ssd_jax.sampling.leanings import Leanings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The reference SSD-LM is a RoBERTa, once its two extra layers are left out."""
    made, pickles = tmp_path_factory.mktemp("masked") / "m", shutil.ignore_patterns("*.pt", "*.bin")
    shutil.copytree(REFERENCE / "ssdlm", made, ignore=pickles)
    tensors = load_file(REFERENCE / "ssdlm_tensors.safetensors")
    kept = {name: x for name, x in tensors.items() if name.startswith(("roberta.", "lm_head."))}
    save_file(kept, made / "model.safetensors", {"format": "pt"})
    return made


@pytest.fixture(scope="module")
def lm(folder):
    return ssd_jax.load(folder)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"template": "un___ed"},
        {"template": "a ___", "require": "b"},
        {"template": "a ___", "steps": 4},
    ],
)
def test_it_says_that_it_cannot_write_from_nothing(lm, arguments):
    with pytest.raises(InputError, match="can't write from nothing"):
        lm.generate("The", **arguments)


def test_it_has_no_likelihood(lm):
    with pytest.raises(InputError, match="only a few masks"):
        lm.log_prob_bound("a")
    with pytest.raises(InputError, match="no exact likelihood"):
        lm.log_prob("a")


def test_it_fills_templates_and_so_does_its_export(lm, tmp_path):
    templates = ["The ___ is near.", "___ and ___."]
    samples = lm.generate(template=templates)
    for template, sample in zip(templates, samples, strict=True):
        expected = template.replace("___", "{}").format(*sample.gaps)
        assert all(sample.gaps) and sample.text == expected
    lm.save(tmp_path / "export")
    assert ssd_jax.load(tmp_path / "export").generate(template=templates) == samples


def test_a_wordpiece_template_may_have_a_gap_beside_a_mark(tmp_path):
    write_wordpiece(tmp_path)
    config = tiny_config(MASKED, masked={"block_size": 0, "fills_only": True}, data={"pack": True})
    bert = random_model(config, from_hub(str(tmp_path)))
    (sample,) = bert.generate(template="the food!___!was cold.", max_new_tokens=16)
    assert sample.text.replace(" ", "") == f"thefood!{sample.gaps[0]}!wascold.".replace(" ", "")
    with pytest.raises(InputError, match="more than max_new_tokens"):
        bert.generate(template="the food was ___ cold", max_new_tokens=3)


def test_a_classifiers_leanings_rank_words_that_it_did_not_read(lm):
    """The score is linear in a word's embedding, and the probe has 128 of the words."""
    table, tokenizer = np.asarray(lm.params["word_table"]), lm.tokenizer
    direction = np.random.default_rng(0).normal(size=table.shape[1])
    ids = {f"It was{tokenizer.piece(n)}.": n for n in range(lm.vocab_size)}
    score = TextScore("linear", lambda texts: table[[ids[x] for x in texts]] @ direction, int)
    spec = dataclasses.replace(spec_of(ssd_jax.Guide(len)), text_score=score)
    leanings = Leanings(model_of(lm), [spec]).of_words
    assert stats.spearmanr(leanings, table @ direction).statistic > 0.8


def test_an_edit_refuses_settings_that_it_would_not_use(lm):
    with pytest.raises(InputError, match="takes no steps"):
        plan_edit(model_of(lm), "a b", guides=[ssd_jax.Guide(len)], steps=2)


def test_a_reward_ranks_its_fills(lm):
    def length(texts):
        return list(map(len, texts))

    plain = lm.generate(template="The ___ is near.", num_samples=4)
    (best,) = lm.generate(template="The ___ is near.", rewards=[length], particles=4)
    assert len(best.text) == max(len(each.text) for each in plain)


def test_it_edits_toward_a_guide(lm):
    def shorter(draft):
        return -(draft.probs[:, draft.params] == 0).sum() * 1.0

    text = "the food was very cold today"
    guide = ssd_jax.Guide(shorter, params=lm.tokenizer.end_id)
    (edit,) = lm.edit(text, guides=[guide], amount=0.2)
    assert len(lm.encode(edit.text)) < len(lm.encode(text))
    assert len(set(text.split()) - set(edit.text.split())) == 1


def test_training_starts_from_its_own_mask(lm, folder, tmp_path):
    values = tiny_values(data={"toy_documents": 20}, train={"steps": 1, "eval_samples": 0})
    values["model"] = {"family": "masked", "max_length": 16, "init_from": str(folder)}
    values["optimizer"] = {"name": "adamw"}  # whose first step has a learning rate of 0
    del values["diffusion"]
    trained = ssd_jax.fit(values, tmp_path / "run")
    mask = json.loads((folder / "vocab.json").read_text())["<mask>"]
    np.testing.assert_allclose(trained.params["mask_row"][0], lm.params["word_table"][mask])
    assert not trained.config.masked.fills_only


@pytest.mark.torch
def test_its_logits_are_those_of_transformers(lm, folder):
    import torch
    import transformers

    ids = [*lm.encode("The<mask> is near."), lm.tokenizer.end_id]
    expected = transformers.AutoModelForMaskedLM.from_pretrained(folder)(torch.tensor([ids])).logits
    mask = lm.tokenizer.encode("<mask>")[0]
    ours = lm.denoise(None, [np.where(np.equal(ids, mask), lm.process.mask_id, ids)], [0.1])
    np.testing.assert_allclose(ours[..., :-1], expected.detach(), atol=1e-4)
