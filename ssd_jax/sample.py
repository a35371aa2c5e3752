"""Samples text from a model. With no prompt, it is unconditional."""

import argparse
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax import _cli, _steering_flags
from ssd_jax._config import SampleConfig
from ssd_jax._config_files import parse_value
from ssd_jax.data.files import Record
from ssd_jax.data.prompts import read_prompts

_SETTINGS = dataclasses.fields(SampleConfig)


def _parser() -> _cli.Parser:
    parser = _cli.Parser("sample", __doc__)
    add = parser.add_argument
    add(
        "--model",
        default="demo",
        help="a run, a model's folder, a Hub id, or demo (default)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="append", help="text to continue; may be repeated")
    source.add_argument(
        "--prompts",
        type=Path,
        help="a file: a prompt to a line, or .jsonl, .csv or .tsv with prompt or context_string",
    )
    add("--output", type=Path, help="a .jsonl file to write, in place of printing")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    add("--num_samples", type=int, default=1, help="for each prompt (default: 1)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--batch_size", type=int, default=16, help="rows at a time, over all devices (default: 16)")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="the arithmetic of the model and its guides; bfloat16 suits accelerators",
    )
    settings = parser.add_argument_group("settings that default to the model's own")
    for field in _SETTINGS:
        allowed = field.metadata["rule"][1] or "true or false"
        settings.add_argument(
            f"--{field.name}",
            type=functools.partial(parse_value, kind=field.type),
            help=f"{field.metadata['meaning']} ({allowed})",
        )
    _steering_flags.add_to(parser)
    return parser


def _row(sample: "ssd_jax.Sample", carried: dict[str, Any]) -> dict[str, Any]:
    row = dataclasses.asdict(sample)
    for name, value in carried.items():
        key = name
        while key in row or (key != name and key in carried):
            key = f"input_{key}"
        row[key] = value
    return row


def _samples(args: argparse.Namespace, prompts: list[str]) -> Iterator["ssd_jax.Sample"]:
    guides = _steering_flags.guides(args)
    from ssd_jax.guidance.controls import Controls  # after --help, since they import JAX
    from ssd_jax.sampling.generation import Order

    order = Order(
        settings={field.name: getattr(args, field.name) for field in _SETTINGS},
        guides=guides,
        controls=Controls(args.require, args.ban, args.length, args.template),
        num_samples=args.num_samples,
        best_of=args.best_of,
        rank_by=args.rank_by,
        seed=args.seed,
        batch_size=args.batch_size,
    )
    return ssd_jax.load(args.model, dtype=args.dtype)._stream(prompts, order)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.output:
        _cli.prepare_output(args.output, args.overwrite, json_lines=True)
    if args.prompts:
        records = read_prompts(args.prompts)
    else:
        records = [Record(text, {}) for text in args.prompt or [""]]

    samples = _samples(args, [record.text for record in records])
    if not args.output:
        for sample in samples:
            print(_cli.printable(sample.prompt + sample.text), flush=True)
        return
    first = next(samples)  # if this fails, the file that it would replace is kept
    with args.output.open("w", encoding="utf-8", errors="backslashreplace", buffering=1) as file:
        for number, sample in enumerate(itertools.chain([first], samples)):
            row = _row(sample, records[number // args.num_samples].other_fields)
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    _cli.run(main)
