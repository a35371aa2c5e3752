"""Turns `generate`'s arguments into a decoder, guidance and searches. Only this module infers.

It goes by the arguments' values, so a setting at the model's own value changes nothing.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ssd_jax.config.rules import between, check_value, refuse_conflicts, updated
from ssd_jax.config.sections import OF_DIFFUSION, Config, SampleConfig
from ssd_jax.families.family import Family, Model, Request
from ssd_jax.guidance.draws import reads_draws
from ssd_jax.guidance.gradient import GradientCheck, tokens_per_gradient
from ssd_jax.guidance.guide import GuideSpec
from ssd_jax.guidance.lexical.constraints import LexicalConstraints
from ssd_jax.guidance.projection import GumbelProjection
from ssd_jax.guidance.rules import PaperRule
from ssd_jax.nn.few_positions import for_few_positions
from ssd_jax.nn.padding import bucket
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.sampling.batching import Writer
from ssd_jax.sampling.decoders.classifier_free import ClassifierFree
from ssd_jax.sampling.decoders.diffusion import Diffusion
from ssd_jax.sampling.decoders.draft_length import quickest_draft
from ssd_jax.sampling.decoders.next_token import NextToken, draft_length_of
from ssd_jax.sampling.infilling import Infiller
from ssd_jax.sampling.loop import Decoder
from ssd_jax.sampling.request import Prompt, SearchRequest, check_request
from ssd_jax.sampling.search.base import BestOf, Retry, Search
from ssd_jax.sampling.search.beam_writer import BeamWriter
from ssd_jax.sampling.search.beams import Beams
from ssd_jax.sampling.search.driver import Stage
from ssd_jax.sampling.search.particles import Particles
from ssd_jax.sampling.search.scores import Scorer
from ssd_jax.sampling.stopping import StoppingCodec
from ssd_jax.utils.errors import InputError, located

log = logging.getLogger(__name__)

_MAX_CANDIDATES = 10**7
_DEFAULT_PARTICLES = _DEFAULT_BEAMS = 16
_STOP_CHECK_TOKENS = 4  # each check is a return to the host
_GUIDED_ATTEMPTS, _CONSTRAINED_ATTEMPTS = 8, 16  # an attempt with a gradient costs far more
_SEED_STRIDE = 2_654_435_761  # so that nearby seeds share none of their prompts' seeds
_HEAD_MODES = "verify", "next_token"
_ONLY_FILLS = (
    "A masked LM can't write from nothing. Give it a text to edit, or a template whose gaps are "
    "whole words. It takes no other lexical constraint, no settings of steps, and of a guide's "
    "settings only its strength and its confidence."
)


class Plan(NamedTuple):
    model: Model
    request: Request
    writer: Writer
    scorer: Scorer
    stages: tuple[Stage, ...]  # each chooses among what the next one finds
    # If constraints differ by prompt, each prompt has its own plan, and the rest is the first's.
    of_prompt: Callable[[int], "Plan"] | None = None

    @property
    def candidates(self) -> int:
        """The rows that one attempt at a sample takes."""
        return math.prod(stage.size for stage in self.stages)


def make_plan(model: Model, prompts: Prompt | Sequence[Prompt] = "", **arguments: Any) -> Plan:
    """Takes `generate`'s arguments, and refuses whatever is wrong with them."""
    return plan_of(model, *check_request(model, prompts, **arguments))


