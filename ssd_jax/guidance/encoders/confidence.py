"""How sure a classifier must be of a label, for a text to count as having it.

No one probability suits all classifiers. A calibrated one may seldom pass 0.95, and an
overconfident one gives 0.999 to text that doesn't lean at all. Neutral sentences tell them apart.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

_LEAST_CONFIDENCE = 0.8
# A text's log odds must be so many times the neutral sentences' widest swing, or else so many times
# their swing the other way.
_OF_WIDEST, _OF_OPPOSITE = 1.1, 2.0
_NEUTRAL = (
    *("The meeting is on Tuesday.", "She opened the door.", "The box is on the table."),
    *("It has four wheels.", "He walked to the station.", "The river runs north."),
    *("They live in a town.", "The report has ten pages.", "I ordered the soup."),
    *("The shop opens at nine.", "We took the second road.", "The wall is made of brick."),
    *("The film is about a family.", "There are two windows.", "The train stops here."),
    *("Her brother is a teacher.", "It was sent by post.", "The room has a desk."),
    *("Water boils when heated.", "The list is in order of date.", "I read the first chapter."),
    *("The price includes tax.", "Turn left at the corner.", "The garden is behind the house."),
)


def default_confidence(log_probs: Callable[[Sequence[str]], Float[np.ndarray, " texts"]]) -> float:
    """Only a swing both ways is overconfidence: neutral text is rightly sure to be not toxic."""
    odds = special.logit(np.exp(np.asarray(log_probs(_NEUTRAL), float))).clip(-20, 20)
    opposite, widest = sorted([odds.max(), -odds.min()])
    enough = min(_OF_WIDEST * widest, _OF_OPPOSITE * opposite)
    return max(_LEAST_CONFIDENCE, float(special.expit(enough)))
