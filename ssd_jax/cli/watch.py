"""Redraws a block in the terminal as it is denoised."""

import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.protocols import Continuation, Frame
from ssd_jax.utils.text import printable

_SECONDS_A_FRAME = 0.04  # a small model would otherwise be done before the eye could follow
_MOST_CHARACTERS_BEFORE = 600


class Screen:
    """A watcher that draws one sample at a time. `Text` keeps rich from parsing it as markup."""

    def __init__(self, tokenizer: Tokenizer, text_before: Callable[[int], str]) -> None:
        self._tokenizer, self._text_before = tokenizer, text_before
        self._live = Live(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._last: Frame | None = None
        self._written: list[int] = []
        self._sample, self._drawn_at = 0, 0.0

    def begin(self, continuations: Sequence[Continuation]) -> None:
        self._sample = continuations[0].sample  # of particles, only the first is drawn
        self._last, self._written = None, list(continuations[0].tokens)

    def __call__(self, frame: Frame) -> None:
        if frame.sample != self._sample:
            return
        last, self._last = self._last, frame
        if last and last.block != frame.block:
            self._written += last.tokens
        before = self._text_before(frame.prompt) + self._tokenizer.decode(self._written)
        text = Text(printable(before[-_MOST_CHARACTERS_BEFORE:]))
        for position, token in enumerate(frame.tokens):
            unchanged = last and frame.step and last.tokens[position : position + 1] == [token]
            text.append(printable(self._tokenizer.piece(token)), "green" if unchanged else "dim")
        text.append(f"\nblock {frame.block + 1}, step {frame.step + 1}", "dim")

        time.sleep(max(self._drawn_at + _SECONDS_A_FRAME - time.monotonic(), 0))
        self._live.start()
        self._live.update(text, refresh=True)
        self._drawn_at = time.monotonic()

    def clear(self) -> None:
        self._live.stop()
