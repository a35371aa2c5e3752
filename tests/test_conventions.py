"""A model from the Hub reads, scores and writes text as it does in transformers."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    ONE_LAYER,
    all_logits,
    network_of,
    random_model,
    tiny_config,
    tokenizer_of,
    write_wordpiece,
)
from hub_models import TOKENIZERS, change_json, their_tokenizer, unigram, write_llama
from scipy.special import log_softmax

import ssd_jax
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.evaluation.judge import Judge
from ssd_jax.families import pretrained

pytestmark = pytest.mark.usefixtures("shared_shapes")
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0, "max_new_tokens": 7}
CAT = {"<0xAB>": "<0xE7>", "<0xE7>": "<0x8C>", "<0x8C>": "<0xAB>"}  # the bytes of 猫, in a ring


def random_texts(tokenizer, count, seed):
    rng = random.Random(seed)
    parts = [" ", "  ", "    ", "\n", "\n\n", "\t", "\r\n", "the", " food", "x", ".", "é", "猫"]
    parts += [x.content for x in tokenizer.added_tokens_decoder.values() if x.special][:5]
    return ["".join(rng.choices(parts, k=rng.randrange(5))) for _ in range(count)]


def check_against_transformers(name, count, tolerance):
    import torch
    import transformers

    ours, tokenizer = ssd_jax.load(name), their_tokenizer(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts, texts = (random_texts(tokenizer, count, seed) for seed in (0, 1))

    def their_ids(text):
        """With our first token, which is at most one more."""
        ids, own = tokenizer.encode(text, add_special_tokens=False), ours.encode(text)
        assert ours.tokenizer.encode(text) == ids
        assert own in (ids, [ours.tokenizer.start_id, *ids])
        return own

    samples, log_probs = ours.generate(prompts, **GREEDY), ours.log_prob(texts, prompts)
    for prompt, text, sample, log_prob in zip(prompts, texts, samples, log_probs, strict=True):
        context, whole = their_ids(prompt), their_ids(prompt + text)
        given = max(sum(np.cumprod([a == b for a, b in zip(context, whole, strict=False)])), 1)
        with torch.no_grad():
            logs = theirs(torch.tensor([whole])).logits[0].log_softmax(-1)
        expected = sum(logs[n - 1, whole[n]].item() for n in range(given, len(whole)))
        assert log_prob == pytest.approx(expected, abs=tolerance)

        ids = torch.tensor([context])
        settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": 7}
        written = theirs.generate(ids, **settings)[0, len(context) :].tolist()
        assert sample.tokens == written[: len(written) - sample.ended]
        before, after = tokenizer.decode(context[1:]), tokenizer.decode(context[1:] + sample.tokens)
        # Their decoder spoils the bytes round a broken character, and we show a start as a break.
        if "\ufffd" not in after and ours.tokenizer.start_id not in sample.tokens:
            assert before + sample.text == after


@pytest.mark.torch
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_random_text_is_read_scored_and_continued_as_in_transformers(kind, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = write_llama(tmp_path, kind, window=64)
    tensors, tokenizer = load_file(folder / "model.safetensors"), their_tokenizer(folder)
    names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    broken = ["\ufffd" in tokenizer.convert_tokens_to_string([name]) for name in names]
    tensors["lm_head.weight"][broken] = 0  # or nearly every random text would have such a byte
    save_file(tensors, folder / "model.safetensors")
    check_against_transformers(folder, 60, 1e-3)


@pytest.mark.torch
def test_smollm2_instruct_is_as_in_transformers():
    check_against_transformers(INSTRUCT, 12, 5e-3)
    model = ssd_jax.load(INSTRUCT)
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert model.encode(turn) == their_tokenizer(INSTRUCT).encode(turn)
    assert model.decode(model.encode("Hi")) == "<|endoftext|>Hi"
    messages = [{"role": "user", "content": "Hi"}]
    chat = their_tokenizer(INSTRUCT).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    (answer,) = model.generate(chat, temperature=0)
    assert (answer.text, answer.ended) == ("Hello! How can I help you today?", True)  # as theirs
    # transformers' figures after <|im_start|>, after <|endoftext|>, and after nothing.
    found = model.log_prob(["\n", "\n"], ["<|im_start|>def f():", "def f():"])
    (judged,) = Judge(INSTRUCT).read(["def f():"], ["\n"])
    assert [*found, -judged.losses.sum()] == pytest.approx([-2.581, -4.210, -3.342], abs=2e-3)


@pytest.mark.torch
def test_a_chat_models_plain_text_follows_the_token_that_parts_documents():
    import torch
    import transformers

    texts = ["The train left at noon.", "She planted beans.", "Nobody came to the door."]
    tokenizer = their_tokenizer(INSTRUCT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    rows = [tokenizer("<|endoftext|>" + text, return_tensors="pt").input_ids for text in texts]
    expected = [-theirs(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows]
    judged = [-each.losses.sum() for each in Judge(INSTRUCT).read([""] * 3, texts)]
    assert judged == pytest.approx(expected, abs=5e-3)
    assert ssd_jax.load(INSTRUCT).log_prob(texts) == pytest.approx(expected, abs=5e-3)


@pytest.mark.torch
def test_smollm2_continues_code_at_the_indentation_that_was_typed():
    prompt = "for i in range(3):\n    if i > 1:\n" + " " * 8
    (sample,) = ssd_jax.load("HuggingFaceTB/SmolLM2-135M").generate(prompt, **GREEDY)
    assert sample.whole.startswith(prompt + " print(i)\n")  # as transformers writes it


@pytest.mark.torch
def test_minilm_embeds_the_first_256_tokens():
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    text = "The soup was cold. " * 52 + "Stocks fell on Monday. " * 45
    inputs = their_tokenizer(name)(text, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        mean = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(
        ssd_jax.Embedder(name).embed([text])[0], mean / mean.norm(), atol=1e-5
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    "kind, start",
    [("byte-level", "<|endoftext|>"), ("sentencepiece", "<s>"), ("wordpiece", "[CLS]")],
)
def test_a_prompt_has_transformers_ids_after_one_start_token(kind, start, tmp_path):
    model, tokenizer = ssd_jax.load(write_llama(tmp_path, kind)), their_tokenizer(tmp_path)
    for text in random_texts(tokenizer, 200, seed=2):
        ids = tokenizer.encode(text, add_special_tokens=False)
        openers = [start, "<|im_start|>", "<|im_end|>"]
        is_open = ids and tokenizer.convert_ids_to_tokens(ids[0]) in openers
        assert model.encode(text) == [tokenizer.convert_tokens_to_ids(start)] * (not is_open) + ids


def test_white_space_is_scored_by_the_model_and_by_the_judge(llama):
    model, ids = ssd_jax.load(llama), their_tokenizer(llama).encode("def f\n")
    expected = log_softmax(all_logits(network_of(model), np.array(ids))[-2])[ids[-1]]
    (judged,) = Judge(llama).read(["def f"], ["\n"])
    assert [*model.log_prob("\n", "def f"), *-judged.losses] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_writing_stops_at_any_end_token_even_after_an_export(file, tmp_path):
    folder = write_llama(tmp_path / "base", follows={"a": "b", "b": "c", "c": "a"})
    assert ssd_jax.load(folder).generate("a", **GREEDY)[0].text == "bcabcab"
    change_json(folder / file, eos_token_id=[2, their_tokenizer(folder).vocab["c"]])
    ssd_jax.load(folder).save(tmp_path / "export")
    for name in ("base", "export"):
        (sample,) = ssd_jax.load(tmp_path / name).generate("a", **GREEDY)
        assert (sample.text, sample.ended) == ("b", True)


def test_indentation_stays_as_typed(tmp_path):
    model = ssd_jax.load(write_llama(tmp_path, follows={"▁▁▁▁": "x", "x": "</s>"}))
    assert model.generate("  if y\n    ", **GREEDY)[0].whole == "  if y\n    x"


@pytest.mark.parametrize("typed", [" ", "  ", "    "])
def test_our_own_model_does_not_add_to_the_indentation_that_was_typed(typed):
    tokenizer = build_tokenizer(TokenizerConfig(), ["if y\n    x"] * 9)
    model = random_model(tiny_config(AUTOREGRESSIVE, ONE_LAYER), tokenizer)
    written = tokenizer.encode("    x")
    assert decoded(model, f"if y\n{typed}", written) == "if y\n    x"
    assert decoded(model, "", written) == "    x"
    assert decoded(model, "", tokenizer.encode("if y")) == "if y"


def decoded(model, prompt, tokens):
    from ssd_jax.api import model_of
    from ssd_jax.protocols import Continuation
    from ssd_jax.sampling.plan import make_plan

    codec = make_plan(model_of(model), prompt).writer.codec
    return codec.decode(Continuation(0, 0, tokens)).whole


def test_a_character_that_is_cut_spoils_no_other(tmp_path):
    model = ssd_jax.load(write_llama(tmp_path, follows=CAT))
    assert model.generate("犬と猫", **GREEDY)[0].text == "猫猫\ufffd"


def test_a_required_emoji_is_in_every_text(llama):
    samples = ssd_jax.load(llama).generate(require=["🐈"], num_samples=8, max_new_tokens=12)
    assert all("🐈" in sample.text for sample in samples)


def test_past_the_window_sampling_scoring_and_the_judge_all_open_with_bos(tmp_path):
    model = ssd_jax.load(write_llama(tmp_path, window=8))

    def next_logs(ids):
        while len(ids) >= 8:
            ids = [1, *ids[5:]]
        return log_softmax(
            all_logits(network_of(model), np.pad(ids, (0, 8 - len(ids))))[len(ids) - 1]
        )

    text = "abcdefghijklmnopqrs"
    ids = their_tokenizer(tmp_path).encode(text)
    expected = sum(next_logs(ids[:n])[ids[n]] for n in range(1, len(ids)))
    (judged,) = Judge(tmp_path).read([""], [text])
    assert [*model.log_prob(text), -judged.losses.sum()] == pytest.approx([expected] * 2, abs=1e-3)
    for _ in range(14):
        ids.append(int(next_logs(ids).argmax()))
    (sample,) = model.generate(text, temperature=0, max_new_tokens=14, stop_at_end=False)
    assert sample.tokens == ids[-14:]


def test_a_pad_token_that_the_weights_lack_is_left_out(llama, tmp_path):
    tokenizer = their_tokenizer(folder := shutil.copytree(llama, tmp_path / "model"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    assert ssd_jax.load(folder).log_prob("the x") == ssd_jax.load(llama).log_prob("the x")
    tokenizer.add_tokens(["giraffe"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(ssd_jax.InputError, match="its weights have only"):
        ssd_jax.load(folder)


def test_only_a_causal_base_passes_its_conventions_to_a_new_run(llama):
    config = tiny_config(model={"init_from": str(llama)})
    assert pretrained.outline(config, ["causal LM"])[1].trimmed(" a ") == " a "
    assert build_tokenizer(TokenizerConfig(kind="hub", name=str(llama))).trimmed(" a ") == "a"


def test_an_export_that_records_no_conventions_is_not_trimmed_if_it_is_a_llamas(llama, tmp_path):
    ssd_jax.load(llama).save(folder := tmp_path / "export")
    about = json.loads((folder / "config.json").read_text())
    about = {key: x for key, x in about.items() if key not in ("conventions", "tokenizer_digest")}
    (folder / "config.json").write_text(json.dumps(about | {"format_version": 2}))
    assert ssd_jax.load(folder).encode("if y\n  ") == their_tokenizer(llama).encode("if y\n  ")


def test_a_classifiers_text_is_wrapped_by_its_post_processor(tmp_path):
    write_wordpiece(tmp_path)
    change_json(tmp_path / "tokenizer_config.json", bos_token="[MASK]", eos_token="[PAD]")
    ids = their_tokenizer(tmp_path).encode("a")
    assert [id_ for _, id_, _ in from_hub(str(tmp_path)).template(1)] == ids and ids[::2] == [2, 3]


def test_a_classifier_reads_no_more_than_its_tokenizer_allows(shallow_classifier, tmp_path):
    folder = shutil.copytree(shallow_classifier, tmp_path / "short")
    change_json(folder / "tokenizer_config.json", model_max_length=8)
    whole, text = ssd_jax.Classifier(shallow_classifier), "The food was cold and the soup was late"
    end = tokenizer_of(whole).decode(tokenizer_of(whole).encode(text)[-6:])
    np.testing.assert_allclose(ssd_jax.Classifier(folder).logits([text]), whole.logits([end]))


def test_a_unigram_tokenizer_finds_unknown_words_and_keeps_a_corpus_as_text(tmp_path):
    unigram(tmp_path)
    tokenizer = build_tokenizer(TokenizerConfig(kind="hub", name=str(tmp_path)))
    assert tokenizer.unknown_id == 3 and 3 in tokenizer.encode("猫")
    (ids,) = tokenizer.encode_literally([text := "a <s>b</s> <pad>"])
    assert min(ids) > 3 and tokenizer.decode(ids) == text


def test_a_text_from_python_has_the_limit_that_files_have(llama):
    model = ssd_jax.load(llama)
    for call in (model.generate, model.log_prob, model.encode):
        with pytest.raises(ssd_jax.InputError, match="over 10,000,000 characters"):
            call("a" * (10**7 + 1))


def test_best_of_is_refused_under_greedy_decoding(llama):
    with pytest.raises(ssd_jax.InputError, match="all be the same"):
        ssd_jax.load(llama).generate(best_of=4, temperature=0)
