"""The way from a checked request to samples, which is the same for every family."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ssd_jax import parallel
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.protocols import Context, DraftingSampler, GenerationRequest, Model, Sample, Step
from ssd_jax.sampling.batching import Pipeline, continue_prompts
from ssd_jax.sampling.loop import sample_block
from ssd_jax.sampling.ranking import best_candidate
from ssd_jax.sampling.request import check_request
from ssd_jax.sampling.trajectory import Recorder
from ssd_jax.sampling.watching import Watcher
from ssd_jax.utils.errors import InputError

_OF_TARGETS = ("words", "target", "control", "gaps")


def assemble(model: Model, request: GenerationRequest, watcher: Watcher | None = None) -> Pipeline:
    """Asks the family for its parts. What is wrong with a request is found here at the latest."""
    if (watcher or request.trajectory) and not parallel.is_alone():
        raise InputError("Denoising can be watched or recorded only in a single process.")
    network = with_matrices_as(model.network, model.config.model.dtype)
    model, family = dataclasses.replace(model, network=network), model.family
    sampler = family.sampler(model, request.settings)
    guided = family.guidance(model, request, sampler)
    return Pipeline(
        request=request,
        codec=family.codec(model, request, sampler),
        sampler=sampler,
        guidance=tuple(guidance for guidance, _ in guided),
        guidance_states=tuple(state for _, state in guided),
        watcher=Recorder(model.tokenizer) if request.trajectory else watcher,
    )


def samples_of(pipeline: Pipeline, skip: int = 0) -> Iterator[Sample]:
    """Samples a batch at a time as the result is read, leaving out the first `skip` samples."""
    request, watcher = pipeline.request, pipeline.watcher
    continuations = continue_prompts(pipeline, skip * request.best_of)
    while written := list(itertools.islice(continuations, request.best_of)):
        candidates = [pipeline.codec.decode(each) for each in written]
        best, trajectory = best_candidate(request, candidates), None
        if isinstance(watcher, Recorder):
            trajectory = [watcher.take(each.prompt, each.sample) for each in written][best]
        calls = sum(each.calls for each in written)
        yield dataclasses.replace(candidates[best], network_calls=calls, trajectory=trajectory)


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
    return {name: value for name, value in vars(sample).items() if name not in left_out}
