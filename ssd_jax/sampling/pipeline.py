"""The way from a plan to samples, which is the same for every family."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssd_jax import parallel
from ssd_jax.families.family import Model
from ssd_jax.protocols import Context, Continuation, Sample
from ssd_jax.sampling.decoders.next_token import draft_length_of
from ssd_jax.sampling.loop import Limits, Rows, decode
from ssd_jax.sampling.plan import Plan, make_plan
from ssd_jax.sampling.search.driver import find
from ssd_jax.sampling.search.scores import Scores
from ssd_jax.sampling.watching import Recorder, Watcher, trajectory_of
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_OF_TARGETS = ("words", "target", "control")
_BATCHES_SORTED_TOGETHER = 16  # more would waste less on padding, and hold finished rows longer
_SCORED_TOGETHER = 8  # about as many short texts as one pass of a classifier reads
_BATCHES_CHECKED_TOGETHER = 4  # so that the samples that are drawn again can fill a batch


def samples_of(plan: Plan, skip: int = 0, watcher: Watcher | None = None) -> Iterator[Sample]:
    """Samples a batch at a time as the result is read, leaving out the first `skip` samples."""
    request, scorer, writer = plan.request, plan.scorer, plan.writer
    if plan.of_prompt:
        first, done = divmod(skip, request.num_samples)
        for index in range(first, len(request.prompts)):
            yield from samples_of(plan.of_prompt(index), done * (index == first), watcher)
        return
    watcher = Recorder() if request.trajectory else watcher
    if watcher and not parallel.is_alone():
        raise InputError("Denoising can be watched or recorded only in a single process.")
    decoder, guidance = parallel.replicate((writer.decoder, writer.guidance))
    writer = writer._replace(decoder=decoder, guidance=guidance, watcher=watcher)

    is_scored = plan.stages or scorer.encoders or scorer.checks_fluency
    batches = _BATCHES_CHECKED_TOGETHER if is_scored else _BATCHES_SORTED_TOGETHER
    window = (
        math.ceil(writer.batch_size * batches / plan.candidates) if request.batch_size > 1 else 1
    )
    total = len(request.prompts) * request.num_samples
    for start in range(skip, total, window):
        numbers = range(start, min(start + window, total))
        wanted = [Continuation(*divmod(n, request.num_samples)) for n in numbers]
        found = iter(find(writer, scorer, plan.stages, wanted))
        while texts := list(itertools.islice(found, _SCORED_TOGETHER if is_scored else 1)):
            passed: Any = Scores(scorer, "reward", texts).passed if is_scored else [None]
            yield from (_sample(plan, *each) for each in zip(texts, passed, strict=True))


def _sample(plan: Plan, text: Continuation, passed: bool | None) -> Sample:
    info = {"decoder": plan.writer.decoder.name, "attempts": text.attempts, "passed": passed}
    if info["decoder"] == "verified":
        info["draft_length"] = draft_length_of(plan.writer.decoder)
    trajectory = trajectory_of(text, plan.model.tokenizer) if plan.request.trajectory else None
    sample = plan.writer.codec.decode(text)
    if -np.inf in text.scores.values():
        log.warning(
            f"Every candidate was ruled out by a score of -inf, and so is this sample: "
            f"{sample.whole!r:.200}. Raise particles or best_of, or leave it out."
        )
    return dataclasses.replace(sample, trajectory=trajectory, info=info | {"scores": text.scores})


def with_misses_counted(samples: Iterable[Sample]) -> Iterator[Sample]:
    """After the last sample, it logs the number that didn't pass."""
    count = missed = 0
    for count, sample in enumerate(samples, start=1):  # noqa: B007
        missed += sample.info["passed"] is False
        yield sample
    if missed:
        log.warning(f"{missed:,} of {count:,} samples missed a label, a check or a reward.")


def check_can_sample(model: Model, traces: bool) -> None:
    """Finds out whether a model can sample at its own settings, given only its weights' shapes.

    `traces` also traces the loop, which takes a second and finds mistakes in a user's own code.
    """

    def trace(network: Any) -> None:
        codec, decoder, *_ = make_plan(dataclasses.replace(model, network=network)).writer
        if traces:
            one = jnp.ones(1, jnp.int32)
            context = Context(jnp.zeros((1, codec.longest_context), jnp.int32), one)
            start = Rows.after(context, decoder.block_size), decoder.begin(context), ()
            decode(decoder, (), Limits(np.uint32(0), 1, one, np.array([0, 1])), start)

    jax.eval_shape(trace, model.network)


def as_row(sample: Sample) -> dict[str, Any]:
    """A sample's fields in an output file."""
    left_out = "trajectory", *(_OF_TARGETS if sample.words is None else ())
    left_out += ("gaps",) if sample.words is sample.gaps is None else ()
    left_out += () if sample.is_response else ("is_response",)
    return {name: value for name, value in vars(sample).items() if name not in left_out}
