"""Trains a model. Running the same command again resumes it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common, config_flags, process_flags
from ssd_jax.config import rules, sections
from ssd_jax.utils.text import printable

_MOST_VIRTUAL_DEVICES = 1024


def _parser() -> common.Parser:
    parser = common.Parser("train", __doc__)
    config_flags.add_to(parser)
    add = parser.add_argument
    add("--workdir", help="where the run is kept: a folder, or gs://... (default: runs/CONFIG)")
    add("--dry_run", action="store_true", help="print the run's size and cost, and train nothing")
    add("--devices", type=int, help="for --dry_run: plan for this many devices, not the local ones")
    add(
        "--accelerator",
        choices=["h100", "tpu"],
        help="for --dry_run: compile for an H100, or lower for a TPU, on a machine with neither",
    )
    process_flags.add_to(parser)
    return parser


def _dry_run(values: dict[str, Any], accelerator: str | None) -> None:
    from ssd_jax.families.registry import check_training_config
    from ssd_jax.parallel.accelerators import planning_for
    from ssd_jax.training.dry_run import report

    with planning_for(accelerator):
        for line in report(check_training_config(values)):
            print(line, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    args, values = config_flags.parse(_parser(), sys.argv[1:] if argv is None else argv)
    count = sections.check_config(values).train.eval_samples  # checked before JAX's slow import
    if args.accelerator:
        if not args.dry_run:
            raise ssd_jax.InputError("--accelerator goes with --dry_run. A run finds its devices.")
        args.devices = 1 if args.devices is None else args.devices
    if args.devices is not None:
        if not args.dry_run:
            raise ssd_jax.InputError("--devices goes with --dry_run. A run uses every device.")
        rules.check_value("--devices", args.devices, int, rules.between(1, _MOST_VIRTUAL_DEVICES))
    from ssd_jax import parallel

    parallel.tune_for_training()  # before joining starts the backend
    if args.devices is not None:
        parallel.use_virtual_devices(args.devices)
    prints = args.devices is not None or process_flags.join(args)
    if args.dry_run:
        _dry_run(values, args.accelerator)
        return

    workdir = args.workdir or Path("runs", Path(args.config).stem)
    if not count:  # so the model isn't needed, and sharded weights are never gathered
        from ssd_jax.training.fit import train

        train(values, workdir)
    elif isinstance(model := ssd_jax.fit(values, workdir), ssd_jax.LanguageModel):
        if model.config.data.prompt_column:  # its held-out prompts were answered at the last step
            from ssd_jax.training.metrics import last_samples

            texts = last_samples(workdir) if prints else []
        else:
            texts = [sample.text for sample in model.generate(num_samples=count)]
        for text in texts if prints else ():
            print(printable(text))