def plan_of(model: Model, request: Request, asked: SearchRequest) -> Plan:
    if (constraints := request.constraints).differ_by_prompt and model.family.continues_text:
        of_prompt = functools.partial(_of_prompt, model, request, asked)
        distinct = {repr(constraints.of_prompt(n)): n for n in range(len(request.prompts))}
        for index in distinct.values():  # so that a bad one is refused before any is written
            with located(f"Prompt {index + 1}"):
                of_prompt(index)
        first = dataclasses.replace(request, constraints=constraints.of_prompt(0))
        return plan_of(model, first, asked)._replace(of_prompt=of_prompt)
    request = model.family.check_request(model, _with_decoder(model, request))
    if request.stop and (constraints.template is not None or request.targets):
        raise InputError("A template or a target is of the whole text, so it takes no stop string.")
    scorer = _scorer(model, request, asked)
    infiller = Infiller.of(model, request)
    if model.family.fills_only(model) and not (infiller or request.is_edit):
        raise InputError(_ONLY_FILLS)
    beams = _beams(model, request, asked)
    stages = _stages(model, request, asked, scorer, infiller is not None, beams > 1)
    request = _widened(request, stages) if asked.rewards else request
    if infiller and not any(stage.resample_every for stage in stages):
        free = dataclasses.replace(request, constraints=LexicalConstraints())
        writer = _writer(model, request, stages, free)._replace(write=infiller.write)
    elif beams > 1:
        writer = _writer(model, dataclasses.replace(request, batch_size=1), stages, request)
        search = asked.search if isinstance(asked.search, Beams) else Beams()
        writer = writer._replace(write=BeamWriter(model, request, search, beams).write)
    else:
        writer = _writer(model, request, stages, request)
    return Plan(model, request, writer, scorer._replace(codec=writer.codec), stages)


def _of_prompt(model: Model, request: Request, asked: SearchRequest, index: int) -> Plan:
    own = slice(index, index + 1)
    changes: Any = {
        "prompts": request.prompts[own],
        "constraints": request.constraints.of_prompt(index),
        "guides": [
            x if x.targets is None else dataclasses.replace(x, targets=x.targets[own])
            for x in request.guides
        ],
        "seed": (request.seed + _SEED_STRIDE * index) % 2**32,
        "warns_of_prompts": False,
    }
    return plan_of(model, dataclasses.replace(request, **changes), asked)


def check_settings(family: Family, config: Config, settings: SampleConfig) -> None:
    """Refuses the sampling settings that the family, or the way it was trained, rules out."""
    family.check_settings(config, settings)
    refuse_conflicts(
        {
            "cfg_scale needs a model that was trained with data.prompt_dropout above 0.": (
                settings.cfg_scale != 1 and not config.data.prompt_dropout
            ),
            "A model of pairs writes one response, so it needs stop_at_end=true.": (
                config.data.prompt_column and not settings.stop_at_end
            ),
        }
    )


# The decoder


def settings_with(
    own: SampleConfig, named: Mapping[str, Any], guides: Sequence[GuideSpec] = ()
) -> SampleConfig:
    """A model's own settings with the `named` ones. Its head gives way to what needs diffusion."""
    settings = updated(own, named)
    modes = [mode for mode in _HEAD_MODES if named.get(mode)]
    if modes or _of_diffusion(own, settings, guides) or any(x.is_for_blocks for x in guides):
        return updated(settings, {mode: mode in modes for mode in _HEAD_MODES})
    return settings


def _of_diffusion(
    own: SampleConfig, settings: SampleConfig, guides: Sequence[GuideSpec]
) -> list[str]:
    """What the request asks for that only diffusion can do."""
    asked = [name for name in OF_DIFFUSION if getattr(settings, name) != getattr(own, name)]
    asked += [settings.projection] * (settings.projection in ("joint", "multi_hot"))
    return asked + ["a guide's during and every"] * any(x.has_own_steps for x in guides)


