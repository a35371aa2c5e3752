"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from typing import Any, NoReturn, Self

from ssd_jax import parallel


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None
        self._handlers_before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # With several processes JAX has SIGTERM, and tells them all.
        numbers = [signal.SIGINT, signal.SIGTERM] if parallel.is_alone() else [signal.SIGINT]
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self._handlers_before = {each: signal.signal(each, self._note) for each in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if not parallel.is_alone():
            os.kill(os.getpid(), signal.SIGTERM)
        elif number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C doesn't wait
        else:
            self._signal = number

    def is_due(self) -> bool:
        """Every process asks after every step."""
        return self._signal is not None if parallel.is_alone() else parallel.agree_to_stop()

    def exit(self) -> NoReturn:
        """Ends as the signal would have."""
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)
