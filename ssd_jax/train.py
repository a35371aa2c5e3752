"""Trains a model. Running the same command again resumes it."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import ssd_jax
from ssd_jax import _cli
from ssd_jax._config import Config, check_config
from ssd_jax._config_files import override, shipped_configs

_OVERRIDE = "--config."


def _parser() -> _cli.Parser:
    parser = _cli.Parser("train", __doc__)
    parser.add_argument(
        "--config", required=True, help=f"a config file, or one of: {', '.join(shipped_configs())}"
    )
    parser.add_argument("--workdir", help="where the run is kept (default: runs/CONFIG)")
    parser.epilog = "overrides, with the defaults that a config file starts from:\n" + "\n".join(
        f"  {_OVERRIDE}{section.name}.{field.name}={field.default}\n"
        f"      {field.metadata['meaning']}"
        for section in dataclasses.fields(Config)
        for field in dataclasses.fields(getattr(Config, section.name))
    )
    return parser


def _take_overrides(argv: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    overrides, others = [], []
    arguments = iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        name, equals, text = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (text := next(arguments, "--")).startswith("--"):
            raise ssd_jax.InputError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides.append((name, text))
    return overrides, others


def main(argv: Sequence[str] | None = None) -> None:
    overrides, others = _take_overrides(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(others)
    values = ssd_jax.load_config(args.config).to_dict()
    for name, text in overrides:
        override(values, name, text)
    samples = check_config(values).train.eval_samples  # fails before JAX is imported

    model = ssd_jax.fit(values, args.workdir or Path("runs", Path(args.config).stem))
    if samples:
        for sample in model.generate(num_samples=samples):
            print(_cli.printable(sample.text))


if __name__ == "__main__":
    _cli.run(main)
