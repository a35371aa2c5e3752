"""Starts a run from trained weights: a masked LM, a causal model, or one of its own family."""

import dataclasses
import logging
from collections.abc import Sequence

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, ModelConfig, SampleConfig
from ssd_jax.data.hub_tokenizers import for_new_model, from_hub
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.nn.adapters import merged
from ssd_jax.nn.rope import Rope
from ssd_jax.storage.architectures import Task, is_causal
from ssd_jax.storage.card import as_base_model, public_name
from ssd_jax.storage.export import describe_export
from ssd_jax.storage.locate import find_model, locate
from ssd_jax.storage.masked import DIFFUSION_TYPES, describe_diffusion
from ssd_jax.storage.pretrained import read_model_config, read_pretrained, read_tokenizer
from ssd_jax.storage.source import Source
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_SHAPE = (
    *("layers", "width", "heads", "mlp_width"),
    *("norm", "norm_epsilon", "positions", "activation"),
    *("norm_kind", "gated_mlp", "biases", "kv_heads", "head_width", "tied_output", "output_head"),
    "qk_norm",
    *(f"rope_{name}" for name in Rope._fields),
)
_POSITIONS = "transformer.position_table"


def shaped_like(config: Config, other: Config) -> Config:
    """Returns `config` with the fields that `other`'s weights decide, and with its base model."""
    unset = [name for name in ("base_model", "base_license") if not getattr(config.model, name)]
    fields = {name: getattr(other.model, name) for name in (*_SHAPE, *unset)}
    if other.model.family == "autoregressive" != config.model.family:
        fields["output_head"] = "linear"  # so that the next-token head is the causal model's
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **fields))


def outline(config: Config, tasks: Sequence[Task]) -> tuple[Config, Tokenizer | None]:
    """The shape and the tokenizer that `model.init_from` brings, without reading its weights."""
    if not config.model.init_from:
        return config, None
    found = locate(config.model.init_from)
    if not isinstance(found, Source):
        theirs, tokenizer = found.config, found.tokenizer
    elif "model_type" not in found.config():
        theirs, tokenizer = describe_export(found)[0][:2]
    elif found.config()["model_type"] in DIFFUSION_TYPES:
        theirs, tokenizer = describe_diffusion(found)
    else:
        task = _task_of(found, tasks, config)
        theirs = Config(model=read_model_config(found, task))
        tokenizer = _to_train_with(read_tokenizer(found, task), task)
    return shaped_like(config, theirs), tokenizer


def read(config: Config, tasks: Sequence[Task], families: Sequence[str | None]) -> StoredModel:
    """Reads `model.init_from`, one of `tasks` in transformers' layout, or else of `families`."""
    name, found = config.model.init_from, find_model(config.model.init_from)
    if isinstance(found, Source):
        base = read_pretrained(found, task := _task_of(found, tasks, config))
        _check_window(config, base.config)
        theirs = dataclasses.replace(config, model=base.config, sample=SampleConfig())
        tokenizer = _to_train_with(base.tokenizer, task)
        found = StoredModel(theirs, tokenizer, base.weights_of_tokens(), found.card())
    elif found.config.model.family not in families:
        raise InputError(f"To start from {name}, set model.family={found.config.model.family}.")
    named = config.tokenizer.name and from_hub(
        config.tokenizer.name, size=found.tokenizer.vocab_size
    )
    if named and named.pieces != found.tokenizer.pieces:
        raise InputError(
            f"The weights of {name} are for other tokens than those of {config.tokenizer.name}. "
            "Leave the tokenizer section unset, and it brings its own."
        )

    model = found.config.model
    weights = {key: x.astype("float32", copy=False) for key, x in found.weights.items()}
    if model.family == "autoregressive" and model.adapter_rank:
        weights = merged(weights)
        found = found._replace(config=updated(found.config, {"model": {"adapter_rank": 0}}))
    if _POSITIONS in weights:
        _check_window(config, model)
        weights[_POSITIONS] = weights[_POSITIONS][: config.model.max_length]
    shape = ", ".join(f"model.{key}={getattr(model, key)}" for key in _SHAPE[:8])
    log.info("Starting from %s, which decides the tokenizer and the shape: %s.", name, shape)
    return as_base_model(found, public_name(name))._replace(weights=weights)


def _to_train_with(tokenizer: Tokenizer, task: Task) -> Tokenizer:
    """A causal model has learned to write already, and so keeps its conventions."""
    return tokenizer if task == "causal LM" else for_new_model(tokenizer)


def _check_window(config: Config, theirs: ModelConfig) -> None:
    if config.model.max_length > theirs.max_length:
        raise InputError(
            f"{config.model.init_from} has {theirs.max_length} positions, "
            "so model.max_length can't be more than that."
        )


def _task_of(source: Source, tasks: Sequence[Task], config: Config) -> Task:
    if not tasks:
        raise InputError(
            f"A model of the family {config.model.family} can start only from another. "
            "Leave model.init_from unset."
        )
    values = source.config()
    is_decoder = is_causal(values["model_type"]) or "CausalLM" in str(values.get("architectures"))
    return "causal LM" if is_decoder and "causal LM" in tasks else tasks[0]
