"""The SSD-LM authors' checkpoint: a RoBERTa masked LM, and two more layers in files beside it."""

import dataclasses
import logging

import numpy as np

from ssd_jax.config.sections import Config, DataConfig, DiffusionConfig, SampleConfig
from ssd_jax.nn.weights import check_shapes
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source, Unreachable, read_tensors
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_SIMPLEX_LAYER, _TIME_LAYER = "embed_sum_layer.pt", "timestep_layer.pt"

# The files don't record how the model was trained. These are the paper's settings.
_WINDOW = 200
_DIFFUSION = DiffusionConfig(
    block_size=25,
    context="bidirectional",
    all_blocks=False,
    placement="uniform",
    self_conditioning=False,
    noise="dense",
    time_init=1.0,
    next_token_weight=0.0,
    joint_projection=False,
)
_SAMPLE = SampleConfig(max_new_tokens=50, steps=1000, placement="uniform", early_exit=0.0)


def is_authors_layout(source: Source) -> bool:
    is_roberta = source.config()["model_type"] == "roberta"
    try:
        return is_roberta and any(source.find(file) for file in (_SIMPLEX_LAYER, _TIME_LAYER))
    except Unreachable:
        log.warning(f"There is no connection to the Hub, so {source} is taken for a plain RoBERTa.")
        return False


def read_authors(source: Source) -> StoredModel:
    simplex, time = (read_tensors(source.need(file)) for file in (_SIMPLEX_LAYER, _TIME_LAYER))
    base = read_pretrained(source, "masked LM")
    vocab_size, width = base.weights["word_table"].shape
    if vocab_size != base.tokenizer.vocab_size:
        raise InputError(
            f"{source} has weights for {vocab_size} tokens, "
            f"and a tokenizer of {base.tokenizer.vocab_size}."
        )
    check_shapes(simplex, {"weight": base.weights["word_table"].T}, f"{source}/{_SIMPLEX_LAYER}")
    time_shapes = {"weight": np.empty((width, 1)), "bias": np.empty(width)}
    check_shapes(time, time_shapes, f"{source}/{_TIME_LAYER}")

    model = dataclasses.replace(base.config, max_length=min(base.config.max_length, _WINDOW))
    positions = "transformer.position_table"
    weights = base.weights | {
        positions: base.weights[positions][: model.max_length],
        "simplex_table": simplex["weight"].T,
        "time_slope": time["weight"][:, 0],
        "time_bias": time["bias"],
    }
    config = Config(data=DataConfig(pack=True), model=model, diffusion=_DIFFUSION, sample=_SAMPLE)
    tokenizer = base.tokenizer.with_conventions(start="document")  # its rows were of packed text
    return StoredModel(config, tokenizer, weights, source.card())
