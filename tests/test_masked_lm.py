"""A BERT or a RoBERTa, opened as a masked model with no training."""

import json
import shutil

import numpy as np
import pytest
from helpers import REFERENCE, tiny_values
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax import InputError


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
        assert sample.text == template.replace("___", "{}").format(*sample.gaps)
    lm.save(tmp_path / "export")
    assert ssd_jax.load(tmp_path / "export").generate(template=templates) == samples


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
