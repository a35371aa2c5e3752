"""Samples text from a model. With no prompt, it is unconditional."""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common, constraint_flags, file_flags, process_flags, steering_flags
from ssd_jax.cli.output import Output, check_not_an_input
from ssd_jax.config.rules import parse_value
from ssd_jax.config.sections import SAMPLE_SETTINGS
from ssd_jax.data.files import local_path
from ssd_jax.data.prompts import read_prompts
from ssd_jax.data.target_files import from_arguments
from ssd_jax.data.targets import CONTROLS, check_controls
from ssd_jax.data.text_files import Record
from ssd_jax.utils.progress import spinner

# The flags that are passed to `generate` unchanged.
_ARGUMENTS = (
    *SAMPLE_SETTINGS,
    *("control", "num_samples", "best_of", "rank_by", "seed", "batch_size"),
    *("particles", "resample_every", "attempts", "beams"),
)


def _local_file(name: str) -> Path:
    try:
        return local_path(name, "the file")
    except ssd_jax.InputError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _parser() -> common.Parser:
    parser = common.Parser("sample", __doc__)
    add = parser.add_argument
    add(
        "--model",
        default="demo",
        help="a run, a model's folder, a Hub id, demo (default), demo-e2e or demo-diffusion-lm",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="append", help="text to continue; may be repeated")
    source.add_argument(
        "--prompts",
        type=Path,
        help="a text file with one prompt on each line, "
        "or a table or JSON with a prompt, context_string, text or messages column",
    )
    source.add_argument(
        "--interactive", action="store_true", help="read prompts one at a time from standard input"
    )
    source.add_argument(
        "--targets",
        "--target",
        nargs="+",
        action="extend",
        help="for a Diffusion-LM: files of targets, or one target, as in food=Japanese length=20",
    )
    source.add_argument(
        "--edit", action="append", metavar="TEXT", help="change this text to suit the guides"
    )
    source.add_argument("--edits", type=Path, help="a file of texts to edit, as for --prompts")
    add("--prompt_column", help="the column of --prompts; each distinct prompt is taken once")
    add("--amount", type=float, help="the share of words that an edit may change (default: 0.5)")
    add("--control", help=f"the parts of each target to apply, from {','.join(CONTROLS)}")
    add("--watch", action="store_true", help="redraw each block in the terminal as it is denoised")
    add("--output", type=_local_file, help="a .jsonl file to write; a stopped job resumes")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    add("--num_samples", type=int, default=1, help="samples for each prompt (default: 1)")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--batch_size", type=int, default=16, help="rows at a time, over all devices (default: 16)")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="the compute dtype of the model and its guides; bfloat16 suits accelerators",
    )
    settings = parser.add_argument_group("settings that default to the model's own")
    for field in SAMPLE_SETTINGS.values():
        allowed = "true or false" if field.type is bool else field.metadata["rule"][1]
        settings.add_argument(
            f"--{field.name}",
            type=functools.partial(parse_value, kind=field.type),
            help=field.metadata["meaning"] + f" ({allowed})" * bool(allowed),
        )
    steering_flags.add_to(parser)
    constraint_flags.add_to(parser)
    file_flags.add_to(parser)
    process_flags.add_to(parser)
    return parser


def _output(args: argparse.Namespace) -> Output:
    files = [args.prompts, args.edits, *(args.targets or ())]
    files += steering_flags.own_files(args)
    guides = (each.get("classifier") or each.get("embedder") for each in args.guides)
    check_not_an_input(args.output, files, [args.model, *guides])
    return Output(args.output, args.overwrite)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.interactive and (args.output or args.distributed or args.coordinator):
        raise ssd_jax.InputError("--interactive can't be used with --output or several processes.")
    if args.watch and not sys.stderr.isatty():
        raise ssd_jax.InputError("--watch draws on standard error, which is not a terminal here.")
    is_edit = bool(args.edit or args.edits)
    if args.amount is not None and not is_edit:
        raise ssd_jax.InputError("--amount is for --edit and --edits.")
    if args.prompt_column and not args.prompts:
        raise ssd_jax.InputError("--prompt_column is for --prompts.")
    if args.watch and is_edit:
        raise ssd_jax.InputError("An edit can't be watched.")
    file_flags.check_apply(args, [args.prompts, args.edits])
    targets = None
    if args.targets:
        targets = from_arguments(args.targets, check_controls(args.control))
        records = [Record("", target.other_fields) for target in targets]
    elif args.prompts or args.edits:
        records = read_prompts(
            args.prompts or args.edits, file_flags.reading(args), args.prompt_column
        )
    else:
        records = [Record(text, {}) for text in args.prompt or args.edit or [""]]
    if args.template and len(args.template) == 1:  # which serves every prompt
        (args.template,) = args.template
    elif args.template and len(records) == 1:
        records *= len(args.template)
    constraints = constraint_flags.arguments(args, records)
    prints = process_flags.join(args)
    with spinner("Loading", prints):
        from ssd_jax import parallel  # after --help, since they import JAX
        from ssd_jax.api import model_of
        from ssd_jax.cli import sample_job

        with parallel.failing_together():
            output = _output(args) if args.output and prints else None
        guides, rewards = steering_flags.guides_and_rewards(args)
        classifiers = steering_flags.latent_classifiers(args)
        model = model_of(ssd_jax.load(args.model, dtype=args.dtype))
    arguments = {name: getattr(args, name) for name in _ARGUMENTS} | constraints
    arguments |= {"guides": guides, "rewards": rewards, "search": steering_flags.search(args)}
    arguments |= {"classifiers": classifiers, "targets": targets}
    job_for: Any = functools.partial(sample_job.Job.of, model, args, **arguments)

    if args.interactive:
        sample_job.converse(job_for, args.watch)
        return
    job = job_for([record.text for record in records])
    if args.output:
        sample_job.write(output, args, job, records)
        return
    sample_job.print_all(job, args.watch, prints)
