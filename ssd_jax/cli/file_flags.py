"""The flags that say how files are read, which mean what data.format and data.quoting do."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssd_jax.config.rules import updated
from ssd_jax.config.sections import DataConfig
from ssd_jax.data.files import Reading
from ssd_jax.data.folders import find_files

NAMES = "format", "quoting"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading files").add_argument
    for field in dataclasses.fields(DataConfig):
        if field.name in NAMES:
            add(
                f"--{field.name}", help=f"{field.metadata['meaning']} ({field.metadata['rule'][1]})"
            )


def reading(args: argparse.Namespace) -> Reading:
    given = {name: x for name in NAMES if (x := getattr(args, name)) is not None}
    config = updated(DataConfig(), given, "--")
    return Reading(config.format, config.quoting)


def check_apply(
    args: argparse.Namespace, files: Sequence[Path | None], *patterns: str | None
) -> None:
    """Refuses the flags if they act on none of the command's `files`, folders or globs."""
    if any(getattr(args, name) for name in NAMES):
        found = [path for pattern in patterns if pattern for path in find_files(pattern)]
        reading(args).check_applies([*filter(None, files), *found])


def corpus(args: argparse.Namespace, pattern: str, **others: Any) -> DataConfig:
    """The corpus at `pattern`, with --column and with whichever of the flags act on it."""
    acting = reading(args).acting_on(find_files(pattern))
    given = {
        "path": pattern,
        "column": args.column,
        "format": acting.format,
        "quoting": acting.quoting,
    }
    return updated(DataConfig(), given | others, "--")
