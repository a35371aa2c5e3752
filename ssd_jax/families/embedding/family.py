"""The Diffusion-LM family: its checks, and where its parts are."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flax import nnx

from ssd_jax.config.rules import refuse_conflicts
from ssd_jax.config.sections import Config, SampleConfig
from ssd_jax.data.target_files import as_targets
from ssd_jax.data.targets import check_controls, parse_target
from ssd_jax.families.base import BaseFamily, warn_of_idle
from ssd_jax.families.embedding import health, schedule
from ssd_jax.families.embedding.bound import VariationalBound
from ssd_jax.families.embedding.codec import SequenceCodec, SequenceResponseCodec
from ssd_jax.families.embedding.control import classifier
from ssd_jax.families.embedding.control.guidance import LatentGuidance
from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.embedding.objective import EmbeddingObjective
from ssd_jax.families.embedding.process import EmbeddingProcess
from ssd_jax.families.embedding.sampler import EmbeddingSampler
from ssd_jax.families.family import Model, Request, TrainingStart
from ssd_jax.families.transitions import custom_transition
from ssd_jax.guidance.gradient import first_states
from ssd_jax.nn.weights import Weights
from ssd_jax.protocols import (
    Blocks,
    Codec,
    Guidance,
    LikelihoodBound,
    NextTokenModel,
    Objective,
    Process,
    Sampler,
)
from ssd_jax.storage.card import CardText
from ssd_jax.storage.export import Export
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

_OF_CONTROL = "control_updates", "control_rate", "fluency_weight"
_OF_GAPS = "shortest_gap", "longest_gap"


class EmbeddingFamily(BaseFamily):
    """Diffusion-LM (Li et al., arXiv 2205.14217)."""

    name = "diffusion-lm"
    sections = ("embedding",)
    sample_settings = (
        *("max_new_tokens", "steps", "placement", "transition", "eta", "clamp", "allow_unknown"),
        "cfg_scale",
        *_OF_CONTROL,
        *_OF_GAPS,
    )
    unused_fields = ("model.tied_output", "model.output_head")
    cuts_documents = True

    def check_config(self, config: Config) -> None:
        embedding = config.embedding
        schedule.alpha_bars(embedding)  # refuses an unknown schedule
        refuse_conflicts(
            {
                "Diffusion-LM takes one document to a row. Set data.pack=false.": config.data.pack,
                "Diffusion-LM needs model.max_length of 3 or more: a start, a word and an end.": (
                    config.model.max_length < 3
                ),
                "With embedding.prediction=words, embedding.rounding_weight must be above 0.": (
                    embedding.prediction == "words" and not embedding.rounding_weight
                ),
            }
        )

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        custom_transition(settings.transition)  # refuses an unknown one
        most = config.embedding.timesteps
        refuse_conflicts(
            {
                f"steps must be at most the model's {most:,} timesteps.": settings.steps > most,
                "eta applies only to DDIM. Set transition to ddim, or leave eta at 0.": (
                    settings.eta and settings.transition != "ddim"
                ),
                "shortest_gap can't be more than longest_gap.": (
                    settings.shortest_gap > settings.longest_gap
                ),
            }
        )

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        return Denoiser(config, vocab_size, rngs)

    def objective(self, config: Config, vocab_size: int) -> Objective:
        return EmbeddingObjective(config)

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        if config.tokenizer.kind != "treebank" and not config.model.init_from:
            raise InputError("Diffusion-LM's controls count words. Set tokenizer.kind=treebank.")
        return super().start(config, resumed)

    def adapt_weights(self, config: Config, theirs: Config, weights: Weights) -> Weights:
        for key in ("schedule", "normalized", "prediction"):  # no weight's shape tells these
            if (value := getattr(theirs.embedding, key)) != getattr(config.embedding, key):
                raise InputError(
                    f"To start from {config.model.init_from}, set embedding.{key}={value}."
                )
        return weights

    def diagnose(self, model: Callable[[], Model], samples: Sequence[str]) -> Iterable[str]:
        return health.symptoms(model().network, samples)

    def check_request(self, model: Model, request: Request) -> Request:
        """A template becomes a target, and each target gets an empty prompt and its classifiers."""
        (require, ban, length, template), controls = (
            request.constraints,
            check_controls(request.control),
        )
        targets = [] if request.targets is None else as_targets(request.targets, controls)
        has_targets = targets or template is not None
        refuse_conflicts(
            {
                "control picks parts of targets, so it needs some (--targets).": (
                    controls and not targets and (controls != ("infill",) or template is None)
                ),
                "require, ban and length are SSD-LM's and an autoregressive model's. "
                "A Diffusion-LM takes a template, or targets such as food=Japanese or length=20.": (
                    require or ban or length
                ),
                "A Diffusion-LM of pairs takes prompts, and no target or template.": (
                    has_targets and model.responds
                ),
                "Give a template or targets. A target can have one, as infill=...": (
                    targets and template is not None
                ),
                "Give prompts or targets. For both, put the prompt in infill=TEXT ___.": (
                    has_targets and any(request.prompts)
                ),
                "With a target, set the length in it, as length=20.": (
                    has_targets and "max_new_tokens" in request.changed
                ),
                "A classifier of text can't steer a Diffusion-LM, whose latents it doesn't know. "
                "Give targets instead, or rank by it with a strength of 0 and best_of.": any(
                    guide.text_score and guide.steers for guide in request.guides
                ),
            }
        )
        if template is not None:
            templates = template if isinstance(template, list) else [template]
            targets = [parse_target({"infill": x}, (), "The template") for x in templates]
        classifiers = classifier.for_targets(model, targets, request.classifiers)
        guides = request.guides + [classifier.as_guide(each, targets) for each in classifiers]
        if not any(guide.steers for guide in guides):
            warn_of_idle(request, _OF_CONTROL, "without a guide or a target that has a classifier")
        if not any(target.pieces for target in targets):
            warn_of_idle(request, _OF_GAPS, "without a gap to fill")
        prompts = [""] * len(targets) or request.prompts
        return dataclasses.replace(request, prompts=prompts, targets=targets, guides=guides)

    def sampler(self, model: Model, settings: SampleConfig) -> Sampler:
        return EmbeddingSampler.create(model.network, model.tokenizer, settings, model.responds)

    def codec(self, model: Model, request: Request, blocks: Blocks) -> Codec:
        return (SequenceResponseCodec if model.responds else SequenceCodec)(model, request)

    def guidance(
        self, model: Model, request: Request, blocks: Blocks
    ) -> list[tuple[Guidance, Any]]:
        if not (guides := [each for each in request.guides if each.steers]):
            return []
        guidance = LatentGuidance.create(guides, model.network.embeddings, request.settings)
        return [(guidance, first_states(guides, len(request.prompts)))]

    def process(self, model: Model) -> Process:
        return EmbeddingProcess(model.network, model.config.sample.placement)

    def next_token_model(self, model: Model) -> NextTokenModel:
        raise InputError(
            "A Diffusion-LM writes all its words at once, so it has no exact likelihood. "
            "lm.log_prob_bound and `evaluate --model` give its variational bound."
        )

    def likelihood_bound(self, model: Model) -> LikelihoodBound:
        return VariationalBound(model.network)

    def describe(self, config: Config) -> CardText:
        embedding = config.embedding
        rows = {"Embeddings": f"{embedding.size} numbers, on the {embedding.schedule} schedule"}
        title = "An embedding diffusion language model: Diffusion-LM (arXiv 2205.14217)"
        return CardText(title, ("diffusion", "diffusion-lm"), rows)

    def export(self, stored: StoredModel) -> Export:
        return super().export(stored)._replace(companions=classifier.own_exports(stored.home))
