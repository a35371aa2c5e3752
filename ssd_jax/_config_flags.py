"""--config and its overrides, which `train` and `prepare` share."""

import argparse
import dataclasses
from collections.abc import Sequence

from ssd_jax._config import Config, check_config
from ssd_jax._config_files import load_config, override, shipped_configs
from ssd_jax._errors import InputError

_OVERRIDE = "--config."


def add_to(parser: argparse.ArgumentParser, sections: Sequence[str] = ()) -> None:
    """The help lists the fields of `sections`, or else all of them."""
    parser.add_argument(
        "--config", required=True, help=f"a config file, or one of: {', '.join(shipped_configs())}"
    )
    parser.epilog = "overrides, with the defaults that a config file starts from:\n" + "\n".join(
        f"  {_OVERRIDE}{section}.{field.name}={field.default}\n      {field.metadata['meaning']}"
        for section in sections or [each.name for each in dataclasses.fields(Config)]
        for field in dataclasses.fields(getattr(Config, section))
    )


def _take_overrides(argv: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    overrides, others = [], []
    arguments = iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        name, equals, text = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (text := next(arguments, "--")).startswith("--"):
            raise InputError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides.append((name, text))
    return overrides, others


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, Config]:
    overrides, others = _take_overrides(argv)
    args = parser.parse_args(others)
    values = load_config(args.config).to_dict()
    for name, text in overrides:
        override(values, name, text)
    return args, check_config(values)
