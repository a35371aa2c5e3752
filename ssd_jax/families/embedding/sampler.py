"""Diffusion-LM's reverse process. To the sampling loop it is one block, a whole sequence long.

The context is as long as the block, and says what is known of each position.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from ssd_jax.config.sections import SampleConfig
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.base import BaseSampler
from ssd_jax.families.embedding import schedule
from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.transitions import (
    TRANSITIONS,
    Transition,
    apply_transition,
    custom_transition,
    ddim,
    ddpm,
)
from ssd_jax.protocols import NOT_FINITE, Step

# In a context, in place of a token. Some word is any token but the start, the end and padding.
ANYTHING, SOME_WORD = -1, -3
AFTER_A_SPACE = -4  # any token but one, such as a comma, that joins the word before it
Latents = Float[Array, "batch length size"]


class SequenceState(NamedTuple):
    x_t: Latents
    x_0: Latents  # the last prediction
    tokens: Int[Array, "batch length"]  # what that rounds to


class LatentPrediction(NamedTuple):
    """It includes the draw of the next latents x_s, because that is what control moves."""

    x_0: Latents
    tokens: Int[Array, "batch length"]
    x_s: Latents
    mean: Latents  # of the Gaussian that x_s was drawn from
    deviation: Float[Array, ""]  # for control: at least DDPM's, since DDIM's may be 0
    time: Float[Array, ""]  # s/T


class StepTable(NamedTuple):
    """The numbers of each step from level t to s, computed in float64."""

    alpha_bar_t: Float[ArrayLike, "*steps"]
    alpha_bar_s: Float[ArrayLike, "*steps"]
    of_clean: Float[ArrayLike, "*steps"]  # x_s = of_clean·x_0 + of_noisy·x_t + deviation·ε
    of_noisy: Float[ArrayLike, "*steps"]
    deviation: Float[ArrayLike, "*steps"]
    ddpm_deviation: Float[ArrayLike, "*steps"]


class EmbeddingSampler(BaseSampler):
    network: Denoiser
    levels: Int[ArrayLike, " steps"]
    table: StepTable
    joins: Bool[ArrayLike, " vocab"]
    cfg_scale: Float[Array, ""] | None  # None at 1, which needs no second call
    responds: bool = struct.field(pytree_node=False)
    custom_transition: Transition | None = struct.field(pytree_node=False)
    clamp: bool = struct.field(pytree_node=False)
    marks: tuple[int, ...] = struct.field(pytree_node=False)  # the start and end ids
    banned: tuple[int | None, ...] = struct.field(pytree_node=False)  # unless they are known

    @classmethod
    def create(
        cls, network: Denoiser, tokenizer: Tokenizer, settings: SampleConfig, responds: bool = False
    ) -> Self:
        levels = schedule.respaced(network.config, settings.steps, settings.placement)
        at_t = schedule.alpha_bars(network.config)[levels]
        at = at_t, np.append(at_t[1:], 1.0)
        # The built-in transitions are linear, so two calls give their coefficients.
        built_in = TRANSITIONS | {"ddim": functools.partial(ddim, eta=settings.eta)}
        linear = built_in.get(settings.transition, ddpm)
        (of_clean, deviation), (of_noisy, _) = linear(1.0, 0.0, *at), linear(0.0, 1.0, *at)
        table = np.array([*at, of_clean, of_noisy, deviation, ddpm(0.0, 0.0, *at)[1]], np.float32)
        return cls(
            network=network,
            levels=levels,
            table=StepTable(*table),
            joins=np.append(~tokenizer.follows_a_space, False),  # the last is padding
            cfg_scale=None if settings.cfg_scale == 1 else jnp.float32(settings.cfg_scale),
            responds=responds,
            custom_transition=custom_transition(settings.transition),
            clamp=settings.clamp,
            marks=(tokenizer.start_id, tokenizer.end_id),
            banned=() if settings.allow_unknown else (tokenizer.unknown_id,),
        )

    @property
    def block_size(self) -> int:
        return self.network.length

    @property
    def steps(self) -> int:
        return jnp.shape(self.levels)[0]

    def init(self, keys: Key[Array, " batch"]) -> SequenceState:
        noise = self._noise(keys)
        return SequenceState(noise, jnp.zeros_like(noise), jnp.zeros(noise.shape[:2], jnp.int32))

    def predict(self, cache: None, state: SequenceState, step: Step) -> LatentPrediction:
        t, s = (jnp.append(self.levels, 0)[step.number + offset] for offset in (0, 1))
        predict_rows = jax.vmap(self._predict_row, (0, 0, 0, None))
        x_0, tokens = predict_rows(state.x_t, state.x_0, step.context.tokens, t)

        at_t, at_s, of_clean, of_noisy, deviation, least = jnp.asarray(self.table)[:, step.number]
        mean = of_clean * x_0 + of_noisy * state.x_t
        if self.custom_transition:
            mean, deviation = apply_transition(self.custom_transition, x_0, state.x_t, at_t, at_s)
        x_s = mean + deviation * self._noise(step.keys)
        deviation, time = jnp.max(deviation, initial=least), s / self.network.config.timesteps
        return LatentPrediction(x_0, tokens, x_s, mean, deviation, time)

    def transition(
        self, state: SequenceState, prediction: LatentPrediction, step: Step
    ) -> SequenceState:
        return SequenceState(prediction.x_s, prediction.x_0, prediction.tokens)

    def tokens(self, state: SequenceState) -> Int[Array, "batch length"]:
        return state.tokens

    def _predict_row(
        self,
        x_t: Float[Array, "length size"],
        feedback: Float[Array, "length size"],
        known: Int[Array, " length"],
        t: Int[Array, ""],
    ) -> tuple[Float[Array, "length size"], Int[Array, " length"]]:
        """x_0, with the known words in their places, and its tokens."""
        embeddings = self.network.embeddings
        ids = np.arange(embeddings.padding + 1)[None]
        is_mark = np.isin(ids, [*self.marks, embeddings.padding])
        is_out = np.isin(ids, np.array(self.banned)) | ((known == SOME_WORD)[:, None] & is_mark)
        is_out |= (known == AFTER_A_SPACE)[:, None] & jnp.asarray(self.joins)[None]
        offsets = jnp.where(is_out, -1e30, 0.0)
        if self.responds:
            x_0, logits = self._respond(x_t, feedback, known, t, offsets)
        else:
            x_0, logits, _ = self.network(x_t, t, feedback, offsets=offsets)
        is_sound, tokens = jnp.isfinite(x_0.sum(axis=1)), logits.argmax(axis=1)
        if self.clamp:
            tokens = (embeddings.nearness(x_0) + offsets).argmax(axis=1)
        tokens = jnp.where(known >= 0, known, tokens)
        x_0 = jnp.where(((known >= 0) | self.clamp)[:, None], embeddings.table[tokens], x_0)
        return jnp.where(is_sound[:, None], x_0, jnp.nan), jnp.where(is_sound, tokens, NOT_FINITE)

    def _respond(
        self,
        x_t: Float[Array, "length size"],
        feedback: Float[Array, "length size"],
        known: Int[Array, " length"],
        t: Int[Array, ""],
        offsets: Float[Array, "length rows"],
    ) -> tuple[Float[Array, "length size"], Float[Array, "length rows"]]:
        """x_0 and its logits, given a clean prompt, and with any classifier-free guidance."""
        network = self.network
        table = self.network.embeddings.table
        in_prompt = (known >= 0)[:, None]

        def predict(prompt: Float[Array, "length size"]) -> tuple[Array, ...]:
            fed = jnp.where(in_prompt & feedback.any(), prompt, feedback)
            return network(jnp.where(in_prompt, prompt, x_t), t, fed)[:2]

        x_0, logits = prompted = predict(table[known])
        if (scale := self.cfg_scale) is not None:
            free = predict(table[jnp.full_like(known, self.marks[0])])
            x_0, logits = (b + scale * (a - b) for a, b in zip(prompted, free, strict=True))
        if network.config.prediction == "words":
            x_0 = jax.nn.softmax(logits + offsets) @ table
        return x_0, logits + offsets

    def _noise(self, keys: Key[Array, " batch"]) -> Latents:
        shape = self.block_size, self.network.config.size
        return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)
