"""The families that `compare` trains, and the settings at which it samples from each."""

from typing import Any, NamedTuple

_UNCUT = {"top_p": 1.0, "min_p": 0.0}  # since a Diffusion-LM has no such cuts


class Line(NamedTuple):
    """One line of the plot, with a point for each count of steps."""

    title: str
    settings: dict[str, Any]
    steps: tuple[int, ...] = ()


BASELINES = {
    "ssd-lm": [Line("SSD-LM", _UNCUT | {"tolerance": 0.0}, (1, 2, 4, 8))],
    "diffusion-lm": [Line("Diffusion-LM", {}, (8, 16, 32, 64))],
    "masked": [
        Line("masked", _UNCUT, (2, 4, 8, 64)),
        Line("masked, confidence", _UNCUT | {"unmasking": "confidence"}, (2, 4, 8)),
    ],
    "autoregressive": [Line("autoregressive", _UNCUT)],
}
