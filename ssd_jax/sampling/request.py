"""Checks the types and the ranges of `generate`'s arguments. It infers nothing."""

from collections.abc import Iterable, Mapping, Sequence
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
from ssd_jax.data.chat import EncodedPrompt, TemplatedChat
from ssd_jax.data.conversations import Chat, read_messages
from ssd_jax.data.text_files import check_length
from ssd_jax.data.tokenizer import check_unicode
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.guide import Guide, spec_of
from ssd_jax.guidance.lexical.constraints import LexicalConstraints, PerPrompt
from ssd_jax.guidance.rewards import Reward, as_reward
from ssd_jax.sampling.search.base import BestOf, Retry, Search
from ssd_jax.sampling.search.beams import Beams
from ssd_jax.sampling.search.particles import Particles
from ssd_jax.sampling.search.scores import Ranking
from ssd_jax.utils.errors import InputError, located

_MOST = {"best_of": 1000, "particles": 1000, "beams": 256, "attempts": 100, "resample_every": 2**16}
_MOST_STOPS, _LONGEST_STOP = 64, 1000
_RANKINGS = "classifier", "reward", "mbr", "likelihood"

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a list of messages


class SearchRequest(NamedTuple):
    """The arguments of `generate` that choose among candidates. None leaves one to the plan."""

    rewards: Sequence[Reward] = ()
    best_of: int = 1
    rank_by: Ranking | None = None
    particles: int | None = None
    resample_every: int | None = None
    attempts: int | None = None
    search: Search | None = None
    beams: int | None = None


def check_request(
    model: Model,
    prompts: Prompt | Sequence[Prompt],
    *,
    guides: Sequence[Guide] = (),
    targets: Any = None,
    control: str | Sequence[str] | None = None,
    classifiers: Sequence[Any] = (),
    num_samples: int = 1,
    seed: int = 0,
    batch_size: int = 16,
    trajectory: bool = False,
    stop: str | Sequence[str] | None = None,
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
    given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if given and all(isinstance(each, Mapping) for each in given):  # one conversation
        given = [given]
    texts = [prompt_text(model, each, f"Prompt {n}") for n, each in enumerate(given, start=1)]
    for name, value in constraints.items():
        if _is_per_prompt(name, value):
            constraints[name] = _per_prompt(name, value, len(texts))
            texts *= len(value) // max(len(texts), 1)
    if len({len(x) for x in constraints.values() if isinstance(x, PerPrompt)}) > 1:
        raise InputError("The constraints that differ by prompt must have as many entries each.")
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
        stop=_stops(stop),
    )
    return request, _checked(SearchRequest(**search))


def prompt_text(model: Model, prompt: Any, place: str = "The prompt") -> str:
    """Lays out messages. A model of pairs gets the plain layout, which its codec reads back."""
    if isinstance(prompt, list | tuple) and all(isinstance(each, Mapping) for each in prompt):
        messages = read_messages(map(dict, prompt), place)
        if not messages or messages[-1].role == "assistant":
            raise InputError(f"{place} must end in a message for the assistant to answer.")
        prompt = Chat.of(messages)
    if isinstance(prompt, Chat) and not model.responds:
        with located(place):
            return TemplatedChat.of(model.tokenizer, prompt.messages)
    if not isinstance(prompt, str):
        raise InputError(f"Each prompt must be a string or a list of messages, not {prompt!r:.80}.")
    return prompt if isinstance(prompt, EncodedPrompt) else str(prompt)


def _is_per_prompt(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return name == "template" or any(isinstance(each, list | tuple) for each in value)


def _per_prompt(name: str, values: Sequence[Any], prompts: int) -> PerPrompt:
    kind = {"template": "template", "length": "length"}.get(name, f"{name} list")
    if not values or prompts not in (0, 1, len(values)):
        raise InputError(
            f"There are {len(values)} {kind}s and {prompts} prompts. Give at least "
            f"one {kind}, and one prompt for all of them or one for each."
        )
    if name == "template":
        return PerPrompt(check_value("A template", each, str) for each in values)
    if not all(isinstance(each, list | tuple) for each in values):
        raise InputError(
            f"If {name} differs by prompt, each of its entries is a list. "
            'Alternatives are one string, as in "stand|stood".'
        )
    return PerPrompt(values)


def _stops(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    stops = [] if given is None else [check_value("A stop string", x, str) for x in listed]
    if len(stops) > _MOST_STOPS or not all(0 < len(x) <= _LONGEST_STOP for x in stops):
        raise InputError(
            f"There may be {_MOST_STOPS} stop strings, each of 1 to {_LONGEST_STOP:,} characters."
        )
    check_unicode("".join(stops))
    return tuple(stops)


def _checked(given: SearchRequest) -> SearchRequest:
    counts = {
        name: check_value(name, value, int, between(1, most))
        for name, most in _MOST.items()
        if (value := getattr(given, name)) is not None or name == "best_of"
    }
    if not isinstance(given.rewards, Sequence) or isinstance(given.rewards, str):
        raise InputError("rewards is a list of functions, each of which scores a list of texts.")
    if not (given.rank_by is None or callable(given.rank_by)):
        check_value("rank_by", given.rank_by, str, one_of(*_RANKINGS))
    if given.search is not None:
        if not isinstance(given.search, BestOf | Retry | Particles | Beams):
            raise InputError(
                "search is an instance of ssd_jax.extend.BestOf, Retry, Particles or Beams."
            )
        check_fields(given.search)
    return given._replace(rewards=list(map(as_reward, given.rewards)), **counts)
