"""From prompts and settings, as users give them, to finished samples."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ssd_jax import _config, parallel
from ssd_jax._config import check_value
from ssd_jax._errors import InputError
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.registry import FAMILIES
from ssd_jax.guidance.controls import Controls, build_constraint
from ssd_jax.guidance.guide import Guide
from ssd_jax.guidance.steering import Steering
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.sampling.batching import Continuation, Plan, continue_prompts
from ssd_jax.sampling.loop import NO_STOP
from ssd_jax.sampling.ranking import MAX_CANDIDATES, Ranking, choose_ranking
from ssd_jax.sampling.trajectory import Recorder, Trajectory
from ssd_jax.sampling.watching import Watcher

log = logging.getLogger(__name__)

_MAX_SAMPLES = 10**7


@dataclasses.dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation alone: `prompt + text` reads as one
    tokens: list[int]  # the continuation's ids, without the end token that stopped it
    ended: bool  # by itself, and not at `max_new_tokens`
    prompt_tokens_cut: int  # from the prompt's start, for want of room in the window
    network_calls: int  # denoising steps, or an autoregressive model's tokens, over all candidates
    trajectory: Trajectory | None = dataclasses.field(default=None, repr=False)  # if asked for

    def _row(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trajectory"}


class Order(NamedTuple):
    """The arguments of `LanguageModel.generate`, not yet checked."""

    settings: dict[str, Any]  # fields of `SampleConfig`; None for the model's own
    guides: Sequence[Guide] = ()
    controls: Controls = Controls()
    num_samples: int = 1
    best_of: int = 1
    rank_by: Ranking | None = None
    seed: int = 0
    batch_size: int = 16
    trajectory: bool = False
    watcher: Watcher | None = None
    skip: int = 0  # samples that an earlier job wrote


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return [tokenizer.start_id, *tokenizer.encode([prompt.strip()])[0]]


def stream_samples(
    network: Any,
    config: _config.Config,
    tokenizer: Tokenizer,
    prompts: str | Sequence[str],
    order: Order,
) -> Iterator[Sample]:
    """Checks everything now, and samples a batch at a time as the result is read."""
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for text in texts:
        check_value("Each prompt", text, str, _config.ANY)
    best_of = check_value("best_of", order.best_of, int, _config.between(1, MAX_CANDIDATES))
    most = _MAX_SAMPLES // max(len(texts), 1) // best_of
    num_samples = check_value("num_samples", order.num_samples, int, _config.between(1, most))
    given = {name: value for name, value in order.settings.items() if value is not None}
    settings = _config.updated(config.sample, given)
    if "max_new_tokens" in given and order.controls.length is not None:
        raise InputError("Give length or max_new_tokens, not both.")
    if order.rank_by is not None and best_of == 1:
        raise InputError("rank_by needs candidates to rank: set best_of to 2 or more.")
    family = FAMILIES[config.model.family]
    for name in given.keys() & family.unused_settings:
        raise InputError(f"This model is {config.model.family}, and has no setting {name}.")
    sampler = family.sampler(with_matrices_as(network, config.model.dtype), settings)
    size = sampler.block_size
    _config.check_block_size("block_size", size, config.model.max_length)

    guides = _pushing_guides(order.guides, len(texts))
    best = choose_ranking(order.rank_by, order.guides)
    constraint, new_tokens = build_constraint(order.controls, tokenizer, settings, size)
    pushes = tuple(guide._bind(tokenizer, size, sampler.steps) for guide in guides)
    if not sampler.caches_context:  # the context is then close to its size already
        pushes = tuple(push.replace(trims_context=False) for push in pushes)
    room = config.model.max_length - size
    contexts = [encode_prompt(tokenizer, text) for text in texts]
    _warn_of_losses(tokenizer, contexts, room)
    recorder = Recorder(tokenizer) if order.trajectory else None
    if (recorder or order.watcher) and not parallel.is_alone():
        raise InputError("Denoising can be watched or recorded only in a single process.")
    plan = Plan(
        sampler=sampler,
        steering=Steering(pushes, constraint),
        targets=[guide._targets for guide in guides],
        longest_context=room,
        max_new_tokens=new_tokens,
        stop_token=tokenizer.end_id if settings.stop_at_end else NO_STOP,
        seed=check_value("seed", order.seed, int, _config.SEED),
        watcher=recorder or order.watcher,
    )
    batch_size = check_value("batch_size", order.batch_size, int, _config.POSITIVE)
    per_prompt, skip = num_samples * best_of, order.skip * best_of
    continuations = continue_prompts(plan, contexts, per_prompt, batch_size, skip)

    def next_sample(prompt: str, context: list[int]) -> Sample:
        written = list(itertools.islice(continuations, best_of))
        calls = sum(each.calls for each in written)
        candidates = [_sample(tokenizer, prompt, context, room, each, calls) for each in written]
        if recorder:
            candidates = [
                dataclasses.replace(sample, trajectory=recorder.take(each.prompt, each.sample))
                for sample, each in zip(candidates, written, strict=True)
            ]
        return candidates[best(prompt, [each.text for each in candidates]) if best_of > 1 else 0]

    indices = (number // num_samples for number in range(order.skip, len(texts) * num_samples))
    return (next_sample(texts[index], contexts[index]) for index in indices)


def _pushing_guides(guides: Sequence[Guide], prompt_count: int) -> list[Guide]:
    if not isinstance(guides, Sequence) or not all(isinstance(each, Guide) for each in guides):
        raise InputError("guides is a list of classifier.guide(label) or ssd_jax.Guide(function).")
    for guide in guides:
        if guide._targets is not None and guide._targets.shape[:1] != (prompt_count,):
            raise InputError(f"A guide's targets need an entry for each of {prompt_count} prompts.")
    return [guide for guide in guides if guide._size]


def _sample(
    tokenizer: Tokenizer,
    prompt: str,
    context: list[int],
    room: int,
    written: Continuation,
    calls: int,
) -> Sample:
    documents: list[list[int]] = [[]]
    for token in written.tokens:
        if token in (tokenizer.start_id, tokenizer.end_id):
            documents.append([])
        else:
            documents[-1].append(token)
    # Decoded after the prompt, since some tokenizers space a token by what comes before it.
    before = tokenizer.decode(context[1:])
    whole = tokenizer.decode(context[1:] + documents[0])
    text = whole[len(os.path.commonprefix([before, whole])) :]
    # A line break, since a judge would read "</s>" as four tokens of text.
    text += "".join("\n" + tokenizer.decode(ids).removeprefix(" ") for ids in documents[1:] if ids)
    if not prompt or prompt[-1].isspace():
        text = text.removeprefix(" ")
    return Sample(prompt, text, written.tokens, written.ended, max(len(context) - room, 0), calls)


def _warn_of_losses(tokenizer: Tokenizer, contexts: list[list[int]], room: int) -> None:
    losses = {
        f"too long for the model's window, and cut to the last {room} tokens": (
            lambda context: len(context) > room
        ),
        "with words that the tokenizer doesn't know": (
            lambda context: tokenizer.unknown_id in context[1:]
        ),
    }
    for loss, suffers in losses.items():
        numbers = [number for number, ids in enumerate(contexts, start=1) if suffers(ids)]
        if numbers:
            shown = ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")
            log.warning("Prompts %s: number %s (%d in all).", loss, shown, len(numbers))
