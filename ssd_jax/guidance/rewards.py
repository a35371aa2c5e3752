"""A reward is any function from a list of texts to numbers. It needs no gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from ssd_jax import parallel
from ssd_jax.guidance.guide import Guide, spec_of
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.utils.errors import InputError

Reward = Callable[[list[str]], Any]


def as_reward(given: Reward | Guide) -> Reward:
    """A classifier's or an embedder's guide is a reward too."""
    if isinstance(given, Guide):
        if score := spec_of(given).text_score:
            return score
        raise InputError(
            "A Guide of your own scores a draft, and a reward scores texts. "
            "Give it in guides, or write a function of a list of texts."
        )
    if not callable(given):
        raise InputError(
            "A reward is a function of a list of texts, or classifier.reward(label), "
            f"and not {given!r:.60}."
        )
    return given


def total_reward(rewards: Sequence[Reward], texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
    """The sum of the rewards. Each is called once, on the distinct texts."""
    distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    totals = np.zeros(len(distinct))
    with parallel.failing_together():
        if parallel.is_first():  # processes must agree, and a reward may be random or costly
            totals = sum((_called(x, list(distinct)) for x in rewards), totals)
    totals = np.array(parallel.from_each_process(totals.tolist())[0])
    return totals[[distinct[text] for text in texts]]


def _called(reward: Reward, texts: list[str]) -> Float[np.ndarray, " texts"]:
    name = getattr(reward, "__name__", type(reward).__name__)
    name = f"The reward {reward.name if isinstance(reward, TextScore) else name}"
    try:
        given = reward(list(texts))
        given = list(given) if hasattr(given, "__next__") else given  # as `map` returns
    except Exception as error:
        raise InputError(
            f"{name} raised {type(error).__name__}: {error}. It gets a list of texts, which may be "
            f"unfinished or empty, and the first was {texts[0]!r:.100}."
        ) from error
    try:
        values = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a tensor that NumPy can't read
        values = np.asarray(None)
    if values.shape != (len(texts),) or not np.can_cast(values.dtype, float, "same_kind"):
        raise InputError(
            f"{name} must give a number for each of its {len(texts)} texts, "
            f"and gave {given!r:.100}."
        )
    values = values.astype(float)
    if (is_bad := ~(values < np.inf)).any():
        raise InputError(
            f"{name} gave {values[is_bad][0]} for {texts[is_bad.argmax()]!r:.100}. It must give a "
            "number for each text, not NaN: a finite one, or -inf to rule the text out."
        )
    return values
