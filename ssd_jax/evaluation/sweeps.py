"""Samples, times and scores a model at each point of a grid of settings."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.config.sections import OF_DIFFUSION
from ssd_jax.data.split import Fingerprint
from ssd_jax.evaluation import plots, report
from ssd_jax.evaluation.entries import Entry, attempt_of
from ssd_jax.evaluation.evaluator import Evaluator, score_entries
from ssd_jax.evaluation.likelihood import has_head
from ssd_jax.families.family import Model
from ssd_jax.nn.weights import weights_of
from ssd_jax.protocols import Sample
from ssd_jax.sampling.fingerprints import fingerprints
from ssd_jax.sampling.pipeline import as_row, samples_of
from ssd_jax.sampling.plan import Plan, make_plan
from ssd_jax.storage.stored import checksum
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import json_line, replace_text
from ssd_jax.utils.locks import lock_file_of, locked
from ssd_jax.utils.timing import clock_without_compiling

log = logging.getLogger(__name__)

_OTHER_INPUTS = "the models' own settings or code, the classifiers or the targets"
_RECORD, _CHECKSUMS = "sweep.json", "checksums of the points"
_SEEDS_LEGEND = "Each figure is the mean over the seeds ± their standard deviation."


class Point(NamedTuple):
    """One combination of a model and sampling settings in a sweep."""

    varied: dict[str, Any]  # the settings that distinguish it from the other points
    model: Model
    arguments: dict[str, Any]  # of `generate`, besides the prompts

    @property
    def name(self) -> str:
        return plots.describe(self.varied) or "samples"


def grid(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def with_one_decoder(points: Sequence[Point], axes: Collection[str]) -> list[Point]:
    """A sweep over diffusion's settings uses diffusion at every point, the model's own included."""
    if not set(axes) & {*OF_DIFFUSION, "guidance_every"} or set(axes) & {"verify", "next_token"}:
        return list(points)
    off = {"verify": False, "next_token": False}
    return [x._replace(arguments=x.arguments | off) if has_head(x.model) else x for x in points]


def run_sweep(
    folder: Path,
    about: Mapping[str, Any],
    points: Sequence[Point],
    prompts: Sequence[Entry],
    evaluator: Evaluator,
) -> str:
    """Writes the samples, scores, table and plots, and returns the table.

    Samples already in `folder` are reused and scored again. `about` must hold all that determines
    them, besides the models' weights, the prompts and the targets.
    """
    texts = [prompt.prompt for prompt in prompts]
    # Every point is checked before any is sampled.
    identities = [fingerprints(make_plan(x.model, texts, **x.arguments)) for x in points]
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} exists already. Give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _RECORD):
        others = {_OTHER_INPUTS: str(Fingerprint(map(json.dumps, identities)))}
        record = _claim(folder, {**about, **_fingerprints(points, prompts), **others})
        columns: dict[str, Any] = {}
        for number, point in enumerate(points, start=1):
            plan = make_plan(point.model, texts, **point.arguments)
            log.info("Point %d of %d: %s", number, len(points), point.name)
            path = folder / "points" / f"{number}.jsonl"
            asked = [prompt for prompt in prompts for _ in range(plan.request.num_samples)]
            if not path.exists():
                text = _as_lines(asked, *_timed_samples(plan))
                record[_CHECKSUMS][path.name] = _checksum(text.encode())
                _write_record(folder, record)
                replace_text(path, text)
            entries, seconds = _read_samples(path, asked, record[_CHECKSUMS].get(path.name))
            column, human = score_entries(evaluator, entries)
            column["scores"]["seconds"] = {"value": seconds}
            columns |= {"human": human} if human else {}
            ran = {
                "decoder": plan.writer.decoder.name,
                "attempts": max((x.attempts for x in plan.stages), default=1),
            }
            columns[point.name] = ran | column | {"settings": point.varied}
        return _report(folder, about, columns)


def _report(folder: Path, about: Mapping[str, Any], columns: Mapping[str, report.Column]) -> str:
    drawn, means = report.table(columns), _means_over_seeds(columns)
    drawn += f"\n\n{report.table(means, _SEEDS_LEGEND)}" if means else ""
    replace_text(folder / "table.md", drawn + "\n")
    more = {"over_seeds": means} if means else {}
    replace_text(folder / "scores.json", report.as_json(columns, arguments=about, **more))
    plots.draw(folder, {"human": columns.get("human", {})} | means if means else columns)
    return drawn


def _means_over_seeds(columns: Mapping[str, report.Column]) -> dict[str, report.Column]:
    """A column for each group of points that differ only in their seed."""
    groups: dict[str, list[report.Column]] = {}
    for column in columns.values():
        if "seed" in column.get("settings", {}):
            settings = {name: x for name, x in column["settings"].items() if name != "seed"}
            name = plots.describe(settings) or "samples"
            groups.setdefault(name, []).append({**column, "settings": settings})

    def summary(group: list[report.Column]) -> report.Column:
        names = [x for x in group[0]["scores"] if all(x in each["scores"] for each in group)]
        values = {name: [each["scores"][name]["value"] for each in group] for name in names}
        counted = dict.fromkeys(name for each in group for name in each["counts"])
        return {
            **group[0],
            "counts": {x: sum(each["counts"].get(x, 0) for each in group) for x in counted},
            "scores": {
                name: {"value": statistics.fmean(each), "deviation": statistics.stdev(each)}
                for name, each in values.items()
            },
            "not_computed": {},
        }

    return {name: summary(group) for name, group in groups.items()}


def _fingerprints(points: Sequence[Point], prompts: Sequence[Entry]) -> dict[str, Any]:
    """Checksums of the prompts and the weights, for a resumed sweep to compare."""
    rows = [[x.text, x.prompt, x.gold, x.label] for x in prompts]
    models = dict.fromkeys(point.model for point in points)
    inputs = [{"prompts": json.dumps(rows).encode()}, *(weights_of(x.network) for x in models)]
    return {"the prompts or weights": list(map(checksum, inputs))}


def _claim(folder: Path, about: Mapping[str, Any]) -> dict[str, Any]:
    """Records the sweep in `folder`, refusing one that holds another sweep or other files."""
    record, now = folder / _RECORD, json.loads(json.dumps(about))
    before: dict[str, Any] = {}
    if record.exists():
        with explained(f"{record} is damaged", "Give another folder."):
            before = dict(json.loads(record.read_text(encoding="utf-8")))
        if changed := [name for name in now if before.get(name) != now[name]]:
            raise InputError(
                f"{folder} holds a sweep that differs in {', '.join(changed)}. Give another folder."
            )
    elif set(folder.iterdir()) - {lock_file_of(record)}:
        raise InputError(f"{folder} exists already. Give a new or empty folder.")
    now[_CHECKSUMS] = before.get(_CHECKSUMS, {})
    _write_record(folder, now)
    (folder / "points").mkdir(exist_ok=True)
    return now


def _write_record(folder: Path, record: Mapping[str, Any]) -> None:
    replace_text(folder / _RECORD, json.dumps(record, indent=2) + "\n")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # as Git or Windows has it


def _timed_samples(plan: Plan) -> tuple[list[Sample], float]:
    """Returns the samples and the mean seconds for each, timed after a warm-up batch."""
    request, in_a_batch = plan.request, math.ceil(plan.writer.batch_size / plan.candidates)
    first_batch = dataclasses.replace(
        request,
        prompts=request.prompts[: math.ceil(in_a_batch / request.num_samples)],
        num_samples=min(request.num_samples, in_a_batch),
    )
    list(samples_of(plan._replace(request=first_batch)))
    with clock_without_compiling() as clock:  # later batches may be of other lengths
        began, samples = clock(), list(samples_of(plan))
        return samples, (clock() - began) / len(samples)


def _as_lines(asked: Sequence[Entry], samples: Sequence[Sample], seconds: float) -> str:
    rows = [
        as_row(sample) | {"seconds": seconds} | ({"gold": x.gold} if x.gold else {})
        for x, sample in zip(asked, samples, strict=True)
    ]
    return "".join(map(json_line, rows))


def _read_samples(
    path: Path, asked: Sequence[Entry], expected: str | None
) -> tuple[list[Entry], float]:
    with explained(f"{path} is damaged", "Delete it to run that point again."):
        if _checksum(content := path.read_bytes()) != expected:
            raise ValueError("it is not what this sweep wrote")
        rows = list(map(json.loads, content.splitlines()))
        entries = [
            prompt._replace(
                text=row["text"],
                network_calls=row["network_calls"],
                is_response=prompt.is_response or row.get("is_response", False),
                attempt=attempt_of(row, str(path)),
            )
            for prompt, row in zip(asked, rows, strict=True)
        ]
        return entries, rows[0]["seconds"]
