"""What the commands share: how they log, print and fail."""

import argparse
import atexit
import gc
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ssd_jax.config.files import import_file
from ssd_jax.data.files import JSON_LINES
from ssd_jax.utils.errors import InputError, causes_of
from ssd_jax.utils.text import printable

_TO_SAVE_MEMORY = {
    "train": "Lower train.batch_size, train.rows_at_once or model.max_length, or set model.remat.",
    "sample": "Lower --batch_size or --max_new_tokens, or set --dtype bfloat16.",
    "sweep": "Lower --batch_size or --max_new_tokens, or give a smaller --judge.",
    "evaluate": "Give a smaller --judge or --classifier, or --judge none, or fewer samples.",
}


class _Import(argparse.Action):
    """Runs a user's file when its flag is read, so that a config can name what it registers."""

    def __call__(self, parser: Any, args: Any, name: Any, flag: str | None = None) -> None:
        import_file(name)


class Parser(argparse.ArgumentParser):
    """Reports a bad flag as an `InputError`. A command that opens a model also takes --import."""

    def __init__(self, command: str, description: str | None, opens_models: bool = True) -> None:
        super().__init__(
            f"python -m ssd_jax.{command}",
            description=description,
            allow_abbrev=False,  # an abbreviation would break when a flag is added
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if opens_models:
            self.add_argument(
                "--import",
                action=_Import,
                default=argparse.SUPPRESS,
                metavar="FILE.py",
                help="run this file first, to register a family, schedule, transition or loss",
            )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def prepare_output(path: Path, overwrite: bool, json_lines: bool = False) -> None:
    """Checks, before any work, that the output file may be written, and creates its folder."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if json_lines and path.suffix.lower() not in JSON_LINES:
        raise InputError(f"{path} would hold JSON Lines, so give it a name that ends in .jsonl.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give another name, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the progress bar swaps it to print above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Hides the useless tracebacks that Orbax's other writes add when one of them fails."""
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def _is_out_of_memory(error: BaseException) -> bool:
    """tensorstore also says RESOURCE_EXHAUSTED, of a full disk or a bucket's quota."""
    if type(error).__name__ == "JaxRuntimeError":
        return bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))
    is_xlas = re.match(r"RESOURCE_EXHAUSTED: .*(Out of memory|allocating|to allocate) ", str(error))
    return bool(is_xlas) or isinstance(error, MemoryError)


def _out_of_memory(failure: BaseException, command: str) -> str | None:
    """The message for an allocation that failed in XLA or NumPy, if one caused `failure`."""
    if not (error := next(filter(_is_out_of_memory, causes_of(failure)), None)):
        return None
    asked = ""
    if size := re.search(r"(\d[\d.]*) ?(bytes|[KMGTPE]i?B?)\b", str(error)):
        shown = f"{float(size[1]) / 1e9:,.2f} GB" if size[2] == "bytes" else size[0]
        asked = f" for another {shown}"
    return f"There is not enough memory{asked}. {_TO_SAVE_MEMORY.get(command, '')}".strip()


def run(main: Callable[[], None]) -> None:
    """Runs a command. A user's mistake ends in a message, and a bug in a traceback."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    logger = logging.getLogger("ssd_jax")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    for name in ("absl", "asyncio"):  # Orbax logs a traceback for each error that it also raises
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable
    gc.set_threshold(100_000, 20, 100)  # importing and tracing make millions of lasting objects
    atexit.register(gc.freeze)  # and collecting them all at the end would be wasted
    try:
        main()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        message = _out_of_memory(error, main.__module__.rpartition(".")[2])
        if not (message or isinstance(error, InputError | OSError)):
            raise
        sys.exit(f"error: {printable(message or str(error))}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
