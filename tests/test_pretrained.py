"""Models in transformers' layout, against transformers' own PyTorch models."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import REFERENCE, write_wordpiece
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax import convert
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source

TEXTS = ["The food was cold, and the waiter never came back to our table.", "Superb!", "a b c"]
AUTO_CLASSES = {
    "masked LM": "AutoModelForMaskedLM",
    "causal LM": "AutoModelForCausalLM",
    "sequence classifier": "AutoModelForSequenceClassification",
}


def largest_difference(name, task):
    """Over a padded batch, each side using its own tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        model = getattr(transformers, AUTO_CLASSES[task]).from_pretrained(name).eval()
        expected = model(**batch).logits.numpy()
    if task == "sequence classifier":
        return np.abs(ssd_jax.Classifier(name).logits(TEXTS) - expected).max()
    network = read_pretrained(Source(name), task).network()
    tokens, present = batch["input_ids"].numpy(), batch["attention_mask"].numpy() == 1
    assert not present.all()
    inputs = (tokens, present) if task == "masked LM" else (tokens,)
    found = jax.jit(lambda network, inputs: jax.vmap(network)(*inputs))(network, inputs)
    return np.abs(found - expected)[present].max()


@pytest.mark.parametrize(
    "name, task",
    [
        ("FacebookAI/roberta-base", "masked LM"),
        ("distilbert/distilbert-base-uncased", "masked LM"),
        ("google-bert/bert-base-uncased", "masked LM"),
        ("openai-community/gpt2", "causal LM"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sequence classifier"),
    ],
)
@pytest.mark.torch
def test_hub_models_match_transformers(name, task, record_property):
    difference = largest_difference(name, task)
    record_property("difference", float(difference))
    assert difference < 1e-3


@pytest.mark.torch
def test_a_roberta_classifier_matches_transformers():
    assert largest_difference(str(REFERENCE / "classifier"), "sequence classifier") < 1e-4


@pytest.mark.torch
def test_a_bert_classifier_matches_transformers(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=write_wordpiece(tmp_path), intermediate_size=8, initializer_range=0.3, **sizes
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    assert largest_difference(str(tmp_path), "sequence classifier") < 1e-4


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(REFERENCE / "classifier", tmp_path / "classifier")


def logits_of(folder):
    return ssd_jax.Classifier(folder).logits(TEXTS)


@pytest.fixture(scope="module")
def logits():
    return logits_of(REFERENCE / "classifier")


def take_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return tensors


def test_shards_and_leftovers_change_nothing(folder, logits):
    tensors = take_tensors(folder) | {"roberta.pooler.dense.bias": np.zeros(32, np.float32)}
    files = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    np.testing.assert_array_equal(logits_of(folder), logits)


def test_weights_that_are_not_finite_are_neither_opened_nor_converted(folder, tmp_path):
    tensors = take_tensors(folder)
    tensors["classifier.dense.bias"] = tensors["classifier.dense.bias"] * np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ssd_jax.InputError, match=r"classifier\.dense\.bias that are not finite"):
        ssd_jax.Classifier(folder)
    with pytest.raises(ssd_jax.InputError, match=r"classifier\.dense\.bias that are not finite"):
        convert.main([f"--model={folder}", f"--output={tmp_path}/new"])


def test_bfloat16_files(folder, logits):
    rounded = {name: x.astype(ml_dtypes.bfloat16) for name, x in take_tensors(folder).items()}
    save_file(rounded, folder / "model.safetensors")
    np.testing.assert_allclose(logits_of(folder), logits, atol=0.1)


@pytest.mark.torch
def test_a_pickled_classifier_opens_and_converts(folder, logits, tmp_path):
    import torch

    tensors = {name: torch.tensor(x) for name, x in take_tensors(folder).items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    np.testing.assert_array_equal(logits_of(folder), logits)

    convert.main([f"--model={folder}", f"--output={tmp_path}/new"])
    assert {"README.md", "model.safetensors"} < {path.name for path in (tmp_path / "new").iterdir()}
    np.testing.assert_array_equal(logits_of(tmp_path / "new"), logits)
    assert largest_difference(str(tmp_path / "new"), "sequence classifier") < 1e-4


@pytest.mark.torch
def test_a_pickle_is_never_run(folder):
    import torch

    class MakesAFile:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    take_tensors(folder)
    torch.save({"weight": MakesAFile()}, folder / "pytorch_model.bin")
    with pytest.raises(ssd_jax.InputError, match="holds more than tensors"):
        ssd_jax.Classifier(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("classifier.dense.bias", None, "lacks the tensor classifier.dense.bias"),
        ("classifier.extra.bias", np.zeros(3), "has a tensor classifier.extra.bias"),
        ("classifier.out_proj.weight", np.zeros((32, 3)), r"out_proj.weight with shape \(32, 3\)"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, message):
    tensors = take_tensors(folder) | {name: tensor}
    save_file({key: x for key, x in tensors.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.Classifier(folder)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "deberta"}, "'deberta'.* are: roberta, bert, distilbert\\."),
        ({"architectures": ["RobertaForTokenClassification"]}, "not a sequence classifier"),
        ({"position_embedding_type": "relative_key"}, "Only absolute"),
        ({"hidden_act": "swish"}, "activation must be one of"),
        ({"num_hidden_layers": 1}, "has a tensor roberta.encoder.layer.1"),
    ],
)
def test_an_unsupported_config(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.Classifier(folder)


@pytest.mark.parametrize(
    "gone, message",
    [
        (["model.safetensors"], "model.safetensors or pytorch_model.bin is missing"),
        (["vocab.json", "merges.txt"], "Can't load the tokenizer"),
    ],
)
def test_a_missing_file(folder, gone, message):
    for name in gone:
        (folder / name).unlink()
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.Classifier(folder)
