"""The Llama family against transformers, and making an SSD-LM of a causal model."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    ONE_LAYER,
    REFERENCE,
    all_logits,
    column,
    network_of,
    random_model,
    tiny_config,
    tiny_values,
)

import ssd_jax
from ssd_jax.storage.run import RunDirectory

pytestmark = pytest.mark.usefixtures("shared_shapes")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
LIKE_LLAMA = {"norm_kind": "rms", "gated_mlp": True, "biases": "none", "kv_heads": 1}
LIKE_LLAMA |= {"activation": "silu", "tied_output": False, "rope_base": 100.0}


def their_logits_and_greedy_tokens(name, tokens, count):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.no_grad():
        for _ in range(count):
            logits = model(torch.tensor([tokens])).logits[0]
            tokens = [*tokens, int(logits[-1].argmax())]
    return logits.numpy(), tokens


@pytest.mark.torch
@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 12, "max_position_embeddings": 131072}),
        ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 64}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 12}),
        ("gpt2", {"tie_word_embeddings": False}),
    ],
)
def test_a_tiny_model_in_shards_matches_transformers(kind, settings, tmp_path):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(REFERENCE / "classifier")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **settings)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for weight in theirs.parameters():  # or every bias would be 0, and every norm's scale 1
        weight.data += 0.2 * torch.randn(weight.shape)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()

    model = ssd_jax.load(tmp_path)
    prompt = "The food was cold, and the waiter never came."
    expected, tokens = their_logits_and_greedy_tokens(tmp_path, model.encode(prompt), 6)
    found = all_logits(network_of(model), np.array(tokens[:-1]))
    np.testing.assert_allclose(found, expected[:, : model.vocab_size], atol=1e-4)
    if settings.get("head_dim"):  # the cache is the same code for all
        (greedy,) = model.generate(prompt, temperature=0, max_new_tokens=6, stop_at_end=False)
        assert greedy.tokens == tokens[-6:]


@pytest.mark.torch
def test_smollm2_matches_transformers(record_property):
    model, prompt = ssd_jax.load(name := "HuggingFaceTB/SmolLM2-135M"), "The capital of France is"
    expected, tokens = their_logits_and_greedy_tokens(name, model.encode(prompt), 12)
    difference = np.abs(all_logits(network_of(model), np.array(tokens[:-1])) - expected).max()
    record_property("difference", float(difference))
    assert difference < 1e-3
    assert model.generate(prompt, temperature=0, max_new_tokens=12)[0].tokens == tokens[-12:]


@pytest.mark.parametrize(
    "config, message",
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "'gemma2'"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "'yarn'"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.load(tmp_path)
    with pytest.raises(ssd_jax.InputError, match=message):
        ssd_jax.fit({"model": {"init_from": str(tmp_path)}}, tmp_path / "run")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal") / "base"
    random_model(tiny_config(AUTOREGRESSIVE, ONE_LAYER, model=LIKE_LLAMA)).save(folder)
    (folder.parent / "text.txt").write_text("a b c d e f\ng h i j\nk l m n o p q\n")
    return folder


def conversion(base, *changes, **model):
    return tiny_values(
        {
            "model": {"init_from": str(base), **model},
            "data": {"path": str(base.parent / "text.txt"), "validation_fraction": 0.0},
            "optimizer": {"name": "adamw", "learning_rate": 0.02, "warmup_steps": 1},
            "train": {"steps": 30, "batch_size": 3, "eval_samples": 0, "log_every": 10},
        },
        *changes,
    )


def test_at_step_0_the_head_is_the_causal_model(base, tmp_path):
    # The first step's learning rate is 0.
    started = ssd_jax.fit(conversion(base, {"train": {"steps": 1}}), tmp_path)
    assert started.config.model.family == "ssd-lm"
    assert started.log_prob("a c e g") == pytest.approx(ssd_jax.load(base).log_prob("a c e g"))


@pytest.fixture(scope="module")
def adapted(base):
    ssd_jax.fit(conversion(base, adapter_rank=4), base.parent / "run")
    return base.parent / "run"


def test_adapters_train_the_denoiser_and_leave_the_base_as_it_was(base, adapted):
    before, after = ssd_jax.load(base).params, ssd_jax.load(adapted).params
    jax.tree.map(np.testing.assert_array_equal, before, {name: after[name] for name in before})
    ups = [x for name, x in after.items() if name.endswith(".up")]
    losses = column(adapted, "loss")
    assert len(ups) == 9 and all(x.any() for x in ups) and losses[-1] < losses[0] - 0.5
    checkpoint = RunDirectory(adapted).checkpoint()
    for group in ("averaged", "optimizer"):
        assert not any(name.endswith(tuple(before)) for name in checkpoint.read(group))


def test_verified_text_is_the_base_models(base, adapted, tmp_path):
    ssd_jax.load(adapted).save(tmp_path / "model")
    model, prompts = ssd_jax.load(tmp_path / "model"), ["a b", "k", "", "q p o n"]
    expected = ssd_jax.load(base).generate(prompts, temperature=0)
    found = model.generate(prompts, temperature=0, verify=True, draft_length=3)
    assert [x.tokens for x in found] == [x.tokens for x in expected] and any(x.text for x in found)
    assert model.log_prob("a c e g") == pytest.approx(ssd_jax.load(base).log_prob("a c e g"))


def test_with_adapt_context_the_adapters_change_the_head_too(base, adapted, tmp_path):
    ssd_jax.load(adapted).save(folder := tmp_path / "model")
    about = json.loads((folder / "config.json").read_text())
    about["config"]["model"]["adapt_context"] = True
    (folder / "config.json").write_text(json.dumps(about))
    assert ssd_jax.load(folder).log_prob("a c e") != pytest.approx(
        ssd_jax.load(base).log_prob("a c e")
    )


def test_a_run_with_adapters_resumes(base, adapted, tmp_path):
    run = shutil.copytree(adapted, tmp_path / "run")
    resumed = ssd_jax.fit(conversion(base, adapter_rank=4), run)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, ssd_jax.load(adapted).params)


def test_adapters_need_a_causal_base(base, tmp_path):
    for name, message in ("", "Set model.init_from"), ("demo", "are for a causal model"):
        with pytest.raises(ssd_jax.InputError, match=message):
            ssd_jax.fit(conversion(base, init_from=name, adapter_rank=4), tmp_path)


def test_a_frozen_head_is_not_used_for_pairs(base, tmp_path):
    pairs = {"data": {"prompt_column": "q"}, "sample": {"verify": True}}
    with pytest.raises(ssd_jax.InputError, match="adapt_context=true"):
        ssd_jax.fit(conversion(base, pairs, adapter_rank=4), tmp_path)


def test_a_fine_tuned_base_keeps_what_its_adapters_learned(base, tmp_path):
    tuning = conversion(base, AUTOREGRESSIVE, {"diffusion": {"block_size": 8}}, adapter_rank=2)
    tuned = ssd_jax.fit(tuning, tmp_path / "tuned").log_prob("g h i j")
    again = conversion(base, {"train": {"steps": 1}}, init_from=str(tmp_path / "tuned"))
    assert ssd_jax.fit(again, tmp_path / "run").log_prob("g h i j") == pytest.approx(
        tuned, abs=1e-4
    )
    assert tuned > ssd_jax.load(base).log_prob("g h i j") + 1


def test_the_loss_of_a_short_text_needs_no_row_of_a_vast_window():
    vast = {"max_length": 2**15}
    losses = [
        random_model(tiny_config(AUTOREGRESSIVE, ONE_LAYER, model=x)).loss(["a b"])
        for x in ({}, vast)
    ]
    np.testing.assert_allclose(*losses, atol=1e-4)
