"""The searches that only choose among finished texts, and what all searches share."""

import numpy as np
from flax import struct

from ssd_jax.config.rules import NOT_NEGATIVE, setting
from ssd_jax.sampling.search.scores import Scores


class Search(struct.PyTreeNode):
    """Chooses a sample from its candidates. A subclass declares its fields as a dataclass does."""

    max_surprise: float = setting(
        4.0,
        NOT_NEGATIVE,
        "A text is not fluent if a token's loss exceeds the head's entropy by over so many nats.",
    )

    def best(self, scores: Scores) -> int:
        """The index of the finished candidate that becomes the sample."""
        raise NotImplementedError


class BestOf(Search):
    """Draws `best_of` candidates, and keeps the one with the highest reward."""

    def best(self, scores: Scores) -> int:
        return int(np.argmax(scores.rewards))


class Retry(Search):
    """Draws up to `attempts` candidates, one at a time, and stops at the first that passes."""

    def best(self, scores: Scores) -> int:
        return int(np.argmin(scores.violations))
