"""Runs notebooks in an empty folder, and saves what they print and show. It needs nbclient.

python notebooks/save_outputs.py notebooks/*.ipynb
"""

import sys
import tempfile

import nbclient
import nbformat


def save_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        # The playground's output is a frame round a running server, which a reader doesn't have.
        settings = {"skip_cells_with_tag": "playground", "record_timing": False}
        nbclient.execute(notebook, cwd=folder, coalesce_streams=True, **settings)
    for cell in (each for each in notebook.cells if each.cell_type == "code"):
        # Progress bars and warnings are left out, since they tell of the machine that ran it.
        cell.outputs = [
            x
            for x in cell.outputs
            if x.output_type == "execute_result" or x.get("name") == "stdout"
        ]
        for output in cell.outputs:
            if "image/svg+xml" in output.get("data", {}):  # its text is a long list of tokens
                del output.data["text/plain"]
    notebook.metadata = metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        save_outputs(each)
