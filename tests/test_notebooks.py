import contextlib
import http.client
import re

import nbformat
import pytest
from forks import Fork
from helpers import (
    AUTOREGRESSIVE,
    ONE_LAYER,
    PLAIN,
    TESTS,
    finish,
    free_port,
    random_model,
    tiny_config,
)
from jupyter_client import BlockingKernelClient

import ssd_jax


@contextlib.contextmanager
def kernel(folder):
    """A client of a new Jupyter kernel, which works in `folder`."""
    client = BlockingKernelClient(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    client.write_connection_file()
    command = "-m", "ipykernel_launcher", "-f", client.connection_file
    process = Fork(*command, cwd=folder, IPYTHONDIR=str(folder / "ipython"))
    try:
        client.start_channels(hb=False)  # on a busy machine a late heartbeat would pass for death
        client.wait_for_ready(timeout=120)
        yield client
    finally:
        client.stop_channels()
        process.kill()
        finish(process)


def run(name, folder, **changes):
    """Runs every cell but the playground's.

    Each of `changes` is code to run just after its name is assigned or called.
    Gives what the notebook printed, and its pictures.
    """
    notebook = nbformat.read(TESTS.parent / "notebooks" / name, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells = [cell for cell in cells if "playground" not in cell.metadata.get("tags", [])]
    for variable, code in changes.items():
        line = re.compile(rf"^{variable}( = |\().*", re.MULTILINE)
        (cell,) = (each for each in cells if line.search(each.source))
        end = line.search(cell.source).end()
        cell.source = f"{cell.source[:end]}\n{code}{cell.source[end:]}"
    messages = []
    with kernel(folder) as client:
        for cell in cells:
            reply = client.execute_interactive(
                cell.source, output_hook=messages.append, timeout=600
            )
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    outputs = [each["content"] for each in messages]
    printed = "".join(each.get("text", "") for each in outputs)
    return printed, [each for each in outputs if "image/svg+xml" in each.get("data", {})]


def test_sample_and_steer(tmp_path, shallow_classifier):
    printed, pictures = run(
        "sample_and_steer.ipynb",
        tmp_path,
        CLASSIFIER=f"CLASSIFIER = {str(shallow_classifier)!r}",
    )
    samples = re.findall("^The Eagle is.+", printed, re.MULTILINE)
    assert len(samples) >= 16 and len(pictures) == 1
    assert all("riverside" in text.lower() for text in samples[-4:])


@pytest.mark.playground
def test_the_playground_opens_below_its_cell(tmp_path, shallow_classifier):
    pytest.importorskip("gradio")
    cells = nbformat.read(TESTS.parent / "notebooks/sample_and_steer.ipynb", as_version=4).cells
    cell = cells[-1].source.replace("launch(", f"launch(port={(port := free_port())}, ")
    code = f"{cells[2].source}\nCLASSIFIER = {str(shallow_classifier)!r}\n{cell}"
    messages = []
    with kernel(tmp_path) as client:
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=600)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        shown = "".join(x["content"].get("data", {}).get("text/html", "") for x in messages)
        assert f'<iframe src="http://127.0.0.1:{port}/"' in shown
        server = http.client.HTTPConnection("127.0.0.1", port)
        server.request("GET", "/")
        assert b"ssd_jax playground" in server.getresponse().read()


def test_train_on_your_text(tmp_path):
    smaller = f"config.model.layers, config.data.toy_documents = 1, 500; config.update({PLAIN})"
    printed, pictures = run("train_on_your_text.ipynb", tmp_path, STEPS="STEPS = 2", config=smaller)
    assert "step 2/2" in printed and len(pictures) == 1
    assert ssd_jax.load(next(tmp_path.glob("model_*"))).vocab_size > 50


def test_control_diffusion_lm(tmp_path):
    quick = "SETTINGS.update(num_samples=1, steps=2, batch_size=1)"
    printed, pictures = run("control_diffusion_lm.ipynb", tmp_path, SETTINGS=quick)
    controls = set(re.findall(r"^([\w,]+): ", printed, re.MULTILINE))
    assert controls >= {"attribute", "pos", "tree", "span", "length", "infill"} and pictures


def test_prompt_to_response(tmp_path):
    smaller = "config.model.layers, config.data.validation_fraction = 1, 0.002"
    smaller += "; config.diffusion.self_conditioning = False"
    changes = {"STEPS": "STEPS = 2", "config.sample.update": smaller}
    printed, _ = run("prompt_to_response.ipynb", tmp_path, **changes)
    assert re.search("Aromi .*Italian", printed) and "chrF" in printed and "black →" in printed


def test_start_from_a_causal_model(tmp_path):
    config = tiny_config(AUTOREGRESSIVE, ONE_LAYER, model={"max_length": 32})
    random_model(config).save(tmp_path / "base")
    changes = {"BASE": "BASE = 'base'", "STEPS": "STEPS = 2"}
    printed, _ = run("start_from_a_causal_model.ipynb", tmp_path, **changes)
    before, after = re.findall("calls: (.*)", printed)
    assert before == after and "frozen" in printed
