"""Diffusion-LM's end-to-end loss, which trains the embeddings along with the denoiser."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from ssd_jax.config.sections import Config, EmbeddingConfig
from ssd_jax.families.embedding import schedule
from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.losses import custom_loss
from ssd_jax.families.transitions import add_noise
from ssd_jax.protocols import Example, LossInputs, WeightedSum


class Noised(NamedTuple):
    t: Int[Array, ""]
    x_0: Float[Array, "length size"]
    noise: Float[Array, "length size"]
    x_t: Float[Array, "length size"]


def draw(
    config: EmbeddingConfig, embedded: Float[Array, "length size"], key: PRNGKeyArray
) -> Noised:
    """Draws a noise level t, x_0 from a Gaussian around the embeddings, and x_t given x_0."""
    time_key, noise_key = jax.random.split(key)
    t = jax.random.choice(time_key, schedule.spread(config, config.timesteps, config.placement))
    alpha_bars = jnp.asarray(schedule.alpha_bars(config))
    jitter, noise = jax.random.normal(noise_key, (2, *embedded.shape))
    x_0 = embedded + jnp.sqrt(1 - alpha_bars[0]) * jitter
    return Noised(t, x_0, noise, add_noise(x_0, noise, alpha_bars[t]))


class EmbeddingObjective:
    """Equation 2 of Li et al. 2022, plus the cross-entropy of the predicted words."""

    def __init__(self, config: Config) -> None:
        self.config, self.custom_loss = config.embedding, custom_loss(config)

    def loss(
        self, network: Denoiser, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        config, tokens, length = self.config, example.tokens, example.length
        noise_key, feedback_key, dropout_key = jax.random.split(key, 3)
        words = network.embeddings.padded(tokens, length)
        embedded = network.embeddings.table[words]
        t, x_0, noise, x_t = draw(config, embedded, noise_key)

        def with_prompt(x: Float[Array, "length size"]) -> Float[Array, "length size"]:
            """A prompt gets no noise, as in DiffuSeq (Gong et al. 2023)."""
            return (
                x
                if example.positions is None
                else jnp.where(example.loss_mask[:, None], x, embedded)
            )

        x_t, feedback = with_prompt(x_t), jnp.zeros_like(x_t)
        if config.self_conditioning:
            frozen, unfed = jax.lax.stop_gradient((network, x_t))
            feedback = jax.random.bernoulli(feedback_key) * jax.lax.stop_gradient(
                with_prompt(frozen(unfed, t, feedback).x_0)
            )
        predicted = network(x_t, t, feedback, dropout_key if training else None)

        error = predicted.x_0 - x_0 if predicted.noise is None else predicted.noise - noise
        error = jnp.where(t == 0, predicted.x_0 - embedded, error)
        terms = {  # each has an entry for every position
            "loss_denoising": jnp.mean(error**2, axis=1),
            "loss_prior": schedule.alpha_bars(config)[-1] * jnp.mean(x_0**2, axis=1),
            "loss_rounding": cross_entropy(network.embeddings.rounding(x_0), words),
        }
        losses: Any = sum(terms.values())
        terms["loss_prediction"] = cross_entropy(predicted.logits, words)
        if config.rounding_weight:
            losses += config.rounding_weight * terms["loss_prediction"]
        if self.custom_loss:
            time = jnp.full(len(words), t / config.timesteps)
            inputs = LossInputs(losses, predicted.logits, words, time, x_0, predicted.x_0)
            losses = self.custom_loss(inputs)
        scored = (example.loss_mask & (length > 0)).astype(jnp.float32)
        return {
            name: WeightedSum(jnp.mean(each * scored), scored.mean())
            for name, each in ({"loss": losses} | terms).items()
        }
