"""Checks the arguments of one call, from Python or from a command, into a `GenerationRequest`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ssd_jax.config.rules import (
    POSITIVE,
    between,
    check_name,
    check_value,
    refuse_conflicts,
    updated,
)
from ssd_jax.config.sections import SAMPLE_SETTINGS, SEED, Config, SampleConfig
from ssd_jax.data.target_files import as_targets
from ssd_jax.data.targets import check_controls
from ssd_jax.data.text_files import check_length
from ssd_jax.guidance.guide import Guide, spec_of
from ssd_jax.guidance.lexical import LexicalConstraints
from ssd_jax.guidance.rewards import Reward, as_reward
from ssd_jax.protocols import Family, GenerationRequest, Model
from ssd_jax.sampling.checks import MAX_ATTEMPTS, can_check, default_attempts
from ssd_jax.sampling.particles import (
    DEFAULT_PARTICLES,
    MAX_PARTICLES,
    with_wider_choice,
    without_idle_drafts,
)
from ssd_jax.sampling.ranking import MAX_CANDIDATES, Ranking, check_ranking
from ssd_jax.utils.errors import InputError

_MAX_SAMPLES = 10**7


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


def check_request(
    model: Model,
    prompts: str | Sequence[str] = "",
    *,
    guides: Sequence[Guide] = (),
    targets: Any = None,
    control: str | Sequence[str] | None = None,
    classifiers: Sequence[Any] = (),
    num_samples: int = 1,
    best_of: int = 1,
    rank_by: Ranking | None = None,
    seed: int = 0,
    batch_size: int = 16,
    trajectory: bool = False,
    rewards: Sequence[Reward | Guide] = (),
    particles: int | None = None,
    resample_every: int | None = None,
    attempts: int | None = None,
    **others: Any,
) -> GenerationRequest:
    """Takes `generate`'s arguments. `others` are its lexical constraints and sampling settings."""
    family = model.family
    lexical = {name: others.pop(name) for name in LexicalConstraints._fields if name in others}
    constraints = LexicalConstraints(**lexical)
    for name in others:
        check_name(name, SAMPLE_SETTINGS, "")
    chosen = {name: value for name, value in others.items() if value is not None}
    settings = updated(model.config.sample, chosen)
    if unused := sorted(chosen.keys() & family.unused_settings(settings)):
        listed = " or ".join(f"{name}={chosen[name]}" for name in unused)
        raise InputError(f"This model is {family.name}, and has no setting {listed}.")
    if "max_new_tokens" in chosen and constraints.length is not None:
        raise InputError("Give length or max_new_tokens, not both.")

    controls = check_controls(control)
    fills_template = controls == ("infill",) and constraints.template is not None
    if controls and targets is None and not fills_template:
        raise InputError("control picks parts of targets, so it needs some (--targets).")
    if not isinstance(guides, Sequence) or not all(isinstance(each, Guide) for each in guides):
        raise InputError("guides is a list of classifier.guide(label) or ssd_jax.Guide(function).")
    if not isinstance(rewards, Sequence) or isinstance(rewards, str):
        raise InputError("rewards is a list of functions, each of which scores a list of texts.")
    specs = [spec_of(guide) for guide in guides]
    settings = family.resolve_settings(settings, chosen, specs)
    check_settings(family, model.config, settings)
    texts = [prompts] if isinstance(prompts, str) else prompts
    texts = [check_value("Each prompt", text, str) for text in texts]
    check_length("The list of prompts", max(map(len, texts), default=0))
    best_of = check_value("best_of", best_of, int, between(1, MAX_CANDIDATES))
    request = GenerationRequest(
        prompts=texts,
        settings=settings,
        chosen=frozenset(chosen),
        guides=specs,
        constraints=constraints,
        targets=[] if targets is None else as_targets(targets, controls),
        classifiers=classifiers,
        num_samples=check_value("num_samples", num_samples, int, POSITIVE),
        best_of=best_of,
        rank_by=check_ranking(rank_by, best_of, specs, bool(rewards)),
        seed=check_value("seed", seed, int, SEED),
        batch_size=check_value("batch_size", batch_size, int, POSITIVE),
        trajectory=trajectory,
        rewards=[as_reward(each) for each in rewards],
    )
    request = family.check_request(model, request)
    if best_of > 1 and _is_deterministic(model, request):
        raise InputError(
            "best_of's candidates would all be the same, since this decoding is greedy."
        )
    request = _with_particles(model, request, particles, resample_every)
    request = _with_attempts(model, request, attempts)

    count = len(request.prompts)  # a family may have made a prompt of each target
    most = _MAX_SAMPLES // max(count, 1) // best_of // request.particles
    check_value("num_samples", num_samples, int, between(1, most))
    if any(each.targets is not None and each.targets.shape[:1] != (count,) for each in specs):
        raise InputError(f"A guide's targets need an entry for each of {count} prompts.")
    return request


def _is_deterministic(model: Model, request: GenerationRequest) -> bool:
    """Whether it writes the likeliest token each time. Greedy diffusion still has its noise."""
    settings = request.settings
    has_steps = "steps" not in model.family.unused_settings(settings)
    diffuses = has_steps and not (settings.verify or settings.next_token)
    return not diffuses and (settings.temperature == 0 or settings.projection == "greedy")


def _with_particles(
    model: Model, request: GenerationRequest, particles: int | None, resample_every: int | None
) -> GenerationRequest:
    if particles is None:
        particles = DEFAULT_PARTICLES if request.rewards and request.rank_by != "reward" else 1
    particles = check_value("particles", particles, int, between(1, MAX_PARTICLES))
    if resample_every is not None:
        resample_every = check_value("resample_every", resample_every, int, POSITIVE)
    has_reward = request.rewards or any(guide.text_scorer for guide in request.guides)
    refuse_conflicts(
        {
            "Rewards choose among texts. Set particles or best_of to 2 or more.": (
                request.rewards and particles == 1 and request.rank_by != "reward"
            ),
            "Particles need something to choose by. Give rewards or a classifier. With a "
            "next-token head, a template, required words or a guide will also do.": (
                particles > 1 and not (has_reward or can_check(model, request))
            ),
            "resample_every is for particles. Set particles to 2 or more.": (
                resample_every and particles == 1
            ),
            f"A model of the family {model.family.name} writes all of a text at once, so it takes "
            "no resample_every.": resample_every and not model.family.continues_text,
            "Particles would all be the same, since this decoding is greedy.": (
                particles > 1 and _is_deterministic(model, request)
            ),
        }
    )
    request = dataclasses.replace(request, particles=particles, resample_every=resample_every)
    if request.rewards and model.family.continues_text:
        request = with_wider_choice(request)
    return without_idle_drafts(request)


def _with_attempts(
    model: Model, request: GenerationRequest, attempts: int | None
) -> GenerationRequest:
    if attempts is None:
        attempts = 1 if _is_deterministic(model, request) else default_attempts(model, request)
    attempts = check_value("attempts", attempts, int, between(1, MAX_ATTEMPTS))
    refuse_conflicts(
        {
            "Give attempts or particles, not both.": attempts > 1 and request.particles > 1,
            "Attempts would all be the same, since this decoding is greedy.": (
                attempts > 1 and _is_deterministic(model, request)
            ),
            "attempts draws a steered sample again if it fails a check. That needs a classifier's "
            "guide, or a next-token head and any guide, template or required words.": (
                attempts > 1 and not can_check(model, request)
            ),
        }
    )
    return dataclasses.replace(request, attempts=attempts)
