"""Loads models in transformers' layout into our Transformer."""

import dataclasses
import re
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import ModelConfig
from ssd_jax.data.hub_tokenizers import from_hub, lower_casing
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.nn.text_models import CausalLM, MaskedLM, SentenceEncoder, SequenceClassifier
from ssd_jax.nn.weights import Weights, weights_of, with_weights
from ssd_jax.storage.architectures import ARCHITECTURES, LLAMA_FAMILY, Task, is_causal, tensor_names
from ssd_jax.storage.llama import llama_fields
from ssd_jax.storage.source import Source, Tensors
from ssd_jax.utils.errors import InputError, explained

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ASSUMED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}

_SENTENCE_BERT = "sentence_bert_config.json"
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


class Head(NamedTuple):
    """What a sequence classifier's outputs mean."""

    labels: tuple[str, ...]
    kind: Literal["softmax", "sigmoid", "regression"]  # with a sigmoid, labels are independent


class Pretrained(NamedTuple):
    """A model from transformers' layout, converted to our config and our tensors' names."""

    config: ModelConfig  # with all the positions that the model has
    template: Any  # the network, with shapes in place of weights
    weights: Weights  # on the host
    tokenizer: Tokenizer
    head: Head
    second_type: Float[np.ndarray, " width"]  # what a pair's second text adds to its embeddings

    def weights_of_tokens(self) -> Weights:
        """The weights, less any rows that only fill out the vocabulary, and that no token has."""
        by_token = self.weights.keys() & {"word_table", "output_table", "head.bias"}
        return self.weights | {x: self.weights[x][: self.tokenizer.vocab_size] for x in by_token}

    def network(self) -> Any:
        return with_weights(self.template, jax.device_put(self.weights))


def read_model_config(source: Source, task: Task) -> ModelConfig:
    return _model_config(source, _their_config(source, task))


def read_pretrained(source: Source, task: Task, dtype: str = "float32") -> Pretrained:
    theirs = _their_config(source, task)
    config = dataclasses.replace(_model_config(source, theirs), dtype=dtype)
    head, size = _head(theirs), theirs.vocab_size
    is_encoder = task == "sentence encoder"
    pooling = _sentence_pooling(source) if is_encoder else ARCHITECTURES[theirs.model_type].pooling

    def build() -> nnx.Module:
        if task == "sequence classifier":
            return SequenceClassifier(config, size, len(head.labels), pooling, nnx.Rngs(0))
        if is_encoder:
            return SentenceEncoder(config, size, pooling, nnx.Rngs(0))
        return (MaskedLM if task == "masked LM" else CausalLM)(config, size, nnx.Rngs(0))

    template = nnx.eval_shape(build)
    tensors = source.tensors()
    weights = _convert(source, tensors, theirs, task, weights_of(template))
    tokenizer = read_tokenizer(source, task)
    return Pretrained(config, template, weights, tokenizer, head, _second_type(tensors, config))


def read_tokenizer(source: Source, task: Task) -> Tokenizer:
    """The model's tokenizer, with the conventions that its files state."""
    size = _their_config(source, task).vocab_size
    ends: list[Any] = []
    for file in ("config.json", "generation_config.json") if task == "causal LM" else ():
        named = _optional(source, file).get("eos_token_id")
        ends += named if isinstance(named, list) else [named]
    tokenizer = from_hub(source.name, ends, size)
    if tokenizer.vocab_size > size:
        raise InputError(
            f"The tokenizer of {source} has {tokenizer.vocab_size} tokens, "
            f"and its weights have only {size}."
        )
    is_uncased = task == "sentence encoder" and _optional(source, _SENTENCE_BERT).get(
        "do_lower_case"
    )
    return lower_casing(tokenizer) if is_uncased else tokenizer


def longest_input(source: Source, task: Task, positions: int) -> int:
    """The most tokens that an encoder is meant to read, which may be fewer than its positions."""
    stated = task == "sentence encoder" and _optional(source, _SENTENCE_BERT).get("max_seq_length")
    stated = stated or _optional(source, "tokenizer_config.json").get("model_max_length")
    return int(min(stated or positions, positions))


def _optional(source: Source, file: str) -> dict[str, Any]:
    """The settings in a JSON file that a model may lack."""
    return source.json(file) if source.find(file) else {}


def _head(theirs: Any) -> Head:
    """Reads `problem_type` as transformers' loss does, for which one output is a regression."""
    labels = tuple(str(theirs.id2label.get(index, index)) for index in range(theirs.num_labels))
    if theirs.problem_type == "multi_label_classification":
        return Head(labels, "sigmoid")
    is_regression = theirs.problem_type == "regression" or len(labels) == 1
    return Head(labels, "regression" if is_regression else "softmax")


def _second_type(tensors: Tensors, config: ModelConfig) -> Float[np.ndarray, " width"]:
    """The second token type's embedding less the first's. Only BERT has a second."""
    for name, types in tensors.items():
        if name.endswith("token_type_embeddings.weight") and len(types) > 1:
            return types[1].astype(np.float32) - types[0].astype(np.float32)
    return np.zeros(config.width, np.float32)


def _sentence_pooling(source: Source) -> str:
    """How a model in the layout of sentence-transformers makes one vector of its hidden states."""
    if not source.find("modules.json"):
        raise InputError(f"{source} has no modules.json, so it is no sentence-transformers model.")
    with explained(f"The modules.json of {source} is damaged"):
        paths = {x["type"].split(".")[-1]: x["path"] for x in source.json("modules.json")}
        if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise InputError(f"{source} has a {others[0]} module, which is not supported.")
        values = source.json(f"{paths['Pooling']}/config.json")
        flags = [name for name, x in values.items() if name.startswith("pooling_mode_") and x]
        named = values.get("pooling_mode") or " and ".join(flags).replace("pooling_mode_", "")
    if str(named) not in _POOLINGS:
        raise InputError(f"{source} pools by {named}. Only the mean and cls are supported.")
    return _POOLINGS[named]


