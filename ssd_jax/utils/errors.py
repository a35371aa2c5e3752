"""The error for a mistake that the user can fix, and helpers that word it."""

import contextlib
import os
import re
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input. The message gives the cause and the fix; commands show it with no traceback."""


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def _cause(error: Exception) -> str:
    for each in causes_of(error):
        # tensorstore names the system's error, such as a full disk, only after long paths.
        if code := re.search(r"os_error_code='(\d+)'", str(each)):
            return os.strerror(int(code[1]))
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextlib.contextmanager
def explained(summary: str, mend: str = "", kind: type[InputError] = InputError) -> Iterator[None]:
    """Reports any failure inside as an `InputError`: the `summary`, the cause, then the `mend`.

    For library calls on users' files: Orbax, safetensors and tokenizers raise many kinds of
    error, bare `Exception` among them.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = _cause(error)
        # By its name, since huggingface_hub is slow to import. transformers wraps it.
        if any(type(each).__name__ == "GatedRepoError" for each in causes_of(error)):
            cause = "it is gated"
            mend = "Accept its licence on its page on the Hub, and log in with `hf auth login`."
        raise kind(f"{summary}: {cause.rstrip('.')}. {mend}".strip()) from error


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes any `InputError` raised inside with `place`, such as a file and a line."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {str(error).rstrip('.')}.") from None
