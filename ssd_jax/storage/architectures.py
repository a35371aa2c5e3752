"""What transformers calls each weight of RoBERTa, BERT, DistilBERT, GPT-2 and Llama.

Keys are our names and values are theirs, less the prefix of the base model. A value that ends in a
dot is a module, with a weight and perhaps a bias.
"""

from typing import Literal, NamedTuple

Task = Literal["masked LM", "sequence classifier", "sentence encoder", "causal LM"]


class Architecture(NamedTuple):
    """How one architecture in transformers names its tensors and its config's fields."""

    prefix: str
    embeddings: dict[str, str]
    layers: str
    layer: dict[str, str]
    heads: dict[Task, dict[str, str]]
    copies: dict[str, str]  # tied tensors that a file may hold twice
    unused: str  # a pattern: buffers, and heads left over from pretraining
    mlp_width: str  # the config's names for these
    activation: str
    pooling: str = "tanh"
    family: str = "ssd-lm"  # the family that its weights can initialise


_BERT_EMBEDDINGS = {
    "word_table": "embeddings.word_embeddings.weight",
    "transformer.position_table": "embeddings.position_embeddings.weight",
    "transformer.norm": "embeddings.LayerNorm.",
}

_BERT = Architecture(
    prefix="bert.",
    embeddings=_BERT_EMBEDDINGS
    | {"transformer.token_type": "embeddings.token_type_embeddings.weight"},
    layers="encoder.layer",
    layer={
        "attention.query": "attention.self.query.",
        "attention.key": "attention.self.key.",
        "attention.value": "attention.self.value.",
        "attention.output": "attention.output.dense.",
        "attention_norm": "attention.output.LayerNorm.",
        "expand": "intermediate.dense.",
        "contract": "output.dense.",
        "mlp_norm": "output.LayerNorm.",
    },
    heads={
        "masked LM": {
            "head.dense": "cls.predictions.transform.dense.",
            "head.norm": "cls.predictions.transform.LayerNorm.",
            "head.bias": "cls.predictions.bias",
        },
        "sequence classifier": {"head.dense": "pooler.dense.", "head.output": "classifier."},
        "sentence encoder": {},
    },
    copies={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    unused=r"embeddings\.(position|token_type)_ids|(pooler\.dense|cls\.seq_relationship)\.\w+",
    mlp_width="intermediate_size",
    activation="hidden_act",
)

_ROBERTA = _BERT._replace(
    prefix="roberta.",
    heads={
        "masked LM": {
            "head.dense": "lm_head.dense.",
            "head.norm": "lm_head.layer_norm.",
            "head.bias": "lm_head.bias",
        },
        "sequence classifier": {
            "head.dense": "classifier.dense.",
            "head.output": "classifier.out_proj.",
        },
        "sentence encoder": {},
    },
    copies={
        "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)

_DISTILBERT = Architecture(
    prefix="distilbert.",
    embeddings=_BERT_EMBEDDINGS,
    layers="transformer.layer",
    layer={
        "attention.query": "attention.q_lin.",
        "attention.key": "attention.k_lin.",
        "attention.value": "attention.v_lin.",
        "attention.output": "attention.out_lin.",
        "attention_norm": "sa_layer_norm.",
        "expand": "ffn.lin1.",
        "contract": "ffn.lin2.",
        "mlp_norm": "output_layer_norm.",
    },
    heads={
        "masked LM": {
            "head.dense": "vocab_transform.",
            "head.norm": "vocab_layer_norm.",
            "head.bias": "vocab_projector.bias",
        },
        "sequence classifier": {"head.dense": "pre_classifier.", "head.output": "classifier."},
        "sentence encoder": {},
    },
    copies={"vocab_projector.weight": "embeddings.word_embeddings.weight"},
    unused=r"embeddings\.position_ids",
    mlp_width="hidden_dim",
    activation="activation",
    pooling="relu",
)

_GPT2 = Architecture(
    prefix="transformer.",
    embeddings={
        "word_table": "wte.weight",
        "transformer.position_table": "wpe.weight",
        "transformer.norm": "ln_f.",
    },
    layers="h",
    layer={
        "attention.query": "attn.c_attn.",  # these three lie side by side in one tensor
        "attention.key": "attn.c_attn.",
        "attention.value": "attn.c_attn.",
        "attention.output": "attn.c_proj.",
        "attention_norm": "ln_1.",
        "expand": "mlp.c_fc.",
        "contract": "mlp.c_proj.",
        "mlp_norm": "ln_2.",
    },
    heads={"causal LM": {"output_table": "lm_head.weight"}},
    copies={"lm_head.weight": "wte.weight"},
    unused=r"h\.\d+\.attn\.(masked_)?bias",
    mlp_width="n_inner",
    activation="activation_function",
    family="autoregressive",
)

_LLAMA = _GPT2._replace(
    prefix="model.",
    embeddings={"word_table": "embed_tokens.weight", "transformer.norm": "norm."},
    layers="layers",
    layer={
        "attention.query": "self_attn.q_proj.",
        "attention.key": "self_attn.k_proj.",
        "attention.value": "self_attn.v_proj.",
        "attention.output": "self_attn.o_proj.",
        "attention.query_norm": "self_attn.q_norm.",
        "attention.key_norm": "self_attn.k_norm.",
        "attention_norm": "input_layernorm.",
        "gate": "mlp.gate_proj.",
        "expand": "mlp.up_proj.",
        "contract": "mlp.down_proj.",
        "mlp_norm": "post_attention_layernorm.",
    },
    copies={"lm_head.weight": "embed_tokens.weight"},
    unused=r".*rotary_emb\.inv_freq",
    mlp_width="intermediate_size",
    activation="hidden_act",
)

LLAMA_FAMILY = "llama", "mistral", "qwen2", "qwen3"
ARCHITECTURES = {
    "roberta": _ROBERTA,
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "gpt2": _GPT2,
    **dict.fromkeys(LLAMA_FAMILY, _LLAMA),
}


def is_causal(model_type: object) -> bool:
    return model_type in ("gpt2", *LLAMA_FAMILY)


def tensor_names(architecture: Architecture, task: Task, layers: int) -> dict[str, str]:
    """Maps the name of each tensor that we may have to its name in transformers."""
    parts = architecture.embeddings | architecture.heads[task]
    for index in range(layers):
        for ours, theirs in architecture.layer.items():
            parts[f"transformer.layers.{index}.{ours}"] = f"{architecture.layers}.{index}.{theirs}"
    names = {}
    for ours, theirs in parts.items():
        if theirs.endswith("."):
            names[f"{ours}.{'scale' if ours.endswith('norm') else 'kernel'}"] = f"{theirs}weight"
            names[f"{ours}.bias"] = f"{theirs}bias"
        else:
            names[ours] = theirs
    return names
