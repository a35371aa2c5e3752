"""Checks the types and the ranges of `generate`'s arguments. It infers nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ssd_jax.config.rules import (
    POSITIVE,
    between,
    check_fields,
    check_name,
    check_value,
    one_of,
    updated,
)
from ssd_jax.config.sections import SAMPLE_SETTINGS, SEED
from ssd_jax.data.text_files import check_length
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.guide import Guide, spec_of
from ssd_jax.guidance.lexical.constraints import LexicalConstraints
from ssd_jax.guidance.rewards import Reward, as_reward
from ssd_jax.sampling.search.base import BestOf, Retry, Search
from ssd_jax.sampling.search.particles import Particles
from ssd_jax.sampling.search.scores import Ranking
from ssd_jax.utils.errors import InputError

_MOST = {"best_of": 1000, "particles": 1000, "attempts": 100, "resample_every": 2**16}


class SearchRequest(NamedTuple):
    """The arguments of `generate` that choose among candidates. None leaves one to the plan."""

    rewards: Sequence[Reward] = ()
    best_of: int = 1
    rank_by: Ranking | None = None
    particles: int | None = None
    resample_every: int | None = None
    attempts: int | None = None
    search: Search | None = None


def check_request(
    model: Model,
    prompts: str | Sequence[str],
    *,
    guides: Sequence[Guide] = (),
    targets: Any = None,
    control: str | Sequence[str] | None = None,
    classifiers: Sequence[Any] = (),
    num_samples: int = 1,
    seed: int = 0,
    batch_size: int = 16,
    trajectory: bool = False,
    **others: Any,
) -> tuple[Request, SearchRequest]:
    """`others` are the lexical constraints, the arguments of a search, and sampling settings."""
    constraints, search = (
        {name: others.pop(name) for name in kind._fields if name in others}
        for kind in (LexicalConstraints, SearchRequest)
    )
    for name in others:
        check_name(name, SAMPLE_SETTINGS, "")
    named = {name: value for name, value in others.items() if value is not None}
    settings = updated(model.config.sample, named)
    if not isinstance(guides, Sequence) or not all(isinstance(each, Guide) for each in guides):
        raise InputError("guides is a list of classifier.guide(label) or ssd_jax.Guide(function).")
    texts = [prompts] if isinstance(prompts, str) else prompts
    texts = [check_value("Each prompt", text, str) for text in texts]
    if isinstance(templates := constraints.get("template"), list | tuple):
        if not templates or len(texts) not in (0, 1, len(templates)):
            raise InputError(
                f"There are {len(templates)} templates and {len(texts)} prompts. Give at least "
                "one template, and one prompt for all of them or one for each."
            )
        constraints["template"] = [check_value("A template", each, str) for each in templates]
        texts *= len(templates) // max(len(texts), 1)
    check_length("The list of prompts", max(map(len, texts), default=0))
    request = Request(
        prompts=texts,
        settings=settings,
        named=named,
        changed={x for x in named if getattr(settings, x) != getattr(model.config.sample, x)},
        guides=[spec_of(guide) for guide in guides],
        constraints=LexicalConstraints(**constraints),
        targets=targets,
        control=control,
        classifiers=classifiers,
        num_samples=check_value("num_samples", num_samples, int, POSITIVE),
        seed=check_value("seed", seed, int, SEED),
        batch_size=check_value("batch_size", batch_size, int, POSITIVE),
        trajectory=trajectory,
    )
    return request, _checked(SearchRequest(**search))


def _checked(given: SearchRequest) -> SearchRequest:
    counts = {
        name: check_value(name, value, int, between(1, most))
        for name, most in _MOST.items()
        if (value := getattr(given, name)) is not None or name == "best_of"
    }
    if not isinstance(given.rewards, Sequence) or isinstance(given.rewards, str):
        raise InputError("rewards is a list of functions, each of which scores a list of texts.")
    if not (given.rank_by is None or callable(given.rank_by)):
        check_value("rank_by", given.rank_by, str, one_of("classifier", "reward", "mbr"))
    if given.search is not None:
        if not isinstance(given.search, BestOf | Retry | Particles):
            raise InputError("search is an instance of ssd_jax.extend.BestOf, Retry or Particles.")
        check_fields(given.search)
    return given._replace(rewards=list(map(as_reward, given.rewards)), **counts)
