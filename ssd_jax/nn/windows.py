"""How a next-token model reads text that is longer than its window."""

from typing import TypeVar

Index = TypeVar("Index")  # an int, or an array of them


def stride_of(window: int) -> int:
    return window // 2


def context_start(index: Index, window: int) -> Index:
    """The index of the first token that is seen when the token at `index` is predicted.

    The window moves half its length at a time, so that one pass serves many tokens. It depends on
    the index alone, so scoring and sampling define the same distribution over long texts.
    """
    stride = stride_of(window)
    return (index >= window) * ((index - window) // stride + 1) * stride  # type: ignore[operator, return-value]
