"""Gives every notebook the repository's address, to install from and for its Colab link.

python notebooks/set_address.py https://github.com/OWNER/ssd_jax
"""

import argparse
import json
import re
from pathlib import Path

ADDRESS = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")
LINK = "[Open in Colab](https://colab.research.google.com/github/"


def set_address(path, repository, branch):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        line = f'REPOSITORY = "https://github.com/{repository}"'
        cell["source"] = [re.sub(r'^REPOSITORY = "[^"]*"', line, x) for x in cell["source"]]
    title, blank, *rest = notebook["cells"][0]["source"]
    rest = rest[2:] if rest[0].startswith(LINK) else rest
    link = f"{LINK}{repository}/blob/{branch}/notebooks/{path.name})\n"
    notebook["cells"][0]["source"] = [title, blank, link, blank, *rest]
    path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", help="such as https://github.com/OWNER/ssd_jax")
    parser.add_argument("--branch", default="main", help="the default branch (default: main)")
    args = parser.parse_args()
    if not (found := ADDRESS.fullmatch(args.address)):
        parser.error("Colab opens notebooks from GitHub, so give https://github.com/OWNER/NAME.")
    for path in Path(__file__).parent.glob("*.ipynb"):
        set_address(path, found[1], args.branch)


if __name__ == "__main__":
    main()
