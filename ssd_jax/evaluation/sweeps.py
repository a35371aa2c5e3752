"""Samples, times and scores a model at each point of a grid of settings."""

import dataclasses
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax._errors import InputError, explained
from ssd_jax._model import LanguageModel
from ssd_jax.evaluation import plots, report
from ssd_jax.evaluation.entries import Entry
from ssd_jax.evaluation.evaluator import Evaluator
from ssd_jax.sampling.generation import Order
from ssd_jax.storage.run import replace_text
from ssd_jax.storage.stored import checksum

log = logging.getLogger(__name__)


class Point(NamedTuple):
    varied: dict[str, Any]  # the settings that tell it from the others
    model: LanguageModel
    order: Order

    @property
    def name(self) -> str:
        return plots.describe(self.varied) or "samples"


def grid(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def run_sweep(
    folder: Path,
    about: Mapping[str, Any],
    points: Sequence[Point],
    prompts: Sequence[Entry],
    evaluator: Evaluator,
) -> str:
    """Writes the samples, scores, table and plots, and returns the table.

    Finished points are kept. `about` must hold all that decides them, besides weights and prompts.
    """
    texts = [prompt.prompt for prompt in prompts]
    for point in points:
        point.model._stream(texts, point.order)  # checks, and samples nothing
    models = {id(point.model): point.model for point in points}.values()
    inputs = [{"prompts": json.dumps(prompts).encode()}, *(each._weights for each in models)]
    _claim(folder, {**about, "the prompts or weights": list(map(checksum, inputs))})

    columns: dict[str, Any] = {}
    for number, point in enumerate(points, start=1):
        path = folder / "points" / f"{number}.json"
        if not path.exists():
            log.info("Point %d of %d: %s", number, len(points), point.name)
            result = _measure(point, prompts, evaluator, path.with_suffix(".jsonl"))
            replace_text(path, json.dumps(result))
        with explained(f"{path} is damaged", "Delete it to run that point again."):
            result = json.loads(path.read_text(encoding="utf-8"))
            columns |= {"human": result["human"]} if result["human"] else {}
            columns[point.name] = result["samples"] | {"settings": point.varied}

    drawn = report.table(columns)
    replace_text(folder / "table.md", drawn + "\n")
    replace_text(folder / "scores.json", report.as_json(columns, arguments=about))
    plots.draw(folder, columns)
    return drawn


def _claim(folder: Path, about: Mapping[str, Any]) -> None:
    record, now = folder / "sweep.json", json.loads(json.dumps(about))
    if record.exists():
        with explained(f"{record} is damaged", "Give another folder."):
            before = dict(json.loads(record.read_text(encoding="utf-8")))
        if changed := [name for name in now if before.get(name) != now[name]]:
            raise InputError(
                f"{folder} holds a sweep that differs in {', '.join(changed)}. Give another folder."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    replace_text(record, json.dumps(now, indent=2) + "\n")
    (folder / "points").mkdir(exist_ok=True)


def _measure(
    point: Point, prompts: Sequence[Entry], evaluator: Evaluator, samples_file: Path
) -> dict[str, Any]:
    order, texts = point.order, [prompt.prompt for prompt in prompts]
    in_a_batch = math.ceil(order.batch_size / order.best_of)
    warm_up = order._replace(num_samples=min(order.num_samples, in_a_batch))
    list(point.model._stream(texts[: math.ceil(in_a_batch / order.num_samples)], warm_up))
    clock = time.perf_counter()
    samples = list(point.model._stream(texts, order))
    seconds = (time.perf_counter() - clock) / len(samples)

    entries, lines = [], []
    for number, sample in enumerate(samples):
        prompt = prompts[number // order.num_samples]
        entries.append(prompt._replace(text=sample.text, network_calls=sample.network_calls))
        gold = {"gold": prompt.gold} if prompt.gold else {}
        lines.append(json.dumps(dataclasses.asdict(sample) | gold) + "\n")
    replace_text(samples_file, "".join(lines))
    scored = evaluator._score(entries)
    scored.samples["scores"]["seconds"] = {"value": seconds}
    return scored._asdict()
