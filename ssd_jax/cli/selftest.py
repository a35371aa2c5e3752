"""Checks ssd_jax on this machine's devices, in a few minutes and with no download.

It prints a report in Markdown, to paste into a bug report, and exits with 1 if a check fails.
"""

import importlib.metadata
import logging
import platform
import sys
import time
import traceback
from collections.abc import Sequence

from ssd_jax.cli import common
from ssd_jax.config.rules import between, check_value
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.text import plain_markdown

_LIBRARIES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers"
_NAMES = "parity", "training", "sharding", "verified", "guided", "attention"


def _parser() -> common.Parser:
    parser = common.Parser("selftest", __doc__, opens_models=False)
    add = parser.add_argument
    add("--only", nargs="+", choices=_NAMES, default=_NAMES, help="run only these checks")
    add("--model", default="demo", help="a copy of demo to check, in place of the bundled one")
    add("--devices", type=int, help="use this many virtual CPU devices, and not the real ones")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    import jax  # after --help

    import ssd_jax
    from ssd_jax import parallel
    from ssd_jax.cli import selftest_checks

    if args.devices is not None:
        parallel.use_virtual_devices(check_value("--devices", args.devices, int, between(1, 64)))
    logging.getLogger("ssd_jax").setLevel(logging.WARNING)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    print(f"ssd_jax {ssd_jax.__version__} on {parallel.describe()} ({jax.default_backend()})\n")
    print(f"Python {platform.python_version()} on {platform.platform()}, with {versions}\n")
    print("| Check | Result | Seconds, with compiling | Found |\n|---|---|---|---|", flush=True)
    failures = 0
    for name in args.only:
        began, result = time.perf_counter(), "passed"
        try:
            found = getattr(selftest_checks, name)(args.model)
        except Exception as error:  # the other checks may tell more
            if not isinstance(error, selftest_checks.Failed | InputError):
                traceback.print_exc()
            failures, result, found = failures + 1, "FAILED", str(error)[:300] or repr(error)
        seconds = time.perf_counter() - began
        print(f"| {name} | {result} | {seconds:.0f} | {plain_markdown(found)} |", flush=True)
    if failures:
        sys.exit(f"\n{failures} of {len(args.only)} checks failed.")
