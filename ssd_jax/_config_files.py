"""Configs as users hold them: `ConfigDict`s, config files and command-line overrides."""

import contextlib
import dataclasses
import os
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ssd_jax._config import Config, find_field
from ssd_jax._errors import InputError, explained


def default_config() -> ConfigDict:
    """Every field at its default: what a config file starts from."""
    return ConfigDict(dataclasses.asdict(Config()))


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries configs/ inside the package; a checkout has it alongside.
    folder = package / "_configs" if (package / "_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name_or_path: str | os.PathLike[str]) -> ConfigDict:
    """Runs a config file's `get_config()`. Takes a path, or a shipped config's name."""
    path, shipped = Path(name_or_path).expanduser(), shipped_configs()
    if not path.is_file():
        if str(path) not in shipped:
            raise InputError(f"No config {path}. Give a file, or one of: {', '.join(shipped)}.")
        path = shipped[str(path)]
    with explained(f"The config file {path} failed"):
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path} must define get_config(), which returns a ConfigDict.")
    return config


def parse_value(text: str, kind: Any) -> Any:
    """Reads command-line text as `kind`. What won't parse stays text, for the checks to name."""
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        return kind(text)
    return text


def override(values: dict[str, Any], name: str, text: str) -> None:
    """Sets the field `name`, such as `train.steps`, in a config's nested dictionary."""
    section_name, _, field_name = name.partition(".")
    section = find_field(Config, section_name, "").type
    field = find_field(section, field_name, f"{section_name}.")
    values.setdefault(section_name, {})[field_name] = parse_value(text, field.type)
