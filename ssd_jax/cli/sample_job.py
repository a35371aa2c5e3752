"""Carries out the sampling command: it prints samples, converses, or writes a resumable file."""

import argparse
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ssd_jax import parallel
from ssd_jax.cli.output import CLASSIFIERS, Output
from ssd_jax.cli.watch import Screen
from ssd_jax.data.split import Fingerprint
from ssd_jax.data.text_files import Record
from ssd_jax.nn.weights import weights_of
from ssd_jax.protocols import GenerationRequest, Model, Sample
from ssd_jax.sampling import fingerprints
from ssd_jax.sampling.editing import edits_of
from ssd_jax.sampling.pipeline import as_row, assemble, samples_of
from ssd_jax.storage.stored import checksum
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.progress import progress_bar
from ssd_jax.utils.text import printable

# The model and the prompts count by their content, and the rest change no row.
_NOT_OF_THE_JOB = (
    *("model", "prompt", "prompts", "edits", "targets", "format", "quoting", "prompt_column"),
    *("output", "overwrite", "batch_size", "watch"),
    *("distributed", "coordinator", "num_processes", "process_id"),
)


def samples(
    model: Model, request: GenerationRequest, watch: bool, skip: int = 0
) -> Iterator[Sample]:
    """With `watch`, it takes one sample at a time, and draws each step in the terminal."""
    if request.edit_amount is not None:
        yield from edits_of(model, request, skip)
        return
    if not watch:
        yield from samples_of(assemble(model, request), skip)
        return
    screen = Screen(model.tokenizer, lambda prompt: pipeline.codec.text_before(prompt))
    pipeline = assemble(model, dataclasses.replace(request, batch_size=1), screen)
    try:
        for sample in samples_of(pipeline, skip):
            screen.clear()
            yield sample
    finally:
        screen.clear()


def show(sample: Sample) -> None:
    print(printable(sample.whole), flush=True)


def converse(model: Model, request_for: Callable[..., GenerationRequest], watch: bool) -> None:
    """Continues each line of standard input. A bad prompt doesn't end the conversation."""
    seed = assemble(model, request_for([])).request.seed  # checks the flags before any typing
    if is_typed := sys.stdin.isatty():
        print("Type a prompt, or nothing for none. Ctrl-D ends.", file=sys.stderr)
    for turn in itertools.count():
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        try:  # the seed changes, so that a repeated prompt gives new text
            request = request_for([line.rstrip("\r\n")], seed=(seed + turn) % 2**32)
            for sample in samples(model, request, watch):
                show(sample)
        except InputError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)


def write(
    output: Output | None,
    args: argparse.Namespace,
    model: Model,
    request: GenerationRequest,
    records: list[Record],
) -> None:
    """Writes the rows that the file lacks. `output` is None in all the processes but one."""
    total = len(records) * args.num_samples

    def fits(number: int, row: dict[str, Any]) -> bool:
        given = row.get("prompt" if request.edit_amount is None else "original")
        is_sample = "network_calls" in row and number < total
        return is_sample and given == records[number // args.num_samples].text

    with contextlib.ExitStack() as held:
        with parallel.failing_together():
            claim = output and output.claimed(_job(args, model, request, records), fits)
            done = held.enter_context(claim) if claim else 0
        done = parallel.from_each_process(done)[0]
        bar = held.enter_context(progress_bar(bool(output) and not args.watch))
        task = bar.add_task("", total=total, completed=done)
        for number, sample in enumerate(samples(model, request, args.watch, done), start=done):
            if output:
                record = records[number // args.num_samples]
                original = {} if request.edit_amount is None else {"original": record.text}
                output.write(_row(as_row(sample) | original, record.other_fields))
            bar.advance(task)


def _job(
    args: argparse.Namespace, model: Model, request: GenerationRequest, records: list[Record]
) -> dict[str, Any]:
    """All that decides the rows. The keys, and the flags' `dest` names, are stored in files."""
    return {
        "model": [checksum(weights_of(model.network)), fingerprints.own_settings(model)],
        "list of prompts": str(Fingerprint(repr((x.text, x.other_fields)) for x in records)),
        **{f"--{name}": x for name, x in vars(args).items() if name not in _NOT_OF_THE_JOB},
        **(fingerprints.targets(request) if args.targets else {}),
        CLASSIFIERS: fingerprints.classifiers(request) or None,
        "set of rewards": fingerprints.rewards(request) or None,
        "amount of editing": request.edit_amount,
        "version of your own code": fingerprints.own_code(model, request) or None,
    }


def _row(row: dict[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
    """A sample's fields, then its input row's. A name that is taken gets input_ before it."""
    for name, value in carried.items():
        key = name
        while key in row or (key != name and key in carried):
            key = f"input_{key}"
        row[key] = value
    return row
