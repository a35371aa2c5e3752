"""The SSD-LM family: its checks, and where its parts are."""

import dataclasses
import logging
from collections.abc import Sequence

from flax import nnx

from ssd_jax.config.rules import changed_fields, refuse_conflicts, updated
from ssd_jax.config.sections import OF_DIFFUSION, Config, SampleConfig
from ssd_jax.families.base import TextFamily
from ssd_jax.families.family import Model, Request, TrainingStart
from ssd_jax.families.simplex.drafts import DiffusionDrafts
from ssd_jax.families.simplex.fast import FastSampler, fast_settings
from ssd_jax.families.simplex.joint import JointSampler
from ssd_jax.families.simplex.network import Denoiser
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.families.simplex.process import SimplexProcess
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.families.simplex.schedule import schedule_of
from ssd_jax.families.text_codec import check_block_size
from ssd_jax.families.transitions import custom_transition
from ssd_jax.guidance.guide import GuideSpec
from ssd_jax.nn.weights import Weights
from ssd_jax.protocols import Drafts, NextTokenModel, Objective, Process, Sampler
from ssd_jax.storage.card import CardText
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_OF_EXACT_PASSES = "refresh_every", "shortlist"
# The settings of the steps that take a whole block through the same levels of noise.
_OF_ONE_TIME = "placement", "noise", "early_exit", "transition", *_OF_EXACT_PASSES
_WHY_NO_HEAD = (
    "this SSD-LM has no next-token head, since its diffusion.next_token_weight is 0. To add one, "
    "train a new run with a causal context, a weight above 0, and this model as model.init_from."
)


def _uses_head(settings: SampleConfig) -> bool:
    return settings.verify or settings.next_token


def _projection(config: Config, settings: SampleConfig, guides: Sequence[GuideSpec] = ()) -> str:
    """`auto` is joint, unless the model lacks that or the request is about the paper's steps."""
    changed = changed_fields(settings)
    of_paper = [name for name in _OF_ONE_TIME if name in changed]
    of_paper += ["a guide's weight, during or every"] * any(x.needs_every_step for x in guides)
    if settings.projection == "auto":
        is_joint = config.diffusion.joint_projection and not (of_paper or _uses_head(settings))
        # A user's own guide reads the distributions, and a joint draw doesn't follow those.
        has_own = any(x.steers and x.text_score is None for x in guides)
        return "joint" if is_joint and not has_own else "sampling"
    if settings.projection == "joint" and of_paper:
        raise InputError(
            f"The joint projection takes no {of_paper[0]}. Set projection to auto or sampling."
        )
    return settings.projection


def _warn_of_sliding(model: Model, request: Request) -> None:
    longest = max(map(len, model.tokenizer.encode(request.prompts)), default=0)
    if 1 + longest + request.settings.max_new_tokens > (window := model.config.model.max_length):
        log.warning(
            f"Past the window of {window} tokens, the head loses context that its base model may "
            "keep, so their texts may differ there."
        )


