"""Opens others' models as masked diffusion models: masked LMs, and those of MDLM and BD3-LM."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, DataConfig, MaskedConfig, SampleConfig
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.nn.weights import Weights
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source, Tensors
from ssd_jax.storage.stored import StoredModel, all_finite
from ssd_jax.utils.errors import InputError, explained

DIFFUSION_TYPES = "mdlm", "bd3lm"
_THEIR_TOKENIZER = "openai-community/gpt2"  # for a checkpoint that comes with none
_ASSUMED = {"time_conditioning": False, "causal": False, "adaln": True}
_MASK_NAMES = "<mask>", "[MASK]"


def mask_row(weights: Weights, tokenizer: Tokenizer) -> Float[np.ndarray, "1 width"]:
    """A masked LM's own embedding of the mask, or else the mean of all the embeddings."""
    ids = [id_ for id_, name in tokenizer.markers.items() if name in _MASK_NAMES]
    return weights["word_table"][ids or slice(None)].mean(axis=0, keepdims=True)


def read_masked_lm(source: Source) -> StoredModel:
    base = read_pretrained(source, "masked LM")
    if not set(_MASK_NAMES) & set(base.tokenizer.markers.values()):
        raise InputError(f"The tokenizer of {source} has no token {' or '.join(_MASK_NAMES)}.")
    weights = base.weights_of_tokens()
    config = Config(
        data=DataConfig(pack=True),
        model=dataclasses.replace(base.config, family="masked"),
        masked=MaskedConfig(block_size=0, fills_only=True),
        sample=SampleConfig(max_new_tokens=256, temperature=0.7),
    )
    weights["mask_row"] = mask_row(weights, base.tokenizer)
    return StoredModel(config, base.tokenizer, weights, source.card())


def describe_diffusion(source: Source) -> tuple[Config, Tokenizer]:
    """The config and the tokenizer of a checkpoint in the layout of MDLM or BD3-LM."""
    theirs = source.config()
    for name, assumed in _ASSUMED.items():
        if theirs.get(name, assumed) != assumed:
            raise InputError(f"{source} has {name}={theirs[name]}. Only {assumed} is supported.")
    with explained(f"The config.json of {source} is damaged"):
        width, size = theirs["hidden_dim"], theirs["vocab_size"] - 1
        model = {"family": "masked", "layers": theirs["n_blocks"], "heads": theirs["n_heads"]}
        model |= {"width": width, "mlp_width": 4 * width, "max_length": theirs["model_length"]}
        model |= {"tied_output": False, "output_head": "linear"}
        has_blocks = theirs["model_type"] == "bd3lm" and theirs.get("cross_attn", True)
        block_size = theirs["block_size"] if has_blocks else 0
        if block_size and theirs["model_length"] % block_size:
            raise ValueError("its block_size doesn't divide its model_length")
    sections = {"model": model, "masked": {"block_size": block_size}, "data": {"pack": True}}
    sections["sample"] = {"max_new_tokens": 50, "steps": 1000}
    config = updated(Config(), sections, f"In {source}, ")
    has_own = source.find("tokenizer.json") or source.find("vocab.json")
    tokenizer = from_hub(source.name if has_own else _THEIR_TOKENIZER)
    if tokenizer.vocab_size != size:
        raise InputError(
            f"{source} has weights for {size:,} tokens and a mask, and its tokenizer has "
            f"{tokenizer.vocab_size:,} tokens. Put the tokenizer's files in its folder."
        )
    return config, tokenizer


def read_diffusion(source: Source) -> StoredModel:
    config, tokenizer = describe_diffusion(source)
    tensors = {x.removeprefix("backbone."): y for x, y in source.tensors().items()}
    try:
        weights = _converted({x: y.astype(np.float32) for x, y in tensors.items()}, config)
    except KeyError as error:
        raise InputError(f"{source} lacks the tensor backbone.{error.args[0]}.") from None
    except ValueError as error:
        raise InputError(f"The tensors of {source} don't fit each other: {error}") from None
    if any(name.startswith(f"blocks.{config.model.layers}.") for name in tensors):
        raise InputError(f"{source} has more layers than its config.json says.")
    if not all_finite(weights):
        raise InputError(f"{source} has weights that are not finite.")
    return StoredModel(config, tokenizer, weights, source.card())


def _converted(tensors: Tensors, config: Config) -> Weights:
    """The time is always 0, so its modulations fold into the norms and the output projections."""

    def linear(name: str, x: Float[np.ndarray, " inputs"]) -> Float[np.ndarray, " outputs"]:
        return tensors[f"{name}.weight"] @ x + tensors[f"{name}.bias"]

    def norm(ours: str, theirs: str, shift: Any, scale: Any) -> Weights:
        return {f"{ours}.scale": tensors[f"{theirs}.weight"] * (1 + scale), f"{ours}.bias": shift}

    def dense(ours: str, weight: Any, bias: Any = 0, gate: Any = 1) -> Weights:
        bias = gate * (bias + np.zeros(len(weight), np.float32))
        return {f"{ours}.kernel": weight.T * gate, f"{ours}.bias": bias}

    time = np.repeat(np.array([1, 0], np.float32), tensors["sigma_map.mlp.0.weight"].shape[1] // 2)
    for name in ("sigma_map.mlp.0", "sigma_map.mlp.2"):
        time = linear(name, time)
        time = time * (1 + np.tanh(time / 2)) / 2  # SiLU

    table, output = tensors["vocab_embed.embedding"], "output_layer.linear"
    weights = {"word_table": table[:-1], "mask_row": table[-1:]}
    weights["output_table"] = tensors[f"{output}.weight"][:-1]
    weights["head.bias"] = tensors[f"{output}.bias"][:-1]
    last = np.split(linear("output_layer.adaLN_modulation", time), 2)
    weights |= norm("transformer.norm", "output_layer.norm_final", *last)
    for index in range(config.model.layers):
        ours, theirs = f"transformer.layers.{index}", f"blocks.{index}"
        first, second = linear(f"{theirs}.adaLN_modulation", time).reshape(2, 3, -1)
        weights |= norm(f"{ours}.attention_norm", f"{theirs}.norm1", *first[:2])
        weights |= norm(f"{ours}.mlp_norm", f"{theirs}.norm2", *second[:2])
        parts = np.split(tensors[f"{theirs}.attn_qkv.weight"], 3)
        for name, part in zip(("query", "key", "value"), parts, strict=True):
            weights |= dense(f"{ours}.attention.{name}", part)
        weights |= dense(
            f"{ours}.attention.output", tensors[f"{theirs}.attn_out.weight"], 0, first[2]
        )
        for name, number, gate in (("expand", 0, 1), ("contract", 2, second[2])):
            weight, bias = (tensors[f"{theirs}.mlp.{number}.{x}"] for x in ("weight", "bias"))
            weights |= dense(f"{ours}.{name}", weight, bias, gate)
    return weights
