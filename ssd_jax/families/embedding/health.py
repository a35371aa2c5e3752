"""Detects two ways in which a Diffusion-LM's run fails while its loss still falls."""

from collections.abc import Iterator, Sequence

import numpy as np

from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.embedding.schedule import alpha_bars

_WORDS_COMPARED = 1000  # the commonest
_DEVIATIONS_APART = 4  # of σ_0. Any nearer, and x_0's own noise often crosses the midpoint.


def symptoms(network: Denoiser, samples: Sequence[str]) -> Iterator[str]:
    """Yields a warning if the embeddings have collapsed, and one if every sample is empty."""
    from scipy import spatial  # slow to import, and sampling doesn't need it

    table = np.asarray(network.embeddings.table)[:_WORDS_COMPARED]
    nearest = np.median(np.sort(spatial.distance.cdist(table, table))[:, 1])
    if nearest < (needed := _DEVIATIONS_APART * np.sqrt(1 - alpha_bars(network.config)[0])):
        yield (
            f"The embeddings have collapsed: a typical word is {nearest:.2g} from its nearest "
            f"neighbour, where rounding needs {needed:.2g}. Try embedding.normalized=true, "
            "a larger embedding.size or embedding.rounding_weight, or a lower learning rate."
        )
    if samples and not any(samples):
        yield (
            "Every sample is only padding. If that lasts, try a larger train.batch_size, "
            "a model.max_length nearer the texts' length, or embedding.rounding_weight=1."
        )
