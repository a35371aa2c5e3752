"""A trained model, as users hold it."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ssd_jax import _config
from ssd_jax._errors import InputError
from ssd_jax.families.base import Context
from ssd_jax.families.simplex.network import abstract_denoiser
from ssd_jax.families.simplex.sampler import Memory, SimplexSampler, denoise
from ssd_jax.nn.weights import check_shapes, weights_of, with_weights
from ssd_jax.sampling.batching import Continuation, continue_prompts
from ssd_jax.sampling.loop import NO_STOP
from ssd_jax.storage.export import write_export
from ssd_jax.storage.locate import read_model
from ssd_jax.storage.stored import StoredModel

log = logging.getLogger(__name__)

_MAX_SAMPLES = 10**7


@dataclasses.dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation alone: `prompt + text` reads as one
    tokens: list[int]  # the continuation's ids, without the end token that stopped it
    ended: bool  # by itself, and not at `max_new_tokens`
    prompt_tokens_cut: int  # from the prompt's start, for want of room in the window


def load(model: str | os.PathLike[str] = "demo") -> "LanguageModel":
    """Opens a run's latest checkpoint, an exported folder, or a bundled model."""
    return LanguageModel(read_model(model), source=str(model))


class LanguageModel:
    """Comes from `ssd_jax.load` or `ssd_jax.fit`. The constructor is private."""

    def __init__(self, stored: StoredModel, source: str = "The model") -> None:
        self._config, self._tokenizer = stored.config, stored.tokenizer
        template = abstract_denoiser(stored.config, stored.tokenizer.vocab_size)
        check_shapes(stored.weights, weights_of(template), source)
        weights = {name: jnp.asarray(x, jnp.float32) for name, x in stored.weights.items()}
        self._network = with_weights(template, weights)

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.vocab_size

    def encode(self, prompt: str) -> list[int]:
        """The context that `generate` makes of a prompt: the start token, then the text's."""
        return [self._tokenizer.start_id, *self._tokenizer.encode([prompt.strip()])[0]]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def generate(
        self,
        prompts: str | Sequence[str] = "",
        *,
        num_samples: int = 1,
        max_new_tokens: int | None = None,
        steps: int | None = None,
        block_size: int | None = None,
        projection: str | None = None,
        top_p: float | None = None,
        temperature: float | None = None,
        placement: str | None = None,
        stop_at_end: bool | None = None,
        seed: int = 0,
        batch_size: int = 16,
    ) -> list[Sample]:
        """Continues each prompt `num_samples` times, in order. An empty prompt is unconditional.

        A setting left at None takes the model's own, from the `sample` section of its config.
        """
        settings = {
            "max_new_tokens": max_new_tokens,
            "steps": steps,
            "block_size": block_size,
            "projection": projection,
            "top_p": top_p,
            "temperature": temperature,
            "placement": placement,
            "stop_at_end": stop_at_end,
        }
        return list(self._stream(prompts, settings, num_samples, seed, batch_size))

    def denoise(
        self,
        context_ids: Int[ArrayLike, "batch context"],
        noisy_logits: Float[ArrayLike, "batch block vocab"],
        time: Float[ArrayLike, " batch"],
    ) -> Float[Array, "batch block vocab"]:
        """One call of the network, at time t/T, with no self-conditioning."""
        context, noisy, times = map(jnp.asarray, (context_ids, noisy_logits, time))
        rows, window = noisy.shape[:1], self._config.model.max_length
        if not (
            (context.ndim, noisy.ndim) == (2, 3)
            and context.shape[:1] == times.shape == rows
            and noisy.shape[2] == self.vocab_size
        ):
            raise InputError(
                f"denoise takes shapes [b, c], [b, B, {self.vocab_size}] and [b], "
                f"not {context.shape}, {noisy.shape} and {times.shape}."
            )
        if not 0 < context.shape[1] <= window - noisy.shape[1]:
            raise InputError(
                f"The context can't be empty, and with the block must fit in {window}."
            )
        # JAX would clamp an id that is out of range, without a word.
        if (
            not isinstance(context, jax.core.Tracer)
            and not np.isin(context, np.arange(self.vocab_size)).all()
        ):
            raise InputError(f"Token ids must be from 0 to {self.vocab_size - 1}.")
        memory = Memory(Context(context, jnp.full(rows, context.shape[1])), cache=None)
        return denoise(self._network, memory, noisy, times)

    def save(self, folder: str | os.PathLike[str], dtype: str = "float32") -> None:
        """Exports to a new folder, which `load` opens. "float16" halves the size by rounding."""
        stored = StoredModel(self._config, self._tokenizer, weights_of(self._network))
        write_export(Path(folder).expanduser(), stored, dtype)

    def _stream(
        self,
        prompts: str | Sequence[str],
        settings: dict[str, Any],
        num_samples: int,
        seed: int,
        batch_size: int,
    ) -> Iterator[Sample]:
        """Checks everything now, and samples a batch at a time as the result is read."""
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        for text in texts:
            _config.check_value("Each prompt", text, str, _config.ANY)
        most = _MAX_SAMPLES // max(len(texts), 1)
        num_samples = _config.check_value("num_samples", num_samples, int, _config.between(1, most))
        given = {name: value for name, value in settings.items() if value is not None}
        chosen = _config.updated(self._config.sample, given)
        sampler = SimplexSampler.create(self._network, chosen)
        _config.check_block_size("block_size", sampler.block_size, self._config.model.max_length)

        room = self._config.model.max_length - sampler.block_size
        contexts = [self.encode(text) for text in texts]
        self._warn_of_losses(contexts, room)
        continuations = continue_prompts(
            sampler,
            [context[-room:] for context in contexts],
            longest_context=room,
            num_samples=num_samples,
            max_new_tokens=chosen.max_new_tokens,
            stop_token=self._tokenizer.end_id if chosen.stop_at_end else NO_STOP,
            seed=_config.check_value("seed", seed, int, _config.SEED),
            batch_size=_config.check_value("batch_size", batch_size, int, _config.POSITIVE),
        )
        return (
            self._sample(texts[row // num_samples], contexts[row // num_samples], room, written)
            for row, written in enumerate(continuations)
        )

    def _sample(self, prompt: str, context: list[int], room: int, written: Continuation) -> Sample:
        # Decoded after the prompt, since some tokenizers space a token by what comes before it.
        before = self.decode(context[1:])
        whole = self.decode(context[1:] + written.tokens)
        text = whole[len(os.path.commonprefix([before, whole])) :]
        if not prompt or prompt[-1].isspace():
            text = text.removeprefix(" ")
        return Sample(prompt, text, written.tokens, written.ended, max(len(context) - room, 0))

    def _warn_of_losses(self, contexts: list[list[int]], room: int) -> None:
        losses = {
            f"too long for the model's window, and cut to the last {room} tokens": (
                lambda context: len(context) > room
            ),
            "with words that the tokenizer doesn't know": (
                lambda context: self._tokenizer.unknown_id in context[1:]
            ),
        }
        for loss, suffers in losses.items():
            numbers = [number for number, ids in enumerate(contexts, start=1) if suffers(ids)]
            if numbers:
                shown = ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")
                log.warning("Prompts %s: number %s (%d in all).", loss, shown, len(numbers))
