"""Ends samples at stop strings, which it finds in the decoded text of any codec."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

from ssd_jax.data.words import join_words
from ssd_jax.protocols import Codec, Continuation, Sample


def stop_in(text: str, stops: Sequence[str]) -> int | None:
    """Where the first stop string to be completed begins. If two end together, the longer."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found)[1] if found else None


class StoppingCodec:
    """Another codec, whose samples are cut before their first stop string."""

    def __init__(self, codec: Codec, stops: Sequence[str]) -> None:
        self._codec, self._stops = codec, stops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codec, name)

    def check(self, text: Continuation) -> None:
        """Finishes a text that holds a stop string, at the token that completes the string."""

        def has_stop(count: int) -> bool:
            return stop_in(self._text_of(text, count), self._stops) is not None

        if has_stop(len(text.tokens)):
            del text.tokens[bisect.bisect_left(range(len(text.tokens)), True, key=has_stop) :]
            text.is_finished, text.ended = True, False  # `ended` would mean an end token

    def decode(self, continuation: Continuation) -> Sample:
        sample = self._codec.decode(continuation)
        if (at := stop_in(sample.text, self._stops)) is None:
            return sample
        text, words = sample.text[:at], sample.words

        def covers_text(count: int) -> bool:
            if words is None:
                return self._text_of(continuation, count).startswith(text)
            return join_words(words[:count]).startswith(text.strip())

        count = bisect.bisect_left(range(len(sample.tokens)), True, key=covers_text)
        kept: Any = {"tokens": sample.tokens[:count], "words": words and words[:count]}
        return dataclasses.replace(sample, text=text, ended=True, **kept)

    def _text_of(self, text: Continuation, count: int) -> str:
        return self._codec.decode(text.copy(tokens=text.tokens[:count])).text
