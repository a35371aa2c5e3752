"""The sizes that both sides run at, and the work that a step has to do."""

from collections.abc import Callable
from typing import NamedTuple

CONTEXT, BLOCK, WINDOW, TOP_P, SCALE = 100, 25, 200, 0.9, 5.0
MEAN_TRAINING_CONTEXT = (1 + WINDOW - BLOCK) // 2  # the paper draws it uniformly


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    vocab: int = 50265

    @property
    def body(self) -> int:
        """Weights in the layers' matrices."""
        return 12 * self.layers * self.width**2

    @property
    def unread(self) -> int:
        """Of those, the ones that a token skips if only its last keys and values are needed."""
        return 10 * self.width**2

    @property
    def table(self) -> int:
        return self.vocab * self.width


SHAPES = {
    "tiny": (Shape(1, 32, 2, 2500), Shape(1, 16, 2, 2500)),  # to try the benchmark itself
    "base": (Shape(12, 768, 12), Shape(6, 768, 12)),
    "large": (Shape(24, 1024, 16), Shape(6, 768, 12)),
}


class Setting(NamedTuple):
    size: str
    batch: int
    dtype: str
    steps: int  # of sampling, in one timed run

    @property
    def model(self) -> Shape:
        return SHAPES[self.size][0]

    @property
    def classifier(self) -> Shape:
        return SHAPES[self.size][1]

    @property
    def updates(self) -> int:
        """Training steps in one timed run."""
        return max(self.steps // 8, 1)


class Work(NamedTuple):
    """The least that a step needs. Attention's scores and all but matrix products are left out."""

    flops: float
    bytes: float  # of matrices, read once for each pass

    @classmethod
    def of(cls, setting: Setting, *passes: tuple[float, float], skipped: float = 0) -> "Work":
        """Each pass is a count of weights, and of the tokens in a row that go through them.

        `skipped` is the part of those products that is never computed.
        """
        flops = 2 * setting.batch * (sum(weights * tokens for weights, tokens in passes) - skipped)
        size = 2 if setting.dtype == "bfloat16" else 4
        return cls(flops, size * sum(weights for weights, _ in passes))


def guide_passes(setting: Setting) -> list[tuple[int, int]]:
    return 2 * [(setting.classifier.body + setting.classifier.table, BLOCK)]


class Job(NamedTuple):
    run: Callable[[], object]  # returns once the device is done
    steps: int  # in one run
    work: Work  # of one step
    trained_tokens: int = 0  # in one step
