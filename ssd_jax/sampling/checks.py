"""Checks a steered sample once it is written, and draws it again if it falls short.

Gradients and constraints see one block at a time, through approximations. These checks read the
whole text: each guiding classifier for its label, and the next-token head for fluency.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from ssd_jax.families.token_losses import losses_after
from ssd_jax.protocols import Continuation, GenerationRequest, Model, NextTokenModel
from ssd_jax.sampling.batching import Pipeline, Row, write
from ssd_jax.utils.errors import InputError

MAX_ATTEMPTS = 100
_GUIDED_ATTEMPTS, _CONSTRAINED_ATTEMPTS = 8, 16  # an attempt with a gradient costs far more
_NUMBERS_PER_ATTEMPT = 2**24  # more than a request's samples, so no two attempts share their keys
_USUAL_SURPRISE = 4.0  # in nats beyond the entropy; the head's own samples seldom exceed it
# A text rambles past so many times its best peers' loss for each token, plus so many nats.
_RAMBLING_RATE, _RAMBLING_NATS = 1.25, 15.0


def next_token_head(model: Model) -> NextTokenModel | None:
    with contextlib.suppress(InputError):
        return model.family.next_token_model(model)
    return None


def can_check(model: Model, request: GenerationRequest) -> bool:
    has_label = any(guide.has_goal and guide.steers for guide in request.guides)
    is_steered = request.constraints.forces_words or any(x.steers for x in request.guides)
    return has_label or (is_steered and next_token_head(model) is not None)


def default_attempts(model: Model, request: GenerationRequest) -> int:
    """A guide with settings of its own is being studied, so its samples are left as they are."""
    is_tuned = any(guide.steers and not guide.is_automatic for guide in request.guides)
    if is_tuned or request.particles > 1 or not can_check(model, request):
        return 1
    return _GUIDED_ATTEMPTS if any(x.steers for x in request.guides) else _CONSTRAINED_ATTEMPTS


def disfluency(pipeline: Pipeline, written: Sequence[Continuation]) -> Float[np.ndarray, " texts"]:
    """The nats by which each text's tokens surprise the head more than usual; 0 without a head.

    Unlike a likelihood, this doesn't favour short texts or common phrases.
    """
    surprises = _token_losses(pipeline, written, less_entropy=True)
    return np.array([np.maximum(each - _USUAL_SURPRISE, 0).sum() for each in surprises])


def rambles(pipeline: Pipeline, written: Sequence[Continuation]) -> Bool[np.ndarray, " texts"]:
    """Marks the texts that are far less likely than their peers, for their length.

    Once a text has lost its way, no token of it surprises the head, so `disfluency` misses it.
    """
    losses = _token_losses(pipeline, written, less_entropy=False)
    totals, sizes = np.array([(each.sum(), max(len(each), 1)) for each in losses]).T
    return totals > _RAMBLING_RATE * np.percentile(totals / sizes, 5) * sizes + _RAMBLING_NATS


def _token_losses(
    pipeline: Pipeline, written: Sequence[Continuation], less_entropy: bool
) -> list[Float[np.ndarray, " _tokens"]]:
    """Under the next-token head. Without one, there are none."""
    model = pipeline.model
    if next_token_head(model) is None:
        return [np.zeros(0) for _ in written]
    end, contexts = model.tokenizer.end_id, [pipeline.codec.context(each) for each in written]
    texts = [[*each.tokens, *[end] * each.ended] for each in written]
    texts = [text[: text.index(end) + 1] if end in text else text for text in texts]
    return losses_after(model, contexts, texts, less_entropy)


def whole_texts(pipeline: Pipeline, written: Sequence[Continuation]) -> list[str]:
    return [each.whole for each in map(pipeline.codec.decode, written)]


def shortfalls(pipeline: Pipeline, written: Sequence[Continuation]) -> Float[np.ndarray, " texts"]:
    """How far each text is, in nats, from passing every check."""
    total = disfluency(pipeline, written)
    for guide in pipeline.request.guides:
        if (scorer := guide.text_scorer) and guide.has_goal and guide.steers:
            total += scorer.shortfalls(whole_texts(pipeline, written))
    return total


def write_until_passed(pipeline: Pipeline, wanted: list[Continuation]) -> Iterator[Continuation]:
    """Yields each sample's first attempt that passes, or else the one that falls least short."""
    best, least, calls = list(wanted), np.full(len(wanted), np.inf), np.zeros(len(wanted), int)
    for attempt in range(pipeline.request.attempts):
        if not len(pending := np.flatnonzero(least > 0)):
            break
        drawn = [
            Continuation(wanted[n].prompt, wanted[n].sample + attempt * _NUMBERS_PER_ATTEMPT)
            for n in pending
        ]
        write(pipeline, [Row.begin(pipeline, each) for each in drawn])
        for n, each, shortfall in zip(pending, drawn, shortfalls(pipeline, drawn), strict=True):
            calls[n] += each.calls
            if shortfall < least[n]:
                best[n], least[n] = each, shortfall
    return (dataclasses.replace(x, calls=int(n)) for x, n in zip(best, calls, strict=True))
