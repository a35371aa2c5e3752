"""The autoregressive family."""

from flax import nnx

from ssd_jax.config.sections import Config, SampleConfig
from ssd_jax.families.autoregressive.objective import NextTokenObjective
from ssd_jax.families.base import TextFamily
from ssd_jax.families.family import Model
from ssd_jax.nn.text_models import CausalLM
from ssd_jax.protocols import NextTokenModel, Objective
from ssd_jax.storage.card import CardText
from ssd_jax.utils.errors import InputError


class AutoregressiveFamily(TextFamily):
    """A left-to-right Transformer, such as GPT-2."""

    name = "autoregressive"
    unused_fields = ("model.adapt_context", "model.output_head")
    pretrained_tasks = ("causal LM",)

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        if settings.projection == "multi_hot":
            raise InputError(
                "An autoregressive model has no multi_hot. Set projection to sampling or greedy."
            )

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        return CausalLM(config.model, vocab_size, rngs)

    def objective(self, config: Config, vocab_size: int) -> Objective:
        return NextTokenObjective(config)

    def next_token_model(self, model: Model) -> NextTokenModel:
        return model.network

    def describe(self, config: Config) -> CardText:
        return CardText("An autoregressive language model")
