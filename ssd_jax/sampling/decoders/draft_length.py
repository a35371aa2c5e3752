"""Chooses how many tokens to draft. Drafts never change the text, so only speed decides."""

import jax

from ssd_jax.families.family import Model
from ssd_jax.utils import backend

_LENGTH = 7  # a draft and the token before it then fill one block of the default size
_CPU_CACHE = 64e6  # in bytes. Weights that fit it cost a pass no more to read than to multiply.
_MOST_ROWS_ON_A_CPU = 2
# Below about 256 positions, an accelerator's pass waits for the weights. This is not measured.
_MOST_ROWS_ON_AN_ACCELERATOR = 16


def quickest_draft(model: Model, rows: int) -> int:
    """A draft pays only if the positions that it adds to a pass are nearly free.

    `rows` are those on one device. A frozen head accepts too little of its drafts for a CPU.
    """
    if backend.platform() != "cpu":
        return _LENGTH * (rows <= _MOST_ROWS_ON_AN_ACCELERATOR)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model.network))
    is_converted = (
        bool(model.config.model.adapter_rank) or model.config.model.output_head == "linear"
    )
    return _LENGTH * (size > _CPU_CACHE and rows <= _MOST_ROWS_ON_A_CPU and not is_converted)