def _with_decoder(model: Model, request: Request) -> Request:
    family, own, named = model.family, model.config.sample, request.named
    if unused := sorted(request.changed & family.unused_settings(request.settings)):
        listed = " or ".join(f"{name}={named[name]}" for name in unused)
        raise InputError(f"This model is {family.name}, and has no setting {listed}.")
    if "max_new_tokens" in request.changed and request.constraints.length is not None:
        raise InputError("Give length or max_new_tokens, not both.")
    settings = settings_with(own, named, request.guides)
    check_settings(family, model.config, settings)
    if _chooses_head(model, settings):
        mode = "verify" if settings.verify else "next_token"
        if asked := _of_diffusion(own, settings, request.guides):
            raise InputError(
                f"Only diffusion takes {' or '.join(asked)}. For diffusion, give --{mode} false "
                f"({mode}=False)."
            )
        if idle := sorted(named.keys() & {*OF_DIFFUSION}):
            log.warning(
                f"The next-token head writes this, since the model's own value of {idle[0]} "
                f"changes nothing. For diffusion, add --{mode} false ({mode}=False)."
            )
    if "draft_length" in request.changed and not settings.verify:
        if not settings.next_token:
            raise InputError("draft_length is for drafts. Add --verify true (verify=True).")
        log.warning("draft_length doesn't apply with next_token, which makes no drafts.")
    return dataclasses.replace(request, settings=settings)


def _chooses_head(model: Model, settings: SampleConfig) -> bool:
    return (settings.verify or settings.next_token) and "verify" in model.family.sample_settings