class SimplexFamily(TextFamily):
    """SSD-LM (Han, Kumar and Tsvetkov, arXiv 2210.17432)."""

    name = "ssd-lm"
    sections = ("diffusion",)
    sample_settings = (
        *TextFamily.sample_settings,
        *OF_DIFFUSION,
        "verify",
        "next_token",
        "draft_length",
    )
    unused_fields = ()
    pretrained_tasks = ("masked LM", "causal LM")
    other_bases = ("autoregressive",)

    def check_config(self, config: Config) -> None:
        diffusion = config.diffusion
        schedule_of(diffusion)
        check_block_size("diffusion.block_size", diffusion.block_size, config.model.max_length)
        if config.model.freezes_head and diffusion.next_token_weight not in (0, 1):
            raise InputError("The head is frozen, so diffusion.next_token_weight is 1, or else 0.")
        if diffusion.own_samples and not (
            config.model.freezes_head and diffusion.next_token_weight
        ):
            raise InputError(
                "diffusion.own_samples is for a frozen head, which needs model.adapter_rank above "
                "0 and model.adapt_context=false. To learn your own text, set it to false."
            )
        if diffusion.own_samples and config.data.prompt_column:
            raise InputError("To train on pairs, set diffusion.own_samples=false.")
        if diffusion.all_blocks and diffusion.context == "bidirectional":
            raise InputError(
                "A bidirectional context would show the blocks their own tokens. "
                "Set diffusion.all_blocks=false, or diffusion.context=causal."
            )
        if diffusion.joint_projection and not diffusion.next_token_weight:
            raise InputError(
                "The joint projection learns from the next-token head. Set "
                "diffusion.joint_projection=false, or diffusion.next_token_weight above 0."
            )
        if diffusion.next_token_weight and diffusion.context == "bidirectional":
            raise InputError(
                "A bidirectional context would show each token the next one. "
                "Set diffusion.next_token_weight=0, or diffusion.context=causal."
            )

    def unused_settings(self, settings: SampleConfig) -> set[str]:
        # Steps that keep part of x_t give broken text on the simplex, so they are not offered.
        is_diffusion_lms = settings.transition in ("ddpm", "ddim")
        return super().unused_settings(settings) | ({"transition"} if is_diffusion_lms else set())

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        check_block_size("block_size", settings.block_size, config.model.max_length)
        is_sparse, is_joint = settings.noise == "sparse", _projection(config, settings) == "joint"
        is_causal, refreshes = config.diffusion.context == "causal", settings.refresh_every > 1
        refuse_conflicts(
            {
                "fast is for a model with a bidirectional context, such as the published one. This "
                "one's context is cached exactly.": settings.fast and is_causal,
                "This model's context is cached exactly, so refresh_every needs a shortlist.": (
                    refreshes and is_causal and not settings.shortlist
                ),
                "A shortlist serves the steps between exact passes. Set refresh_every above 1.": (
                    settings.shortlist and not (refreshes or settings.fast)
                ),
                "This model has no joint projection. To add one, train a new run with it as "
                "model.init_from.": is_joint and not config.diffusion.joint_projection,
                "Set verify or next_token, not both.": settings.verify and settings.next_token,
                f"verify and next_token can't be used: {_WHY_NO_HEAD}": (
                    _uses_head(settings) and not config.diffusion.next_token_weight
                ),
                "The head is frozen, so it can't learn pairs. Set model.adapt_context=true.": (
                    _uses_head(settings) and config.data.prompt_column and config.model.freezes_head
                ),
                f"{settings.projection} is for diffusion, so it can't go with verify or "
                "next_token.": (
                    settings.projection in ("joint", "multi_hot") and _uses_head(settings)
                ),
                "multi_hot needs dense noise. Set noise to auto or dense.": (
                    settings.projection == "multi_hot" and is_sparse
                ),
                "A transition of your own needs dense noise. Set noise to auto or dense.": (
                    custom_transition(settings.transition) and is_sparse
                ),
            }
        )

    def check_request(self, model: Model, request: Request) -> Request:
        if _uses_head(request.settings) and model.config.model.freezes_head:
            _warn_of_sliding(model, request)
        guides = () if request.is_edit else request.guides  # an editor applies them by itself
        projection = _projection(model.config, request.settings, guides)
        if "tolerance" in request.changed and projection != "joint":
            raise InputError(
                f"tolerance is for the joint projection, and this one is {projection}."
            )
        settings = dataclasses.replace(request.settings, projection=projection)
        if settings.shortlist >= (size := model.tokenizer.vocab_size):
            raise InputError(f"shortlist must be less than the vocabulary's {size:,} tokens.")
        if settings.fast:
            given = request.named.keys() | changed_fields(settings).keys() & {*_OF_EXACT_PASSES}
            own = updated(settings, {"placement": model.config.sample.placement})
            quick = {k: x for k, x in fast_settings(own, size).items() if k not in given}
            if "refresh_every" in given and settings.refresh_every == 1:  # every step is exact
                quick.pop("shortlist", None)
            settings = updated(settings, quick)
            self.check_settings(model.config, dataclasses.replace(settings, fast=False))
        return super().check_request(model, dataclasses.replace(request, settings=settings))

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        return Denoiser(config, vocab_size, rngs)

    def is_trained(self, config: Config, name: str) -> bool:
        return super().is_trained(config, name) or name.startswith(("time_", "drafter."))

    def objective(self, config: Config, vocab_size: int) -> Objective:
        return SimplexObjective(config, vocab_size)

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        start = super().start(config, resumed)
        sample = start.sample
        if sample and not config.diffusion.next_token_weight:
            sample = dataclasses.replace(sample, verify=False, next_token=False)
        if sample and sample.projection in ("joint", "sampling"):  # whichever this model has
            sample = dataclasses.replace(sample, projection="auto")
        return start._replace(sample=sample)

    def adapt_weights(self, config: Config, theirs: Config, weights: Weights) -> Weights:
        scale, is_causal = theirs.diffusion.simplex_scale, theirs.model.family in self.other_bases
        if config.model.adapter_rank and not (is_causal or theirs.model.adapter_rank):
            raise InputError(
                f"Adapters are for a causal model, and {config.model.init_from} isn't one. "
                "Set model.adapter_rank=0."
            )
        for name in ("adapter_rank", "adapt_context") if theirs.model.adapter_rank else ():
            if (value := getattr(theirs.model, name)) and value != getattr(config.model, name):
                raise InputError(
                    f"To start from {config.model.init_from}, set model.{name}={value}."
                )
        if scale != config.diffusion.simplex_scale and not is_causal:
            raise InputError(
                f"To start from {config.model.init_from}, set diffusion.simplex_scale={scale}."
            )
        if theirs.model.family == self.name and theirs.diffusion.shift_labels != (
            config.diffusion.shift_labels
        ):
            log.warning("diffusion.shift_labels differs from the base's, so denoising starts anew.")
        if not config.model.adapter_rank:
            weights = {"simplex_table": weights["word_table"]} | weights  # only an SSD-LM has one
        if not config.diffusion.self_conditioning:
            weights = {name: x for name, x in weights.items() if not name.startswith("feedback_")}
        if not config.diffusion.joint_projection:
            lacked = "drafter.joint_" if config.diffusion.next_token_weight else "drafter."
            weights = {name: x for name, x in weights.items() if not name.startswith(lacked)}
        return weights

    def sampler(self, model: Model, settings: SampleConfig) -> Sampler:
        if _projection(model.config, settings) == "joint":
            return JointSampler.create(model.network, settings)
        kind = FastSampler if settings.refresh_every > 1 else SimplexSampler
        return kind.create(model.network, settings)

    def drafts(self, model: Model) -> Drafts:
        return DiffusionDrafts(model.network, model.network.pure_noise())

    def next_token_model(self, model: Model) -> NextTokenModel:
        if not model.config.diffusion.next_token_weight:
            raise InputError(f"Text can't be scored: {_WHY_NO_HEAD}")
        return model.network

    def process(self, model: Model) -> Process:
        return SimplexProcess(model.network, model.config.sample.placement)

    def describe(self, config: Config) -> CardText:
        diffusion = config.diffusion
        rows = {
            "Block": f"{diffusion.block_size} tokens, after a {diffusion.context} context",
            "Self-conditioning": "yes" if diffusion.self_conditioning else "no",
            "Next-token head": "yes" if diffusion.next_token_weight else "no",
            "Joint projection": "yes" if diffusion.joint_projection else "no",
        }
        title = "A simplex diffusion language model: SSD-LM (arXiv 2210.17432)"
        return CardText(title, ("diffusion", "ssd-lm"), rows)
