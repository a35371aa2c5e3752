"""Serves a web page on which to watch, steer, constrain and edit text, until Ctrl-C."""

import contextlib
import threading
from collections.abc import Sequence

from ssd_jax.cli import common
from ssd_jax.playground import launch


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser("playground", __doc__, opens_models=False)
    add = parser.add_argument
    for flag, default in (("model", "the bundled ones"), ("classifier", "SST-2 DistilBERT")):
        meaning = f"a {flag} that the page may use; may be repeated (default: {default})"
        add(f"--{flag}", action="append", default=[], help=meaning)
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="(default: the first free one from 7860)")
    args = parser.parse_args(argv)
    page = launch(args.model, args.classifier, host=args.host, port=args.port)
    with contextlib.closing(page):
        print(f"The playground is at {page.url} until you press Ctrl-C.", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    common.run(main)
