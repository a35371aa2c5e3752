"""A score of whole texts with a name and a checksum: an encoder's, or a function in a file."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class TextScore:
    name: str
    function: Callable[[Any], Any]
    checksum: Callable[[], int]  # of its weights or its file, for a resumed job to compare
    goal: float = math.inf  # the log-probability at which a label counts as met

    def __call__(self, texts: Sequence[str]) -> Any:
        return self.function(texts)

    @property
    def has_goal(self) -> bool:
        return self.goal < math.inf

    def distances(self, scores: Float[np.ndarray, " texts"]) -> Float[np.ndarray, " texts"]:
        """How far each score is below the goal, in log odds, which tell 0.99 from 0.999."""
        log_probs = np.append(np.minimum(scores, self.goal, dtype=float), self.goal)
        odds = log_probs - np.log(-np.expm1(log_probs))
        return odds[-1] - odds[:-1]
