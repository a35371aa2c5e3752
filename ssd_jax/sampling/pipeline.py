"""The way from a checked request to samples, which is the same for every family."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ssd_jax import parallel
from ssd_jax.guidance.gradient import GradientCheck
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.protocols import (
    Context,
    Continuation,
    DraftingSampler,
    GenerationRequest,
    Model,
    Sample,
    Step,
)
from ssd_jax.sampling.batching import Pipeline, write_in_order
from ssd_jax.sampling.checks import write_until_passed
from ssd_jax.sampling.classifier_free import with_classifier_free_guidance
from ssd_jax.sampling.loop import sample_block
from ssd_jax.sampling.particles import write_with_particles
from ssd_jax.sampling.ranking import best_candidate
from ssd_jax.sampling.request import check_request
from ssd_jax.sampling.trajectory import Recorder, trajectory_of
from ssd_jax.sampling.watching import Watcher
from ssd_jax.utils.errors import InputError

_OF_TARGETS = ("words", "target", "control", "gaps")
_BATCHES_SORTED_TOGETHER = 16  # more would waste less on padding, and hold finished rows longer
_BATCHES_SEARCHED_TOGETHER = 4  # so that the rows still being written can fill a batch


def assemble(model: Model, request: GenerationRequest, watcher: Watcher | None = None) -> Pipeline:
    """Asks the family for its parts. What is wrong with a request is found here at the latest."""
    if (watcher or request.trajectory) and not parallel.is_alone():
        raise InputError("Denoising can be watched or recorded only in a single process.")
    network = with_matrices_as(model.network, model.config.model.dtype)
    model, family = dataclasses.replace(model, network=network), model.family
    sampler = family.sampler(model, request.settings)
    sampler = with_classifier_free_guidance(sampler, model, request.settings)
    guided = family.guidance(model, request, sampler)
    return Pipeline(
        model=model,
        request=request,
        codec=family.codec(model, request, sampler),
        sampler=sampler,
        guidance=tuple(guidance for guidance, _ in guided),
        guidance_states=tuple(state for _, state in guided),
        watcher=Recorder() if request.trajectory else watcher,
    )


def samples_of(pipeline: Pipeline, skip: int = 0) -> Iterator[Sample]:
    """Samples a batch at a time as the result is read, leaving out the first `skip` samples."""
    request = pipeline.request
    continuations = _candidates(pipeline, skip * request.best_of)
    while written := list(itertools.islice(continuations, request.best_of)):
        candidates = [pipeline.codec.decode(each) for each in written]
        best, trajectory = best_candidate(request, candidates), None
        if request.trajectory:
            trajectory = trajectory_of(written[best], pipeline.model.tokenizer)
        calls = sum(each.calls for each in written)
        yield dataclasses.replace(candidates[best], network_calls=calls, trajectory=trajectory)


def _candidates(pipeline: Pipeline, skip: int) -> Iterator[Continuation]:
    """Yields every sample's candidates in order, past `skip`."""
    request, rows = pipeline.request, pipeline.row_count
    sampler, guidance = parallel.replicate((pipeline.sampler, pipeline.guidance))
    gradients = GradientCheck(request.guides)
    pipeline = pipeline._replace(sampler=sampler, guidance=guidance, inspect=gradients.note)
    write, batches = write_in_order, _BATCHES_SORTED_TOGETHER
    if request.particles > 1 or request.attempts > 1:
        write = write_with_particles if request.particles > 1 else write_until_passed
        batches = _BATCHES_SEARCHED_TOGETHER

    per_prompt = request.num_samples * request.best_of
    total = len(request.prompts) * per_prompt
    window = math.ceil(rows * batches / request.particles) if rows > 1 else 1
    for start in range(skip, total, window):
        numbers = range(start, min(start + window, total))
        for each in write(pipeline, [Continuation(*divmod(n, per_prompt)) for n in numbers]):
            gradients.warn()
            yield each


def rehearse(model: Model, with_steps: bool) -> None:
    """Finds out whether a model can sample at its own settings, given only its weights' shapes.

    `with_steps` also traces a block, which takes a second and finds mistakes in a user's own code.
    """

    def trace(network: Any) -> None:
        traced = dataclasses.replace(model, network=network)
        pipeline = assemble(traced, check_request(traced))
        if with_steps and not isinstance(sampler := pipeline.sampler, DraftingSampler):
            one = jnp.ones(1, jnp.int32)
            context = Context(jnp.zeros((1, pipeline.codec.longest_context), jnp.int32), one)
            first = Step(one[0], jax.random.split(jax.random.key(0), 1), context, one)
            sample_block(sampler, sampler.prefill(context), first, one == 0)

    jax.eval_shape(trace, model.network)


def as_row(sample: Sample) -> dict[str, Any]:
    """A sample's fields in an output file."""
    left_out = "trajectory", *(_OF_TARGETS if sample.words is None else ())
    left_out += () if sample.is_response else ("is_response",)
    return {name: value for name, value in vars(sample).items() if name not in left_out}
