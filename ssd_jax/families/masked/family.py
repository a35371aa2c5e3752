"""The masked family: its checks, and where its parts are."""

import dataclasses

from flax import nnx

from ssd_jax.config.rules import refuse_conflicts
from ssd_jax.config.sections import Config, SampleConfig
from ssd_jax.families.base import TextFamily
from ssd_jax.families.family import Model, Request, TrainingStart
from ssd_jax.families.masked.network import Denoiser
from ssd_jax.families.masked.objective import MaskedBound, MaskedObjective
from ssd_jax.families.masked.process import MaskedProcess
from ssd_jax.families.masked.reader import Reader
from ssd_jax.families.masked.sampler import MaskedSampler
from ssd_jax.protocols import (
    LikelihoodBound,
    MaskReader,
    NextTokenModel,
    Objective,
    Process,
    Sampler,
)
from ssd_jax.storage.card import CardText
from ssd_jax.storage.masked import mask_row
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

_OF_STEPS = {"steps", "unmasking", "tolerance"}


class MaskedFamily(TextFamily):
    """MDLM (Sahoo et al., arXiv 2406.07524) and BD3-LM (Arriola et al., arXiv 2503.09573)."""

    name = "masked"
    sections = ("masked",)
    # Without its prompt, a response would lie elsewhere on the grid, so there is no cfg_scale.
    sample_settings = tuple({*TextFamily.sample_settings, *_OF_STEPS} - {"cfg_scale"})
    unused_fields = ("model.adapt_context", "data.prompt_dropout")
    pretrained_tasks = ("masked LM", "causal LM")
    other_bases = ("autoregressive",)
    writes_short_blocks = True

    def check_config(self, config: Config) -> None:
        size, window = config.masked.block_size, config.model.max_length
        refuse_conflicts(
            {
                f"masked.block_size ({size}) must divide model.max_length ({window}), or be 0.": (
                    size and window % size
                ),
                "A model that is trained here learns to write. Set masked.fills_only=false.": (
                    config.masked.fills_only
                ),
                "A masked model takes one pair to a row. Set data.pack=false.": (
                    config.data.prompt_column and config.data.pack
                ),
            }
        )

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        if settings.projection in ("joint", "multi_hot"):
            raise InputError(
                f"A masked model has no projection {settings.projection}. "
                "Set it to sampling or greedy."
            )

    def check_request(self, model: Model, request: Request) -> Request:
        if "tolerance" in request.changed and request.settings.unmasking != "confidence":
            raise InputError("tolerance is for unmasking=confidence.")
        return super().check_request(model, request)

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        return Denoiser(config, vocab_size, rngs)

    def is_trained(self, config: Config, name: str) -> bool:
        return super().is_trained(config, name) or name == "mask_row"

    def objective(self, config: Config, vocab_size: int) -> Objective:
        return MaskedObjective(config)

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        start = super().start(config, resumed)
        if start.weights and "mask_row" not in start.weights:
            _, tokenizer = self.outline(config)
            assert tokenizer is not None
            start.weights["mask_row"] = mask_row(start.weights, tokenizer)
        if start.sample:  # an autoregressive model may have one
            start = start._replace(sample=dataclasses.replace(start.sample, cfg_scale=1.0))
        return start

    def sampler(self, model: Model, settings: SampleConfig) -> Sampler:
        return MaskedSampler.create(model.network, settings)

    def fills_only(self, model: Model) -> bool:
        return model.config.masked.fills_only

    def mask_reader(self, model: Model) -> MaskReader:
        return Reader(model.network, None if model.config.data.pack else model.tokenizer.end_id)

    def process(self, model: Model) -> Process:
        return MaskedProcess(model.network)

    def next_token_model(self, model: Model) -> NextTokenModel:
        raise InputError(
            "A masked model has no exact likelihood. "
            "lm.log_prob_bound and `evaluate --model` give its variational bound."
        )

    def likelihood_bound(self, model: Model) -> LikelihoodBound:
        if self.fills_only(model):
            raise InputError(
                "A masked LM has seen only a few masks at a time, so its bound says nothing of "
                "it. To train it on all noise levels, give it as model.init_from."
            )
        return MaskedBound(model.network, pads=not model.config.data.pack)

    def describe(self, config: Config) -> CardText:
        if config.masked.fills_only:
            return CardText("A masked language model, which fills gaps and edits text")
        size = config.masked.block_size
        paper = "BD3-LM (arXiv 2503.09573)" if size else "MDLM (arXiv 2406.07524)"
        rows = {"Block": f"{size} tokens" if size else "the whole row"}
        return CardText(
            f"A masked diffusion language model: {paper}", ("diffusion", "masked"), rows
        )