def _decoder(model: Model, settings: SampleConfig, pause: int | None, rows: int) -> Decoder:
    """`pause` is the tokens between resamplings, if there are any."""
    family, classifier_free = model.family, ClassifierFree()
    if settings.cfg_scale != 1 and family.continues_text:  # any other applies it by itself
        classifier_free = ClassifierFree(jnp.float32(settings.cfg_scale), model.tokenizer.start_id)
    own_rows = -(-rows // jax.device_count())
    if not _chooses_head(model, settings) and (sampler := family.sampler(model, settings)):
        quicker = for_few_positions(model.network, own_rows * sampler.block_size)
        if quicker is not model.network:
            sampler = (
                family.sampler(dataclasses.replace(model, network=quicker), settings) or sampler
            )
        return Diffusion(sampler, classifier_free, bool(pause and pause < sampler.block_size))

    verifies = settings.verify and _chooses_head(model, settings)
    length = (settings.draft_length or quickest_draft(model, own_rows)) if verifies else 0
    length = min(length, pause - 1) if pause else length  # no draft is accepted past a pause
    positions = own_rows * (2 * (length + 1) if length else 1)
    model = dataclasses.replace(model, network=for_few_positions(model.network, positions))
    drafts, projection = family.drafts(model) if length else None, GumbelProjection.create(settings)
    network, name = family.next_token_model(model), "verified" if verifies else "next_token"
    return NextToken(network, projection, drafts, length, classifier_free, name)


def _writer(model: Model, request: Request, stages: Sequence[Stage], of_loop: Request) -> Writer:
    """`of_loop` is the request less any template that is filled outside of the loop."""
    count, candidates = len(request.prompts), math.prod(stage.size for stage in stages)
    most = _MAX_CANDIDATES // max(count, 1) // candidates
    check_value("num_samples", request.num_samples, int, between(1, most))
    if any(x.targets is not None and x.targets.shape[:1] != (count,) for x in request.guides):
        raise InputError(f"A guide's targets need an entry for each of {count} prompts.")
    pause = stages[-1].resample_every if stages else None
    together = stages[-1].size if pause else 1
    groups = bucket(max(count * request.num_samples * candidates // together, 1))
    rows = min(groups, max(request.batch_size // together, 1)) * together

    network = with_matrices_as(model.network, model.config.model.dtype)
    model, family = dataclasses.replace(model, network=network), model.family
    decoder = _decoder(model, _paced(model, request, pause), pause, rows)
    guided = family.guidance(model, of_loop, decoder)
    period = max((tokens_per_gradient(x, decoder) for x in request.guides if x.steers), default=1)
    writer = Writer(
        codec=family.codec(model, request, decoder),
        decoder=decoder,
        guidance=tuple(guidance for guidance, _ in guided),
        guidance_states=tuple(state for _, state in guided),
        seed=request.seed,
        batch_size=rows,
        # Drafts let rows drift apart, and a classifier costs least when it runs for all at once.
        align_every=period if period > 1 and draft_length_of(decoder) else None,
        inspect=GradientCheck(request.guides),
    )
    return _stopping(model, request, writer) if request.stop else writer


def _stopping(model: Model, request: Request, writer: Writer) -> Writer:
    codec: Any = StoppingCodec(writer.codec, request.stop)
    if not model.family.continues_text:  # it writes all of a text at once, which can only be cut
        return writer._replace(codec=codec)
    # No draft is accepted past a pause, so there is room for two between checks.
    drafted = 2 * (draft_length_of(writer.decoder) + 1)
    every = max(_STOP_CHECK_TOKENS, drafted)
    return writer._replace(codec=codec, check=codec.check, check_every=every)


def _paced(model: Model, request: Request, pause: int | None) -> SampleConfig:
    """Between resamplings, the joint projection takes one step and settles `pause` tokens."""
    settings, size = request.settings, request.settings.block_size
    if request.is_joint and pause and pause < (size := size or model.config.diffusion.block_size):
        if "tolerance" in request.changed:
            raise InputError("With particles, resample_every takes the place of tolerance.")
        return updated(settings, {"steps": min(-(-size // pause), settings.steps), "tolerance": 0})
    return settings


# The searches


def _scorer(model: Model, request: Request, asked: SearchRequest) -> Scorer:
    guides = {f"guide_{n}": guide for n, guide in enumerate(request.guides, start=1)}
    is_steered = request.constraints.forces_words or any(x.steers for x in request.guides)
    return Scorer(
        codec=None,  # type: ignore[arg-type]
        model=model,
        rewards=asked.rewards,
        encoders={name: x.text_score for name, x in guides.items() if x.text_score},
        checked=[name for name, x in guides.items() if x.has_goal and x.steers],
        checks_fluency=is_steered and model.has_next_token_probabilities,
        max_surprise=(asked.search or Search()).max_surprise,
    )


def _beams(model: Model, request: Request, asked: SearchRequest) -> int:
    """The width of the search for required words, or 1 if there is no such search."""
    settings, constraints = request.settings, request.constraints
    if asked.beams is asked.search is None and not constraints.requires_words:
        return 1
    by_tokens = _chooses_head(model, settings) or not model.family.sampler(model, settings)
    obstacles = {
        "Beams search for a sentence that has required words. Give some.": (
            not constraints.requires_words
        ),
        "Beams need next-token decoding. If the model has a head, add --next_token true "
        "(next_token=True).": not by_tokens,
        "Beams follow the model's own likelihood, so they take no guide, particles, template, "
        "cfg_scale or stop_at_end=false.": (
            any(guide.steers for guide in request.guides)
            or (asked.particles or 1) > 1
            or (asked.rewards and (asked.best_of == 1 or asked.rank_by not in (None, "reward")))
            or constraints.template is not None
            or settings.cfg_scale != 1
            or not settings.stop_at_end
        ),
    }
    is_own = isinstance(asked.search, Beams)
    if asked.beams is None and not is_own:
        has_other = asked.attempts or asked.search or asked.rewards or asked.best_of > 1
        return 1 if has_other or any(obstacles.values()) else _DEFAULT_BEAMS
    if (beams := asked.beams or _DEFAULT_BEAMS) > 1:
        refuse_conflicts(obstacles)
    elif is_own:
        raise InputError("This search has nothing to choose from. Set beams to 2 or more.")
    return beams


def _stages(
    model: Model,
    request: Request,
    asked: SearchRequest,
    scorer: Scorer,
    infills: bool,
    has_beams: bool,
) -> tuple[Stage, ...]:
    rewards, best_of, rank_by, particles, resample_every, attempts, own, _ = asked
    settings, can_check = request.settings, bool(scorer.checked or scorer.checks_fluency)
    diffuses = "steps" in model.family.sample_settings and not _chooses_head(model, settings)
    has_fixed_order = request.is_joint or infills or settings.unmasking == "confidence"
    is_noisy = diffuses and not has_fixed_order  # and so random even if it is greedy
    is_greedy = not is_noisy and (settings.temperature == 0 or settings.projection == "greedy")
    goes_on = model.family.continues_text and not model.family.fills_only(model)

    given = "reward" if rewards else "classifier" if scorer.encoders else None
    ranking = rank_by or given or "mbr"
    if particles is None:
        particles = _DEFAULT_PARTICLES if rewards and (best_of == 1 or ranking != "reward") else 1
    if attempts is None:
        steering = [guide for guide in request.guides if guide.steers]
        attempts = _GUIDED_ATTEMPTS if steering else _CONSTRAINED_ATTEMPTS
        is_as_published = any(isinstance(guide.rule, PaperRule) for guide in steering)
        by_draws = (
            request.is_joint and reads_draws(steering) and not request.constraints.forces_words
        )
        chooses = by_draws or infills or has_beams  # among candidates, as it writes
        if is_as_published or is_greedy or chooses or particles > 1 or not can_check:
            attempts = 1
    refuse_conflicts(
        {
            "rank_by needs candidates to rank: set best_of to 2 or more.": rank_by and best_of == 1,
            "To rank by rewards, give some.": rank_by == "reward" and not rewards,
            "To rank by likelihood, the model must have next-token probabilities.": (
                rank_by == "likelihood" and not model.has_next_token_probabilities
            ),
            "To rank by a classifier, give one. A Guide of your own scores one block, and not a "
            "finished text, so give rank_by a function of a list of texts instead.": (
                rank_by == "classifier" and not scorer.encoders
            ),
            "Rewards choose among texts. Set particles or best_of to 2 or more.": (
                rewards and particles == 1 and (best_of == 1 or ranking != "reward")
            ),
            "Particles need something to choose by. Give rewards or a classifier. With a "
            "next-token head, a template, required words or a guide will also do.": (
                particles > 1 and not (given or can_check)
            ),
            "resample_every is for particles. Set particles to 2 or more.": (
                resample_every and particles == 1
            ),
            "This model writes all of a text at once, so it takes no resample_every.": (
                resample_every and not goes_on
            ),
            "Give attempts or particles, not both.": attempts > 1 and particles > 1,
            "attempts draws a steered sample again if it fails a check. That needs a classifier's "
            "guide, or a next-token head and any guide, template or required words.": (
                attempts > 1 and not can_check
            ),
            "The candidates would all be the same, since this decoding is greedy. "
            "Give a temperature above 0.": (is_greedy and max(best_of, particles, attempts) > 1),
        }
    )
    every = (resample_every or 1) if goes_on else None
    stages = {
        "best_of": Stage(BestOf(), ranking, size=best_of),
        "attempts": Stage(Retry(), given or "fluency", attempts=attempts),
        "particles": Stage(Particles(), given or "fluency", particles, resample_every=every),
    }
    for name, stage in stages.items():
        if isinstance(own, type(stage.search)):
            if stage.size == stage.attempts == 1:
                raise InputError(
                    f"This search has nothing to choose from. Set {name} to 2 or more."
                )
            stages[name] = stage._replace(search=own)
    return tuple(stage for stage in stages.values() if stage.size > 1 or stage.attempts > 1)


def _widened(request: Request, stages: Sequence[Stage]) -> Request:
    """Loosens the model's own min-p and top-p, which cut the rare tokens that a reward may need."""
    search, _, size, _, resample_every = stages[-1]
    is_users = request.changed & {"min_p", "top_p"}
    if is_users or not (isinstance(search, Particles) and resample_every):
        return request
    settings, factor = request.settings, size**search.widening
    wider = {"min_p": settings.min_p / factor, "top_p": 1 - (1 - settings.top_p) / factor}
    return dataclasses.replace(request, settings=updated(settings, wider))
