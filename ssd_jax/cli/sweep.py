"""Samples and scores at every combination of the values given, and writes a table and plots.

Running the same command again goes on where it stopped.
"""

import argparse
import functools
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ssd_jax
from ssd_jax.cli import common, file_flags, scoring_flags, steering_flags
from ssd_jax.config.rules import parse_value, updated
from ssd_jax.config.sections import SAMPLE_SETTINGS
from ssd_jax.data.folders import find_files
from ssd_jax.data.prompts import read_prompts
from ssd_jax.data.target_files import from_arguments
from ssd_jax.data.targets import Target, check_controls
from ssd_jax.data.text_files import Record
from ssd_jax.evaluation.entries import Entry, entries_of
from ssd_jax.utils.errors import located
from ssd_jax.utils.files import user_path

if TYPE_CHECKING:
    from ssd_jax.evaluation.sweeps import Point

log = logging.getLogger("ssd_jax")

_SETTINGS = {name: field.type for name, field in SAMPLE_SETTINGS.items()}
_GUIDANCE = {"guidance_strength": float, "guidance_weight": float, "guidance_every": int}
_COUNTS = dict.fromkeys(["best_of", "particles", "resample_every", "attempts", "seed"], int)
_AXES = {**_SETTINGS, **_GUIDANCE, **_COUNTS}
_MAX_POINTS = 1000


def _parser() -> common.Parser:
    parser = common.Parser("sweep", __doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="a folder")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompts", type=Path, help="as for sampling, and with gold continuations if you like")
    source("--targets", nargs="+", action="extend", help="for a Diffusion-LM, as for sampling")
    add("--control", help="the parts of each target to apply, as for sampling")
    add("--num_samples", type=int, help="for each prompt or target (default: 5, or 200 with none)")
    add("--batch_size", type=int, default=16, help="(default: 16)")
    add("--dtype", choices=["float32", "bfloat16"], help="as for sampling")
    add = parser.add_argument_group("one value or several, each as for sampling").add_argument
    add("--model", nargs="+", action="extend")
    for name, kind in _AXES.items():
        parse = kind if name not in _SETTINGS else functools.partial(parse_value, kind=kind)
        add(f"--{name}", nargs="+", action="extend", type=parse, metavar="X")
    add = parser.add_argument_group("guidance").add_argument
    add("--classifier", help="that guides, and ranks for --best_of")
    add("--label", help="to steer toward")
    add("--guidance_during", type=float, nargs=2, metavar=("START", "STOP"))
    steering_flags.add_reward_flag(add)
    add("--outside_classifier", help="that judges whether the label was reached")
    add("--outside_label", help="its name for that label (default: --label)")
    scoring_flags.add_to(parser)
    scoring_flags.add_references(parser)
    return parser


def _prompts(args: argparse.Namespace, targets: list[Target] | None) -> list[Entry]:
    file_flags.check_apply(
        args, [args.prompts, args.human], args.training_set, *args.references or ()
    )
    records = [Record("", {})] * len(targets or [0])
    if args.prompts:
        records = read_prompts(args.prompts, file_flags.reading(args))
    entries = entries_of(records, args.prompts or Path("The empty prompt"), args.gold_column, None)
    label = args.outside_label or args.label
    prompts = [Entry("", each.text, each.gold, label) for each in entries]
    with located("--references"):
        prompts = scoring_flags.references(args)[0](prompts)
    if args.lowercase and not any(each.gold for each in prompts):
        raise ssd_jax.InputError("--lowercase is for BLEU and chrF. Give gold, or --references.")
    scoring_flags.warn_of_glued_words(args.prompts, prompts)
    return prompts


def _check_inputs_are_apart(args: argparse.Namespace) -> None:
    """A sweep rewrites its folder, and would read its own samples in a corpus round that."""
    folder, corpus = args.output.resolve(), args.training_set
    files = [
        args.prompts,
        args.human,
        *(args.targets or ()),
        *(path for each in (corpus, *(args.references or ())) if each for path in find_files(each)),
    ]
    for path in (user_path(name) for name in files if name):
        if os.path.exists(path) and path.resolve().is_relative_to(folder):
            raise ssd_jax.InputError(
                f"--output holds {path}, which is an input. Give another folder."
            )
    if corpus and folder.is_relative_to(user_path(corpus).resolve()):
        raise ssd_jax.InputError("--output is inside --training_set. Give another folder.")


