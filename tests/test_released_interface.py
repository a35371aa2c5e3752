"""The public interface may grow, and must keep all that release 0.1.0 had.

`stored/v1/interface.json` is that release's record. Nothing here may use a private name.
"""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

import ssd_jax

TESTS = Path(__file__).parent
RELEASED = json.loads((TESTS / "stored/v1/interface.json").read_text(encoding="utf-8"))
UNKNOWN = "--no_such_flag"


def parameters_of(function):
    """Each public parameter's kind, its place if it can be passed by place, and its default."""
    found = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and not each.name.startswith("_"):
            kind = each.kind.name.lower()
            where = f" at {place}" if kind.startswith("positional") else ""
            default = "" if each.default is each.empty else f" = {each.default!r}"
            found[each.name] = kind + where + default
    return found


def fields_of(cls):
    is_dataclass = dataclasses.is_dataclass(cls)
    names = [each.name for each in dataclasses.fields(cls)] if is_dataclass else cls._fields
    return [name for name in names if not name.startswith("_")]


def typed(config):
    """Flat, and with types, since 1 == 1.0 == True."""
    return {
        f"{section}.{name}": (type(value).__name__, value)
        for section, fields in config.items()
        for name, value in fields.items()
    }


def assert_keeps(now, released):
    assert {name: now.get(name) for name in released} == released


def run(command, *arguments):
    module, *subcommand = command.split()
    importlib.import_module(f"ssd_jax.{module}").main([*subcommand, *arguments])


def refusal(command, *arguments):
    with pytest.raises(ssd_jax.InputError) as error:
        run(command, *arguments)
    return str(error.value)


def test_every_name_is_still_exported():
    assert set(RELEASED["names"]) <= set(ssd_jax.__all__)
    for name, kind in RELEASED["names"].items():
        assert callable(getattr(ssd_jax, name))
        assert inspect.isclass(getattr(ssd_jax, name)) == (kind == "class"), name
    assert isinstance(ssd_jax.__version__, str)
    assert issubclass(ssd_jax.InputError, ValueError)
    assert issubclass(ssd_jax.Draft, tuple)
    assert dataclasses.is_dataclass(ssd_jax.Sample) and dataclasses.is_dataclass(ssd_jax.Trajectory)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_call_still_means_the_same(name):
    owner, _, method = name.partition(".")
    function = getattr(ssd_jax, owner)
    now = parameters_of(getattr(function, method) if method else function)
    released = RELEASED["signatures"][name]
    required = {name for name, kind in released.items() if " = " not in kind}  # may gain a default
    assert_keeps({k: x.split(" = ")[0] if k in required else x for k, x in now.items()}, released)
    for added in now.keys() - released.keys():
        assert " = " in now[added] or now[added].startswith("var_"), f"{added} needs a default"


@pytest.mark.parametrize("name", RELEASED["fields"])
def test_fields_keep_their_order(name):
    released = RELEASED["fields"][name]
    assert fields_of(getattr(ssd_jax, name))[: len(released)] == released


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_attributes_keep_their_values(name):
    released = RELEASED["attributes"][name]
    opener = ssd_jax.load if name == "LanguageModel" else getattr(ssd_jax, name)
    instance = opener(TESTS / released["of"])
    assert isinstance(instance, getattr(ssd_jax, name))
    assert {key: repr(getattr(instance, key)) for key in released["reprs"]} == released["reprs"]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_the_help_still_lists_every_flag(command, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit) as stop:
        run(command, "--help")
    assert not stop.value.code
    listed = set(re.findall(r"--\w+(?:\.\w+)*", capsys.readouterr().out))
    released = RELEASED["commands"][command]
    overrides = {
        f"--config.{section}.{name}"
        for section in released["overrides"]
        for name in RELEASED["config"][section]
    }
    assert not ({use.split()[0] for use in released["uses"]} | overrides) - listed


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_flag_still_takes_what_it_took(command):
    """An unknown flag stops the command before any work, and must be its only complaint."""
    released = RELEASED["commands"][command]
    complaint = refusal(command, *released["required"], UNKNOWN)
    assert UNKNOWN in complaint
    for use in released["uses"]:
        assert refusal(command, *released["required"], *use.split(), UNKNOWN) == complaint, use


def test_every_config_field_keeps_its_type_and_default():
    changed = {"sample.projection": ("str", "auto")}  # as the changelog says
    assert_keeps(typed(ssd_jax.default_config().to_dict()), typed(RELEASED["config"]) | changed)


def test_every_config_field_can_still_be_set_to_each_of_its_choices(tmp_path):
    """A work directory that is a file stops training once the config has been checked."""
    (file := tmp_path / "file").touch()
    start = "train", "--config=quickstart", f"--workdir={file}"
    complaint = refusal(*start)
    assert str(file) in complaint
    assert refusal(*start, "--config.model.norm=neither") != complaint
    defaults = [f"{name}={value}" for name, (_, value) in typed(RELEASED["config"]).items()]
    for settings in [defaults, *map(str.split, RELEASED["choices"])]:
        assert refusal(*start, *(f"--config.{each}" for each in settings)) == complaint, settings
