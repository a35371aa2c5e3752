"""The notebooks' first code cell, with stand-ins for pip and for the search for packages."""

import importlib.util
import json
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

CLONE = Path(__file__).resolve().parent.parent
INSTALLED = ModuleSpec("ssd_jax", None, origin="ssd_jax/__init__.py")


def setup_cell(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.fixture
def installs(monkeypatch):
    """Runs the cell in a folder, with only the `found` packages. Returns what it gave to pip."""

    def run(folder, repository="", **found):
        source = setup_cell(CLONE / "notebooks" / "sample_and_steer.ipynb")
        source, commands = source.replace('REPOSITORY = ""', f"REPOSITORY = {repository!r}"), []
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(importlib.util, "find_spec", found.get)
            patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
            exec(source, {})
        assert all(each[:4] == [sys.executable, "-m", "pip", "install"] for each in commands)
        return [each[-1] for each in commands]

    return run


def test_all_notebooks_have_the_same_cell():
    assert len({setup_cell(each) for each in CLONE.glob("notebooks/*.ipynb")}) == 1


def test_an_installed_package_is_left_alone(installs, tmp_path):
    assert installs(tmp_path, ssd_jax=INSTALLED) == []


def test_a_clone_is_installed(installs):
    assert installs(CLONE / "notebooks") == [str(CLONE)]
    assert installs(CLONE / "notebooks", libtpu=True) == [f"{CLONE}[tpu]"]
    assert installs(CLONE / "notebooks", jax_cuda12_plugin=True) == [f"{CLONE}[cuda]"]


def test_a_folder_named_ssd_jax_is_not_taken_for_the_package(installs):
    assert installs(CLONE / "notebooks", ssd_jax=ModuleSpec("ssd_jax", None)) == [str(CLONE)]


def test_elsewhere_it_says_what_to_fill_in(installs, tmp_path):
    with pytest.raises(RuntimeError, match=r"^Set REPOSITORY [^\n]+$"):
        installs(tmp_path)
    address = "https://example.invalid/ssd_jax"
    assert installs(tmp_path, address) == [f"ssd_jax @ git+{address}"]
