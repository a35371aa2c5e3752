"""Declares config fields, and checks values against them."""

import contextlib
import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from ssd_jax.utils.errors import InputError

Section = TypeVar("Section")
Allowed = tuple[Callable[[Any], bool], str]  # a test of a value, and the words for what passes it

ANY: Allowed = (lambda value: True, "")
POSITIVE: Allowed = (lambda value: value > 0, "above 0")
NOT_NEGATIVE: Allowed = (lambda value: value >= 0, "0 or more")
BELOW_ONE: Allowed = (lambda value: 0 <= value < 1, "at least 0 and below 1")

_KINDS: dict[Any, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a finite number"),
    str: (str, "a string"),
}


def between(low: int, high: int) -> Allowed:
    return lambda value: low <= value <= high, f"from {low:,} to {high:,}"


def one_of(*choices: str) -> Allowed:
    return lambda value: value in choices, "one of " + ", ".join(choices)


def setting(default: Any, rule: Allowed, meaning: str) -> Any:
    """A dataclass field with the rule for its values, and the text that --help shows for it."""
    return dataclasses.field(default=default, metadata={"rule": rule, "meaning": meaning})


def check_value(name: str, value: Any, kind: Any, rule: Allowed = ANY) -> Any:
    """Returns `value` as a plain bool, int, float or str, or raises an error that names it."""
    accepted, description = _KINDS[kind]
    if (
        not isinstance(value, accepted)
        or isinstance(value, bool) != (kind is bool)
        or (kind is float and not math.isfinite(value))  # type: ignore[arg-type]
    ):
        raise InputError(f"{name} must be {description}, not {value!r}.")
    allows, allowed = rule
    if not allows(value):
        raise InputError(f"{name} must be {allowed}, not {value!r}.")
    return kind(value)


def parse_value(text: str, kind: Any) -> Any:
    """Reads command-line text as `kind`. What won't parse stays text, for the checks to name."""
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        return kind(text)
    return text


def refuse_conflicts(conflicts: Mapping[str, object]) -> None:
    """Raises the first message whose value is true."""
    for message, is_broken in conflicts.items():
        if is_broken:
            raise InputError(message)


def check_name(name: str, known: Collection[str], prefix: str) -> None:
    """Refuses a setting's name that isn't `known`, and suggests the closest that is."""
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        listed = f"There are: {', '.join(known) or 'none'}."
        hint = f"Did you mean {prefix}{close[0]}?" if close else listed
        raise InputError(f"There is no setting {prefix}{name}. {hint}")


def find_field(section: Any, name: str, prefix: str) -> dataclasses.Field:
    fields = {field.name: field for field in dataclasses.fields(section)}
    check_name(name, fields, prefix)
    return fields[name]


def updated(section: Section, values: Mapping[str, Any], prefix: str = "") -> Section:
    """A copy of a config, or of one section, with `values` checked and put in."""
    changes = {}
    for name, value in values.items():
        field = find_field(section, name, prefix)
        if field.type in _KINDS:
            changes[name] = check_value(prefix + name, value, field.type, field.metadata["rule"])
        elif not isinstance(value, Mapping):
            raise InputError(f"{prefix}{name} is a group of settings, and can't be {value!r}.")
        elif dataclasses.is_dataclass(field.type):
            changes[name] = updated(getattr(section, name), value, f"{prefix}{name}.")
        else:  # the custom section, whose fields only the family knows
            changes[name] = {**getattr(section, name), **value}
    return dataclasses.replace(section, **changes)  # type: ignore[type-var]


def check_fields(holder: Any) -> None:
    """Checks each field of a dataclass that `setting` declares."""
    for field in dataclasses.fields(holder):
        if rule := field.metadata.get("rule"):
            name = f"{type(holder).__name__}'s {field.name}"
            check_value(name, getattr(holder, field.name), field.type, rule)


def changed_fields(section: Any) -> dict[str, Any]:
    """The fields of a section that differ from their defaults."""
    values = ((field, getattr(section, field.name)) for field in dataclasses.fields(section))
    return {field.name: value for field, value in values if value != field.default}
