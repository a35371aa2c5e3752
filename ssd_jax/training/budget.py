"""A run's time budget. It counts the clock's time in the loop, with compiling and evaluating."""

import math
import time

from ssd_jax.config.sections import Config


class TimeBudget:
    def __init__(self, config: Config, spent: float) -> None:
        """`spent` is the minutes that the run had used before it was resumed."""
        self._train, self._decay = config.train, config.optimizer.decay
        self._began = time.monotonic() - 60 * spent

    @property
    def spent(self) -> float:
        return (time.monotonic() - self._began) / 60

    @property
    def is_spent(self) -> bool:
        return 0 < self._train.minutes <= self.spent

    def progress(self, steps_taken: int) -> float:
        """From 0 to 1, by whichever of the two limits is nearer."""
        by_time = self.spent / self._train.minutes if self._train.minutes else 0
        return min(max(steps_taken / self._train.steps, by_time), 1)

    def rate_share(self, steps_taken: int) -> float:
        """What multiplies the learning rate. With no budget, the optimizer decays it."""
        done = self.progress(steps_taken) if self._train.minutes else 0
        shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "none": 1}
        return shares[self._decay]
