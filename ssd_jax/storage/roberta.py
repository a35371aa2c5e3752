"""A RoBERTa masked LM in transformers' layout, as weights for the denoiser."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from ssd_jax._config import ModelConfig
from ssd_jax._errors import InputError, explained

_FIRST_POSITION = 2  # RoBERTa counts positions from one past its padding id

_TENSORS = {
    "word_table": "roberta.embeddings.word_embeddings.weight",
    "simplex_table": "roberta.embeddings.word_embeddings.weight",
    "transformer.position_table": "roberta.embeddings.position_embeddings.weight",
    "transformer.token_type": "roberta.embeddings.token_type_embeddings.weight",
    "head.bias": "lm_head.bias",
}
_MODULES = {
    "transformer.norm": "roberta.embeddings.LayerNorm",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
}
_LAYER_MODULES = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def _names(layers: int) -> dict[str, str]:
    modules = _MODULES | {
        f"transformer.layers.{index}.{ours}": f"roberta.encoder.layer.{index}.{theirs}"
        for index in range(layers)
        for ours, theirs in _LAYER_MODULES.items()
    }
    names = dict(_TENSORS)
    for ours, theirs in modules.items():
        names[f"{ours}.{'scale' if ours.endswith('norm') else 'kernel'}"] = f"{theirs}.weight"
        names[f"{ours}.bias"] = f"{theirs}.bias"
    return names


def convert_roberta(tensors: Mapping[str, np.ndarray], model: ModelConfig) -> dict[str, np.ndarray]:
    weights = {}
    for ours, theirs in _names(model.layers).items():
        if theirs not in tensors:
            raise InputError(f"The RoBERTa weights lack the tensor {theirs}.")
        tensor = tensors[theirs].T if ours.endswith("kernel") else tensors[theirs]
        if ours.endswith("position_table"):
            tensor = tensor[_FIRST_POSITION : _FIRST_POSITION + model.max_length]
        weights[ours] = np.array(tensor, np.float32, order="C")
    return weights


def read_roberta(model: ModelConfig) -> dict[str, np.ndarray]:
    """The weights that `model.init_from` names, once its config is seen to match."""
    name = model.init_from
    mend = "Give a Hub id, or a folder with config.json and model.safetensors."
    with explained(f"Can't load {name}", mend):
        theirs = json.loads(_fetch(name, "config.json").read_text(encoding="utf-8-sig"))
        if theirs.get("model_type") != "roberta":
            raise InputError(f"model.init_from takes a roberta, not a {theirs.get('model_type')}.")
        needed = {
            "layers": theirs["num_hidden_layers"],
            "width": theirs["hidden_size"],
            "heads": theirs["num_attention_heads"],
            "mlp_width": theirs["intermediate_size"],
            "activation": theirs["hidden_act"],
            "norm_epsilon": theirs["layer_norm_eps"],
            "norm": "post",
            "positions": "learned",
        }
        wrong = [
            f"model.{key}={value}" for key, value in needed.items() if getattr(model, key) != value
        ]
        if wrong:
            raise InputError(f"To start from {name}, set {', '.join(wrong)}.")
        return convert_roberta(
            safetensors.numpy.load_file(_fetch(name, "model.safetensors")), model
        )


def _fetch(name: str, file: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(name, file))
