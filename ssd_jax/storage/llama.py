"""Our config's fields for a model of the Llama family, from transformers' config."""

from typing import Any

from ssd_jax.config.sections import MAX_WINDOW
from ssd_jax.utils.errors import InputError

_ROPE_FIELDS = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_original_length": "original_max_position_embeddings",
        "rope_low_frequency": "low_freq_factor",
        "rope_high_frequency": "high_freq_factor",
    },
}


def llama_fields(source: object, theirs: Any) -> dict[str, Any]:
    rope = theirs.rope_parameters
    if (kind := rope.get("rope_type", "default")) not in _ROPE_FIELDS:
        raise InputError(
            f"{source} has the rotary scaling {kind!r}. Only linear and llama3 are supported."
        )
    scaling = {} if rope.get("factor") == 1 else _ROPE_FIELDS[kind]
    has_bias = getattr(theirs, "attention_bias", False)
    if has_bias != getattr(theirs, "mlp_bias", False):
        raise InputError(
            f"{source} has only one of attention_bias and mlp_bias, which is not supported."
        )
    # Within its sliding window, such a model attends to everything.
    sliding = getattr(theirs, "sliding_window", None) or MAX_WINDOW
    return {
        "max_length": min(theirs.max_position_embeddings, sliding, MAX_WINDOW),
        "norm": "pre",
        "norm_kind": "rms",
        "norm_epsilon": theirs.rms_norm_eps,
        "gated_mlp": True,
        "biases": "qkv" if theirs.model_type == "qwen2" else "all" if has_bias else "none",
        "qk_norm": theirs.model_type == "qwen3",
        "kv_heads": theirs.num_key_value_heads,
        "head_width": getattr(theirs, "head_dim", None) or 0,
        "positions": "rotary",
        "rope_base": rope["rope_theta"],
        **{ours: rope[name] for ours, name in scaling.items()},
    }