def _their_config(source: Source, task: Task) -> Any:
    """transformers' own config object, which fills in the defaults that a file leaves out."""
    values = source.config()
    supported = [name for name, architecture in ARCHITECTURES.items() if task in architecture.heads]
    if values.get("model_type") not in supported:
        raise InputError(
            f"{source} has the architecture {values.get('model_type', 'unknown')!r}. "
            f"The supported ones for a {task} are: {', '.join(supported)}."
        )
    classes = " ".join(values.get("architectures") or [])
    if classes and (task == "sequence classifier") != ("SequenceClassification" in classes):
        raise InputError(f"{source} is a {classes}, and not a {task}.")
    for name, assumed in _ASSUMED.items():
        if values.get(name, assumed) != assumed:
            raise InputError(
                f"{source} has {name}={values[name]!s:.60}. Only {assumed} is supported."
            )
    import transformers  # takes seconds

    with explained(f"The config.json of {source} is damaged"):
        return transformers.AutoConfig.for_model(**values)


def _first_position(theirs: Any) -> int:
    """The row of the position table for a text's first token, which RoBERTa offsets."""
    return theirs.pad_token_id + 1 if theirs.model_type == "roberta" else 0


def _model_config(source: Source, theirs: Any) -> ModelConfig:
    architecture, is_gpt2 = ARCHITECTURES[theirs.model_type], theirs.model_type == "gpt2"
    activation = getattr(theirs, architecture.activation)
    epsilon = theirs.layer_norm_epsilon if is_gpt2 else getattr(theirs, "layer_norm_eps", 1e-12)
    values = {
        "family": architecture.family,
        "layers": theirs.num_hidden_layers,
        "width": theirs.hidden_size,
        "heads": theirs.num_attention_heads,
        "mlp_width": getattr(theirs, architecture.mlp_width) or 4 * theirs.hidden_size,
        "max_length": theirs.max_position_embeddings - _first_position(theirs),
        "norm": "pre" if is_gpt2 else "post",
        "norm_epsilon": epsilon,
        "positions": "learned",
        "activation": _ACTIVATIONS.get(activation, activation),
        "tied_output": not is_causal(theirs.model_type) or theirs.tie_word_embeddings,
    }
    if theirs.model_type in LLAMA_FAMILY:
        with explained(f"The config.json of {source} is damaged"):
            values |= llama_fields(source, theirs)
    return updated(ModelConfig(), values, f"In {source}, ")


def _convert(source: Source, tensors: Tensors, theirs: Any, task: Task, shapes: Weights) -> Weights:
    """Renames and reshapes their tensors as our weights, refusing missing or unknown ones."""
    architecture = ARCHITECTURES[theirs.model_type]
    names = tensor_names(architecture, task, theirs.num_hidden_layers)
    names = {ours: name for ours, name in names.items() if ours in shapes}
    stored_as = {_plain_name(name, architecture.prefix): name for name in tensors}
    # A file keeps only one of two tied tensors, and it may be either.
    for copy, original in architecture.copies.items():
        if copy in stored_as and copy not in names.values():
            kept = stored_as.setdefault(original, stored_as[copy])
            if not np.array_equal(tensors[kept], tensors[stored_as[copy]]):
                raise InputError(f"In {source}, {stored_as[copy]} must be tied to {kept}.")
            del stored_as[copy]

    # DistilBERT has no token types.
    weights = {
        name: np.zeros(x.shape, np.float32) for name, x in shapes.items() if name not in names
    }
    for ours, name in names.items():
        if name not in stored_as:
            raise InputError(f"{source} lacks the tensor {name}, which a {task} needs.")
        tensor = tensors[stored_as[name]]
        arranged = _arrange(np.atleast_1d(tensor), ours, theirs)
        if arranged.shape != shapes[ours].shape:
            raise InputError(
                f"{source} has {stored_as[name]} with shape {tensor.shape}, "
                "which doesn't fit its config.json."
            )
        weights[ours] = np.ascontiguousarray(arranged, np.float32)
        if not np.isfinite(weights[ours]).all():
            raise InputError(f"{source} has values in {stored_as[name]} that are not finite.")
    for name in sorted(stored_as.keys() - set(names.values())):
        if not re.fullmatch(architecture.unused, name):
            raise InputError(f"{source} has a tensor {stored_as[name]} that a {task} doesn't.")
    return weights


def _plain_name(name: str, prefix: str) -> str:
    """Strips any base-model prefix, and replaces the TensorFlow names of a norm's weights."""
    name = name.removeprefix(prefix)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _arrange(tensor: np.ndarray, ours: str, theirs: Any) -> np.ndarray:
    """Slices or transposes one of their tensors into the layout of our weight named `ours`."""
    if ours.endswith("position_table"):
        return tensor[_first_position(theirs) :]
    if ours.endswith("token_type"):
        return tensor[:1]  # a lone text has the first type
    if theirs.model_type != "gpt2":
        return tensor.T if ours.endswith("kernel") else tensor
    for index, part in enumerate((".query.", ".key.", ".value.")):
        if part in ours:
            return np.array_split(tensor, 3, axis=-1)[index]
    return tensor