def _points(
    args: argparse.Namespace,
    axes: dict[str, list[Any]],
    classifier: "ssd_jax.Classifier | None",
    targets: list[Target] | None,
) -> list["Point"]:
    from ssd_jax.api import model_of
    from ssd_jax.evaluation.sweeps import Point, grid, with_one_decoder

    models = {name: model_of(ssd_jax.load(name, dtype=args.dtype)) for name in axes["model"]}
    during = {"during": args.guidance_during} if args.guidance_during else {}
    shared = {"num_samples": args.num_samples, "batch_size": args.batch_size}
    shared |= {"targets": targets, "control": args.control}
    shared |= {"rewards": steering_flags.reward_functions(args.reward)}
    points, never_used = {}, set(axes)
    for values in grid(axes):
        model = models[values["model"]]
        if len(models) > 1:  # an autoregressive baseline, say, has no steps to sweep
            settings = updated(
                model.config.sample, {k: values[k] for k in values.keys() & _SETTINGS}
            )
            unused = model.family.unused_settings(settings)
            values = {name: x for name, x in values.items() if name not in unused}
        never_used -= values.keys()
        arguments = {name: x for name, x in values.items() if name not in ("model", *_GUIDANCE)}
        if classifier:
            own = {k.removeprefix("guidance_"): x for k, x in values.items() if k in _GUIDANCE}
            arguments["guides"] = [classifier.guide(args.label, **own, **during)]
        varied = {name: x for name, x in values.items() if len(axes[name]) > 1}
        point = Point(varied, model, shared | arguments)
        points[point.name] = point
    if never_used:
        log.warning(f"These settings apply to none of the models: {', '.join(sorted(never_used))}.")
    return with_one_decoder(list(points.values()), axes)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    args.model, args.seed = args.model or ["demo"], list(dict.fromkeys(args.seed or [0]))
    if args.num_samples is None:
        args.num_samples = 5 if args.prompts or args.targets else 200
    axes = {name: values for name in ("model", *_AXES) if (values := getattr(args, name))}
    if math.prod(map(len, axes.values())) > _MAX_POINTS:
        raise ssd_jax.InputError(f"A sweep can have {_MAX_POINTS:,} points. Give fewer values.")
    if not args.classifier and (axes.keys() & _GUIDANCE or args.guidance_during):
        raise ssd_jax.InputError("The --guidance flags need a --classifier.")
    if args.classifier and args.label is None:
        raise ssd_jax.InputError("--classifier needs a --label.")
    if bool(args.classifier or args.outside_classifier) != bool(args.outside_label or args.label):
        raise ssd_jax.InputError("A label and a classifier go together: give both or neither.")
    if args.references and (args.gold_column or not args.prompts):
        raise ssd_jax.InputError("--references needs --prompts, and takes no --gold_column.")
    if args.prompt_column and not args.references:
        raise ssd_jax.InputError("--prompt_column goes with --references.")
    targets = from_arguments(args.targets, check_controls(args.control)) if args.targets else None
    _check_inputs_are_apart(args)
    prompts = _prompts(args, targets)

    from ssd_jax.evaluation.sweeps import run_sweep  # after --help, since they import JAX
    from ssd_jax.guidance.encoders.classifier import check_can_judge, weights_checksum

    dtype = args.dtype or "float32"
    guiding = judging = (
        ssd_jax.Classifier(args.classifier, dtype=dtype) if args.classifier else None
    )
    if args.outside_classifier:
        judging = ssd_jax.Classifier(args.outside_classifier)
        check_can_judge(judging, args.outside_label or args.label)
    elif guiding:
        log.warning("With no --outside_classifier, the guide judges its own work, and flatters it.")
    points = _points(args, axes, guiding, targets)
    evaluator = scoring_flags.evaluator(args, judging, lowercase=args.lowercase)
    about = {
        k: str(x) if isinstance(x, Path) else x for k, x in vars(args).items() if k != "output"
    }
    about["the release of ssd_jax"] = ssd_jax.__version__
    if guiding:
        about["the classifier's weights"] = weights_checksum(guiding)
    print(run_sweep(args.output, about, points, prompts, evaluator))
