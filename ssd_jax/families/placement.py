"""Concentrates training and sampling on the noise levels at which tokens are decided."""

import numpy as np
from jaxtyping import Float

_UNIFORM_SHARE = 0.1  # of informative times, so that no noise level goes untrained


def chance_of_losing(lead: Float[np.ndarray, " n"], rivals: int) -> Float[np.ndarray, " n"]:
    """The chance that one of `rivals` outscores a token that leads by `lead` noise deviations."""
    from scipy import special  # slow to import, and a next-token head doesn't need it

    z = np.linspace(-8, 8, 321)  # the true token's own noise, integrated out
    beats_the_rest = np.exp(rivals * special.log_ndtr(z + lead[:, None]))
    return np.clip(1 - beats_the_rest @ special.softmax(-(z**2) / 2), 0, 1)


def informative(
    quantiles: Float[np.ndarray, " n"], corruption: Float[np.ndarray, " grid"]
) -> Float[np.ndarray, " n"]:
    """Maps quantiles to times by inverting `corruption`, which is given at evenly spaced times."""
    grid = np.linspace(0, 1, len(corruption))
    spread = (1 - _UNIFORM_SHARE) * corruption / corruption[-1] + _UNIFORM_SHARE * grid
    return np.interp(quantiles, spread, grid)
