"""Scores samples with a next-token model: each token's loss, and features for MAUVE."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ssd_jax.evaluation.likelihood import has_head
from ssd_jax.families.registry import open_model
from ssd_jax.families.token_losses import encode_after_prompts, score_rows
from ssd_jax.storage.locate import read_model
from ssd_jax.utils.errors import InputError, located

_MAUVE_TOKENS = 256


class Verdict(NamedTuple):
    """The judge's result for one continuation."""

    tokens: list[int]  # the continuation's
    losses: Float[np.ndarray, " tokens"]  # in nats
    features: Float[np.ndarray, " width"]  # zeros, for an empty continuation
    overflowed: bool  # it was read in several windows


class Judge:
    """The model that scores texts: any that predicts next tokens, such as GPT-2."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        model = open_model(read_model(name), str(name))
        with located(f"{name} can't be the judge"):
            if model.responds:
                raise InputError("it was trained on pairs, and scores only responses")
            model.family.next_token_model(model)
        self.name, self.tokenizer, self._model = str(name), model.tokenizer, model
        self.description = f"the next-token head of {name}" if has_head(model) else self.name
        self.window, self._width = model.config.model.max_length, model.config.model.width

    def read(
        self,
        prompts: Sequence[str],
        texts: Sequence[str],
        advance: Callable[[float], None] = lambda share: None,
    ) -> list[Verdict]:
        """Scores each text given its prompt. `advance` gets each batch's share of the work."""
        rows, firsts = self._encode(prompts, texts)
        losses = [np.zeros(len(row)) for row in rows]
        features = np.zeros((len(rows), self._width), np.float32)
        for scored in score_rows(self._model, rows, firsts, advance):
            index, start, first, stop = scored.window
            losses[index][first:stop] = scored.losses
            # If the prompt alone exceeds MAUVE's limit, use the text's first token.
            last = max(min(len(rows[index]), _MAUVE_TOKENS) - 1, firsts[index])
            if first <= last < stop:
                features[index] = scored.hidden[last - start]

        if not all(np.isfinite(each).all() for each in losses):
            raise InputError(f"The judge {self.name} gives losses that are not finite.")
        return [
            Verdict(row[first:], loss[first:], feature, len(row) > self.window)
            for row, first, loss, feature in zip(rows, firsts, losses, features, strict=True)
        ]

    def _encode(
        self, prompts: Sequence[str], texts: Sequence[str]
    ) -> tuple[list[list[int]], list[int]]:
        """Returns the tokens of each prompt and text joined, and where the text's begin."""
        rows, firsts = [], []
        is_separator = self.tokenizer.conventions.start == "separator"
        for row, first in encode_after_prompts(self.tokenizer, prompts, texts):
            # The papers put no separator, such as GPT-2's <|endoftext|>, before a prompt.
            cut = int(is_separator and first > 1 and row[0] == self.tokenizer.start_id)
            rows.append(row[cut:])
            firsts.append(first - cut)
        return rows, firsts
