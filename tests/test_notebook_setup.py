"""The notebooks as they are stored, and their first code cell, with a stand-in for pip."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

CLONE = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(CLONE.glob("notebooks/*.ipynb"))
INSTALLED = ModuleSpec("ssd_jax", None, origin="ssd_jax/__init__.py")


def setup_cell(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.fixture
def installs(monkeypatch):
    """Runs the cell in a folder, with only the `found` packages. Returns what it gave to pip."""

    def run(folder, repository="", **found):
        source = setup_cell(CLONE / "notebooks" / "sample_and_steer.ipynb")
        source, commands = re.sub('REPOSITORY = ".*?"', f"REPOSITORY = {repository!r}", source), []
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(importlib.util, "find_spec", found.get)
            patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
            exec(source, {})
        assert all(each[:4] == [sys.executable, "-m", "pip", "install"] for each in commands)
        return [each[-1] for each in commands]

    return run


def test_all_notebooks_have_the_same_cell():
    assert len({setup_cell(each) for each in NOTEBOOKS}) == 1


def test_an_installed_package_is_left_alone(installs, tmp_path):
    assert installs(tmp_path, ssd_jax=INSTALLED) == []


def test_a_clone_is_installed(installs):
    assert installs(CLONE / "notebooks") == [str(CLONE)]
    assert installs(CLONE / "notebooks", "https://example.invalid/ssd_jax") == [str(CLONE)]
    assert installs(CLONE / "notebooks", libtpu=True) == [f"{CLONE}[tpu]"]
    assert installs(CLONE / "notebooks", jax_cuda12_plugin=True) == [f"{CLONE}[cuda]"]


def test_a_folder_named_ssd_jax_is_not_taken_for_the_package(installs):
    assert installs(CLONE / "notebooks", ssd_jax=ModuleSpec("ssd_jax", None)) == [str(CLONE)]


def test_elsewhere_it_says_what_to_fill_in(installs, tmp_path):
    with pytest.raises(RuntimeError, match=r"^Set REPOSITORY [^\n]+$"):
        installs(tmp_path)
    address = "https://example.invalid/ssd_jax"
    assert installs(tmp_path, address) == [f"ssd_jax @ git+{address}"]


def test_one_command_gives_every_notebook_the_address_and_its_colab_link(tmp_path):
    folder = shutil.copytree(CLONE / "notebooks", tmp_path / "notebooks")
    command = [sys.executable, folder / "set_address.py"]
    for address in ("https://github.com/old/name", "https://github.com/lab/ssd_jax.git"):
        subprocess.run([*command, address], check=True)
    for path in NOTEBOOKS:
        text = (folder / path.name).read_text(encoding="utf-8")
        link = (
            f"https://colab.research.google.com/github/lab/ssd_jax/blob/main/notebooks/{path.name}"
        )
        assert re.findall(r"\[Open in Colab\]\((.*?)\)", text) == [link] and "old/name" not in text
        assert 'REPOSITORY = "https://github.com/lab/ssd_jax"' in setup_cell(folder / path.name)
    refused = subprocess.run([*command, 'lab/"x'], capture_output=True, text=True)
    assert refused.returncode and "give https://github.com/OWNER/NAME" in refused.stderr


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_the_small_outputs_of_one_run_in_order(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    cells = [x for x in cells if x["cell_type"] == "code" and not x["metadata"].get("tags")]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert cells[-1]["outputs"] and path.stat().st_size < 100_000


def test_the_first_notebook_installs_what_the_playgrounds_extra_does():
    project = tomllib.loads((CLONE / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    text = (CLONE / "notebooks/sample_and_steer.ipynb").read_text(encoding="utf-8")
    assert re.findall(r"gradio[<>=][^\\]*", text) == project["optional-dependencies"]["playground"]
