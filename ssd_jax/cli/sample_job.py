"""Carries out the sampling command: it prints samples, converses, or writes a resumable file."""

import argparse
import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from ssd_jax import parallel
from ssd_jax.cli import steering_flags
from ssd_jax.cli.output import Output
from ssd_jax.cli.watch import Screen
from ssd_jax.data.split import Fingerprint
from ssd_jax.data.text_files import Record
from ssd_jax.families.family import Model
from ssd_jax.protocols import Sample
from ssd_jax.sampling.editing import EditPlan, edits_of, plan_edit
from ssd_jax.sampling.fingerprints import fingerprints, weights_fingerprint
from ssd_jax.sampling.pipeline import as_row, samples_of, with_misses_counted
from ssd_jax.sampling.plan import Plan, make_plan
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.progress import progress_bar
from ssd_jax.utils.text import printable

log = logging.getLogger("ssd_jax")

_DECODERS = {
    "diffusion": "diffusion",
    "verified": "verified (the next-token head's text, with drafts where they save time)",
    "next_token": "next_token (one token for each network call)",
}
# The model and the prompts count by their content, and the rest change no row's text.
_NOT_OF_THE_JOB = (
    *("model", "prompt", "prompts", "edits", "targets", "format", "quoting", "prompt_column"),
    *("output", "overwrite", "batch_size", "watch"),
    *("distributed", "coordinator", "num_processes", "process_id"),
)


class Job(NamedTuple):
    plan: Plan
    amount: float | None = None  # set if the prompts are texts to edit

    @classmethod
    def of(cls, model: Model, args: argparse.Namespace, prompts: list[str], **given: Any) -> Self:
        if args.edit or args.edits:
            return cls(*plan_edit(model, prompts, args.amount, **given))
        # Only one sample at a time can be watched.
        return cls(make_plan(model, prompts, **given | ({"batch_size": 1} if args.watch else {})))

    def samples(self, watch: bool, skip: int = 0) -> Iterator[Sample]:
        """With `watch`, it draws each step in the terminal."""
        if self.amount is not None:
            yield from edits_of(EditPlan(self.plan, self.amount), skip)
            return
        plan, done = self.plan, skip

        def text_before(prompt: int) -> str:  # a prompt that has its own plan is the first of that
            own = done // plan.request.num_samples if plan.of_prompt else prompt
            return plan.writer.codec.text_before(own)

        screen = Screen(plan.model.tokenizer, text_before)
        try:
            for sample in samples_of(plan, skip, screen if watch else None):
                screen.clear()
                done += 1
                yield sample
        finally:
            screen.clear()


def reported(samples: Iterator[Sample], announces: bool = True) -> Iterator[Sample]:
    """Logs the decoder before the first sample, and the number that missed after the last."""
    for number, sample in enumerate(with_misses_counted(samples)):
        if announces and not number:
            log.info(f"Decoder: {_DECODERS[sample.info['decoder']]}.")
        yield sample


def show(sample: Sample) -> None:
    print(printable(sample.whole), flush=True)


def print_all(job: Job, watch: bool, prints: bool) -> None:
    request = job.plan.request
    with progress_bar(prints and not watch) as bar:
        task = bar.add_task("", total=len(request.prompts) * request.num_samples)
        for sample in reported(job.samples(watch)):
            bar.advance(task)
            if prints:
                bar.stop()  # or it would be drawn over the text
                show(sample)
                bar.start()


def converse(job_for: Callable[..., Job], watch: bool) -> None:
    """Continues each line of standard input. A bad prompt doesn't end the conversation."""
    plan = job_for([]).plan  # checks the flags before any typing
    log.info(f"Decoder: {_DECODERS[plan.writer.decoder.name]}.")
    if is_typed := sys.stdin.isatty():
        print("Type a prompt, or nothing for none. Ctrl-D ends.", file=sys.stderr)
    for turn in itertools.count():
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        try:  # the seed changes, so that a repeated prompt gives new text
            job = job_for([line.rstrip("\r\n")], seed=(plan.request.seed + turn) % 2**32)
            for sample in reported(job.samples(watch), announces=False):
                show(sample)
        except InputError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)


def write(output: Output | None, args: argparse.Namespace, job: Job, records: list[Record]) -> None:
    """Writes the rows that the file lacks. `output` is None in all the processes but one."""
    with contextlib.ExitStack() as held:
        with parallel.failing_together():
            done = held.enter_context(output.claimed(_record(args, job, records))) if output else 0
        done = parallel.from_each_process(done)[0]
        bar = held.enter_context(progress_bar(bool(output) and not args.watch))
        task = bar.add_task("", total=len(records) * args.num_samples, completed=done)
        for number, sample in enumerate(reported(job.samples(args.watch, done)), start=done):
            if output:
                record = records[number // args.num_samples]
                original = {} if job.amount is None else {"original": record.text}
                output.write(_row(as_row(sample) | original, record.other_fields))
            bar.advance(task)


def _record(args: argparse.Namespace, job: Job, records: list[Record]) -> dict[str, Any]:
    """All that decides the rows."""
    return {
        "model": weights_fingerprint(job.plan),
        "list of prompts": str(Fingerprint(repr((x.text, x.other_fields)) for x in records)),
        **{f"--{name}": x for name, x in vars(args).items() if name not in _NOT_OF_THE_JOB},
        **fingerprints(job.plan),
        "amount of editing": job.amount,
        "file of a rule or a search": steering_flags.file_checksums(args),
    }


def _row(row: dict[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
    """A sample's fields, then its input row's. A name that is taken gets input_ before it."""
    for name, value in carried.items():
        key = name
        while key in row or (key != name and key in carried):
            key = f"input_{key}"
        row[key] = value
    return row
