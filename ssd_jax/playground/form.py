"""Turns the page's fields into calls of `generate` or `edit`, and each call into a command."""

import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from ssd_jax.config.rules import between, check_value, one_of, parse_value
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.text import printable

MOST_CHARACTERS, MOST_TOKENS, MOST_STEPS = 2000, 512, 256

_SETTINGS = "decoder", "max_new_tokens", "steps", "temperature"
JOBS = {  # the fields that each job reads, beside the model and the seed
    "Write": ("prompt", *_SETTINGS),
    "Steer": ("prompt", "classifier", "label", *_SETTINGS),
    "Words": ("prompt", "require", "ban", *_SETTINGS),
    "Template": ("template", *_SETTINGS),
    "Edit": ("edit", "classifier", "label", "amount"),
    "Targets": ("targets", "steps"),
}
DECODERS: dict[str, dict[str, bool]] = {
    "the model's own": {},
    "diffusion": {"verify": False, "next_token": False},
    "verified": {"verify": True},
    "next_token": {"next_token": True},
}
_NUMBERS: dict[str, tuple] = {  # the library checks the rest of the ranges
    "seed": (int, between(0, 2**32 - 1)),
    "max_new_tokens": (int, between(1, MOST_TOKENS)),
    "steps": (int, between(1, MOST_STEPS)),
    "temperature": (float,),
    "amount": (float,),
}
_NEEDED = {
    "Words": ({"require", "ban"}, "Type some words to require or to ban."),
    "Template": ({"template"}, "Type a template, with ___ for each gap."),
    "Edit": ({"edit"}, "Type a text to edit."),
    "Targets": ({"targets"}, "Type a target, such as food=Japanese length=12."),
}


class Call(NamedTuple):
    title: str
    flags: dict[str, Any]  # of `python -m ssd_jax.sample`, most of them keywords of `generate` too

    @property
    def command(self) -> str:
        words = ["python", "-m", "ssd_jax.sample"]
        for name, value in self.flags.items():
            text = ",".join(value) if isinstance(value, list) else str(value)
            text = text.lower() if isinstance(value, bool) else text
            # By itself, a value that begins with a hyphen would be read as a flag.
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        return shlex.join(words)


def calls_of(form: Mapping[str, Any]) -> list[Call]:
    """Checks the fields that the job reads. An empty one is left to the model's own setting."""
    job = check_value("The job", form["job"], str, one_of(*JOBS))
    flags: dict[str, Any] = {}
    for name in ("model", *JOBS[job], "seed"):
        if form[name] not in (None, ""):
            flags |= _flags(name, form[name])
        elif name in ("model", "classifier"):
            raise InputError(f"Choose a {name}.")
    if job in _NEEDED and not _NEEDED[job][0] & flags.keys():
        raise InputError(_NEEDED[job][1])
    if job != "Steer":
        return [Call("Result", flags)]
    unsteered = {name: x for name, x in flags.items() if name not in ("classifier", "label")}
    return [Call("Steered", flags), Call("Unsteered", unsteered)]


def _flags(name: str, value: Any) -> dict[str, Any]:
    if name in _NUMBERS:
        number = parse_value(value, _NUMBERS[name][0]) if isinstance(value, str) else value
        return {name: check_value(name, number, *_NUMBERS[name])}
    if name == "decoder":
        return DECODERS[check_value("The decoder", value, str, one_of(*DECODERS))]
    text = check_value(name, value, str)
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"A field may have {MOST_CHARACTERS:,} characters, not {len(text):,}.")
    if any(printable(line) != line for line in text.split("\n")):  # no command could show it
        raise InputError(f"Remove the control characters from: {printable(text)}")
    if name in ("require", "ban"):
        words = [word.strip() for word in text.split(",") if word.strip()]
        return {name: words} if words else {}
    if name == "targets" and text.lstrip().startswith(("{", '["')):  # the command would read JSON
        raise InputError("Type the target as in food=Japanese length=12, and not as JSON.")
    return {name: text}
