"""Configs as users hold them: `ConfigDict`s, config files and command-line overrides."""

import contextlib
import dataclasses
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ssd_jax.config.rules import find_field, parse_value
from ssd_jax.config.sections import FOR_DRAFTS, SAMPLE_SETTINGS, Config
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

# These fields' defaults give way to those of a pretrained model, a stored run or another field.
_CONTEXTUAL_DEFAULTS = {
    "sample": tuple(SAMPLE_SETTINGS),
    "diffusion": ("next_token_weight", "joint_projection", *FOR_DRAFTS),
    "train": ("eval_samples",),
}


class _RecordingDict(ConfigDict):
    """Remembers which fields were assigned, since a user may choose a default on purpose."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("_assigned", set()).add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # which assigns every field, in a deep copy or an unpickled one
        object.__setattr__(self, "_assigned", set(state.get("_assigned", ())))


class _Chosen(dict[str, Any]):
    """A result of `chosen_values`, in which every field that is present was chosen."""


def default_config() -> ConfigDict:
    """Returns a new config with every field at its default, for a config file to start from."""
    config = ConfigDict(values := dataclasses.asdict(Config()))
    for section in _CONTEXTUAL_DEFAULTS:
        config[section] = _RecordingDict(values[section])
        vars(config[section]).pop("_assigned", None)
    return config


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # A wheel carries configs/ inside the package; a checkout has it alongside.
    folder = package / "_configs" if (package / "_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name_or_path: str | os.PathLike[str]) -> ConfigDict:
    """Returns the result of `get_config()` in a Python file, given its path or a shipped name."""
    path, shipped = user_path(name_or_path), shipped_configs()
    if not path.is_file():
        if str(path) not in shipped:
            raise InputError(f"No config {path}. Give a file, or one of: {', '.join(shipped)}.")
        path = shipped[str(path)]
    with _running(path, f"The config file {path} failed"):
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path} must define get_config(), which returns a ConfigDict.")
    return config


def import_file(name: str) -> dict[str, Any]:
    """Runs a user's file as `python FILE` would, but not as `__main__`. Returns its names."""
    if not (path := user_path(name)).is_file():
        raise InputError(f"There is no file {path} to import.")
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    with _running(path, f"Importing {path} failed"):
        return runpy.run_path(str(path))


@contextlib.contextmanager
def _running(path: Path, summary: str) -> Iterator[None]:
    """Reports a failure in a user's file as an `InputError` that gives its line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        with explained(summary + (f" at line {lines[-1]}" if lines else "")):
            raise


def override(values: dict[str, Any], name: str, text: str) -> None:
    """Sets the field `name`, such as `train.steps`, in a config's nested dictionary."""
    section_name, _, field_name = name.partition(".")
    section, kind = find_field(Config, section_name, "").type, str  # a family parses custom fields
    if dataclasses.is_dataclass(section):
        kind = find_field(section, field_name, f"{section_name}.").type  # type: ignore[assignment]
    values.setdefault(section_name, {})[field_name] = parse_value(text, kind)


def chosen_values(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The config as a nested dictionary, less the contextual defaults that the user didn't choose.

    A section with every field came from `default_config`. In it, a field is chosen if it differs
    from its default, or was assigned.
    """
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"A config is a ConfigDict or a dictionary, not {config!r:.40}.")
    if isinstance(config, _Chosen):
        return config
    values = _Chosen(config.to_dict() if isinstance(config, ConfigDict) else config)
    for section, contextual in _CONTEXTUAL_DEFAULTS.items():
        fields, defaults = values.get(section), vars(getattr(Config, section))
        if isinstance(fields, Mapping) and fields.keys() == defaults.keys():
            assigned = getattr(config[section], "__dict__", {}).get("_assigned", ())
            if not isinstance(config[section], _RecordingDict):  # a copy's False must stand too
                assigned = FOR_DRAFTS
            values[section] = {
                name: value
                for name, value in fields.items()
                if name not in contextual or name in assigned or value != defaults[name]
            }
    return values
