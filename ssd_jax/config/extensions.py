"""Families, schedules, transitions and losses that users define in their own files.

A config refers to one by name. A stored model never causes code to run: it records which
extensions it needs, and the user imports the files that define them.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax.config.sections import Config
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

Record = dict[str, str]  # what a stored model says of an extension: kind, name, file and digest

# The kind of extension that each of these fields can name.
_KINDS = {
    ("model", "family"): "family",
    ("diffusion", "schedule"): "schedule",
    ("embedding", "schedule"): "schedule",
    ("sample", "transition"): "transition",
    ("train", "loss"): "loss",
}


class _Extension(NamedTuple):
    value: Any
    file: str
    digest: str  # of its source code, or empty where Python doesn't have that


_registered: dict[tuple[str, str], _Extension] = {}


def register(kind: str, name: str, definition: Any) -> None:
    """Makes a function or a class available under `name`, in place of any earlier one."""
    if not callable(definition):
        raise InputError(f"The {kind} {name!r} must be a function or a class, not {definition!r}.")
    file = digest = ""
    with contextlib.suppress(OSError, TypeError):  # as for code that was typed at a prompt
        digest = hashlib.sha256(inspect.getsource(definition).encode()).hexdigest()[:16]
        file = str(Path(inspect.getfile(definition)).resolve())
    if (kind, name) in _registered and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()  # compiled programs know the old one by its name alone
    _registered[kind, name] = _Extension(definition, file, digest)


def find(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Returns the registered or else the built-in definition of that name."""
    own = {key[1]: each.value for key, each in _registered.items() if key[0] == kind}
    if name not in (known := {**built_in, **own}):
        listed = f"There are: {', '.join([*built_in, *own])}. " * bool(known)
        raise InputError(f"There is no {kind} {name!r}. {listed}{_how_to_import('')}")
    return known[name]


def _named_in(sections: Mapping[str, Mapping[str, Any]]) -> set[tuple[str, str]]:
    fields = ((kind, sections.get(part), name) for (part, name), kind in _KINDS.items())
    return {(kind, str(x.get(name))) for kind, x, name in fields if isinstance(x, Mapping)}


def sampling_sections(config: Config) -> dict[str, Any]:
    """The sections whose extensions sampling runs, which leaves out a loss."""
    return {name: fields for name, fields in dataclasses.asdict(config).items() if name != "train"}


def records(sections: Mapping[str, Mapping[str, Any]]) -> list[Record]:
    """Describes the registered extensions that these config sections name."""
    return [
        {"kind": kind, "name": name, "file": found.file, "digest": found.digest}
        for kind, name in sorted(_named_in(sections))
        if (found := _registered.get((kind, name)))
    ]


def require(
    stored: Sequence[Record], sections: Mapping[str, Mapping[str, Any]], source: object
) -> None:
    """Checks the stored extensions that `sections` name.

    The error for a missing one says which file to import. One whose code has changed is a warning.
    """
    for record in stored:
        kind, name = record["kind"], record["name"]
        if (kind, name) not in _named_in(sections):
            continue
        if (found := _registered.get((kind, name))) is None:
            raise InputError(
                f"{source} needs the {kind} {name!r}. {_how_to_import(record['file'])}"
            )
        if found.digest and record["digest"] not in ("", found.digest):
            log.warning(f"The code of the {kind} {name!r} has changed since {source} was saved.")


def _how_to_import(file: str) -> str:
    subject = f"It was defined in {file}. Import that" if file else "If it is your own, import its"
    return f"{subject} file first, or give a command `--import {file or 'FILE.py'}`."
