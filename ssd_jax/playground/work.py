"""Carries out one request's calls, in a thread that the page can follow and stop."""

import collections
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.playground.catalog import Catalog
from ssd_jax.playground.form import Call
from ssd_jax.protocols import Continuation, Frame
from ssd_jax.sampling.decoders.next_token import draft_length_of
from ssd_jax.sampling.editing import edits_of, plan_edit
from ssd_jax.sampling.pipeline import samples_of
from ssd_jax.sampling.plan import Plan, make_plan
from ssd_jax.sampling.watching import trajectory_of

_STEPS_KEPT = 48  # a quick model gets ahead of the page, which then skips the oldest steps
_TOKENS_BETWEEN_PAUSES = 8


class Stopped(Exception):
    pass


class Step(NamedTuple):
    frame: Frame
    before: str
    pieces: list[tuple[str, bool]]  # each token, and whether the step left it unchanged


class Result(NamedTuple):
    call: Call
    sample: ssd_jax.Sample
    seconds: float
    trajectory: ssd_jax.Trajectory | None


class Work:
    def __init__(self, catalog: Catalog, calls: Sequence[Call]) -> None:
        self._catalog, self._calls = catalog, calls
        self.stage = "Waiting for the last job to stop"
        self.steps: collections.deque[Step] = collections.deque(maxlen=_STEPS_KEPT)
        self.warnings: list[str] = []
        self.is_stopped = False

    def check(self) -> None:
        if self.is_stopped:
            raise Stopped

    def run(self) -> list[Result]:
        logger, handler = logging.getLogger("ssd_jax"), _Warnings(self.warnings.append)
        logger.addHandler(handler)
        try:
            return [self._result(call) for call in self._calls]
        finally:
            logger.removeHandler(handler)

    def _result(self, call: Call) -> Result:
        self.check()
        given = dict(call.flags)
        model = model_of(self._catalog.model(given.pop("model")))
        if "classifier" in given:
            self.stage = "Opening the classifier"
            classifier = self._catalog.classifier(given.pop("classifier"))
            given["guides"] = [classifier.guide(given.pop("label", None))]
        if "targets" in given:  # in a list it is never taken for a file's name
            given["targets"] = [given["targets"]]
        self.stage, start = "Starting. A new model or setting must be compiled", time.monotonic()
        if "edit" in given:
            edit = plan_edit(model, given.pop("edit"), **given)
            (sample,) = edits_of(edit._replace(plan=self._counting_reads(edit.plan)))
            return Result(call, sample, time.monotonic() - start, None)
        plan = _pausing(make_plan(model, given.pop("prompt", ""), **given))
        (sample,) = samples_of(plan, watcher=(watcher := _Watcher(self, plan)))
        seconds, trajectory = time.monotonic() - start, None
        # Of several attempts, the last one that was watched need not be the one that was kept.
        if sample.info["decoder"] == "diffusion" and sample.info["attempts"] == 1:
            trajectory = trajectory_of(Continuation(0, 0, frames=watcher.frames), model.tokenizer)
        return Result(call, sample, seconds, trajectory)

    def _counting_reads(self, plan: Plan) -> Plan:
        """An edit has no steps to watch, so it reports and stops when its classifier reads."""
        (guide,), count = plan.request.guides, 0
        score: Any = guide.text_score

        def read(texts: Sequence[str]) -> Any:
            nonlocal count
            self.check()
            count += len(texts)
            self.stage = f"Editing. Candidates so far: {count:,}"
            return score(texts)

        guide = dataclasses.replace(guide, text_score=dataclasses.replace(score, function=read))
        return plan._replace(request=dataclasses.replace(plan.request, guides=[guide]))


def _pausing(plan: Plan) -> Plan:
    """A compiled loop can't be interrupted, so this makes it return to the host now and then."""
    if draft_length_of(plan.writer.decoder):  # a pause would cut a draft, and add a call
        return plan
    every = plan.writer.align_every or _TOKENS_BETWEEN_PAUSES
    return plan._replace(writer=plan.writer._replace(align_every=every))


class _Watcher:
    def __init__(self, work: Work, plan: Plan) -> None:
        self._work, self._tokenizer = work, plan.model.tokenizer
        self._prompt = plan.writer.codec.text_before(0)
        self.frames: list[Frame] = []

    def begin(self, continuations: Sequence[Continuation]) -> None:
        self._work.check()
        self._written, self._last = list(continuations[0].tokens), Frame(0, 0, 0, 0, [])

    def __call__(self, frame: Frame) -> None:
        last, self._last = self._last, frame
        if last.block != frame.block:
            self._written += last.tokens
        pieces = [
            (self._tokenizer.piece(token), frame.step > 0 and last.tokens[n : n + 1] == [token])
            for n, token in enumerate(frame.tokens)
        ]
        before = self._prompt + self._tokenizer.decode(self._written)
        self.frames.append(frame)
        self._work.steps.append(Step(frame, before, pieces))
        self._work.stage = "Writing"


class _Warnings(logging.Handler):
    """Keeps the warnings of this thread alone, since a notebook may be sampling in another."""

    def __init__(self, keep: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._keep, self._thread = keep, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self._keep(record.getMessage())
