"""Sentence-embedding models, which steer a text toward the meaning of another."""

import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ssd_jax.config.rules import check_value
from ssd_jax.guidance.encoders.encoder import ALONE, PretrainedEncoder
from ssd_jax.guidance.encoders.reader import DirectionGoal
from ssd_jax.guidance.guide import Guide
from ssd_jax.guidance.rewards import Reward, as_reward
from ssd_jax.storage.source import Source
from ssd_jax.utils.errors import InputError


class Embedder:
    """A RoBERTa, BERT or DistilBERT model in the layout of sentence-transformers.

    Args:
        name: The model's Hub id or folder, such as "sentence-transformers/all-MiniLM-L6-v2".
        dtype: The dtype to compute in: "float32", or "bfloat16", which suits accelerators.
    """

    def __init__(self, name: str | os.PathLike[str], *, dtype: str = "float32") -> None:
        self._encoder = PretrainedEncoder(Source(name), "sentence encoder", dtype)

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Returns each text's embedding, of length 1.

        As in sentence-transformers, a text loses what is past the model's `max_seq_length`. A guide
        or a reward reads the end of a long text instead, since that is what is being written.
        """
        return self._encoder.outputs(texts, keep_end=False)

    def guide(self, text: str, *, away: bool = False, **settings: Any) -> Guide:
        """Returns a `Guide` that raises the cosine similarity of a sample to `text`.

        Args:
            away: Lower the similarity instead.
            **settings: Passed to `Guide`: `strength` or `weight`, `during`, `every` and `rule`.
        """
        if not check_value("The text to be close to", text, str).strip():
            raise InputError("The text to be close to is empty.")
        (direction,) = self.embed([text])
        goal = DirectionGoal(jnp.asarray(-direction if away else direction))
        return self._encoder.guide(goal, ALONE, True, **settings)

    def reward(self, text: str, *, away: bool = False) -> Reward:
        """Returns a function that gives each text's cosine similarity to `text`, for `rewards`."""
        return as_reward(self.guide(text, away=away))
