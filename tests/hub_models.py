"""Tiny models in transformers' layout, with each kind of tokenizer. Writing them needs no torch."""

import json
import string

import numpy as np
import tokenizers
import transformers
from helpers import write_wordpiece
from safetensors.numpy import save_file
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

LINES = ["def f():\n    if x:\n        return x\n\n", "the food was cold, the food  was late."] * 9
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_level(folder):
    """As a chat model's: it names a BOS that it doesn't add, and ends a turn with its EOS."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=markers,
        initial_alphabet=alphabet.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(LINES, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=markers[1], eos_token=markers[2], chat_template=CHATML
    ).save_pretrained(folder)


def sentencepiece(folder):
    """As Llama 2's: a dummy prefix, byte fallback, and a BOS that it adds."""
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "x")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_lowercase, *map("".join, merges)]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    llama = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    llama.save_pretrained(folder)


def unigram(folder):
    """As XLM-RoBERTa's, whose markers are also pieces of the model, with the best scores."""
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(x, 0.0) for x in markers] + [(x, -5.0) for x in "▁<>/" + string.ascii_lowercase]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(markers)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)


TOKENIZERS = {
    "byte-level": byte_level,
    "sentencepiece": sentencepiece,
    "wordpiece": write_wordpiece,
}


def their_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def change_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_llama(folder, kind="sentencepiece", window=32, follows=None):
    """A random Llama. With `follows`, it writes after each token the one that this maps it to."""
    folder.mkdir(exist_ok=True)
    TOKENIZERS[kind](folder)
    tokenizer, rng = their_tokenizer(folder), np.random.default_rng(0)
    size, width = len(tokenizer), 32
    config = {"model_type": "llama", "vocab_size": size, "max_position_embeddings": window}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "tie_word_embeddings": False}
    config |= {"eos_token_id": tokenizer.eos_token_id or tokenizer.sep_token_id}
    change_json(folder / "config.json", **config)

    maps = [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    scale = 0.0 if follows else 0.3
    tensors = {
        f"model.layers.0.{name}_proj.weight": scale * rng.normal(size=(width, width))
        for name in maps
    }
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}.weight"] = np.ones(width)
    inputs, outputs = rng.normal(size=(size, width)), scale * rng.normal(size=(size, width))
    for axis, pair in enumerate((follows or {}).items()):
        before, after = tokenizer.convert_tokens_to_ids(list(pair))
        inputs[before], outputs[after, axis] = np.eye(width)[axis], 10
    tensors |= {"model.embed_tokens.weight": inputs, "lm_head.weight": outputs}
    save_file({k: x.astype(np.float32) for k, x in tensors.items()}, folder / "model.safetensors")
    return folder
