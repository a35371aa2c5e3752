"""Runs a training step of the paper's config on one accelerator, and prints its peak memory.

    python -m benchmarks.paper_memory

Weights and tokens are random. Pieces are summed one at a time, so three stand for all of them.
"""

import jax
import numpy as np

import ssd_jax
from ssd_jax import parallel
from ssd_jax._config import check_config
from ssd_jax.data.dataset import Batch
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.training.step import Stepper

VOCAB, PIECES = 50265, 3


def main() -> None:
    if jax.default_backend() == "cpu" or jax.local_device_count() > 1:
        raise SystemExit("This needs exactly one accelerator.")
    config = check_config(ssd_jax.load_config("ssdlm_paper").to_dict())
    rows, length = config.train.batch_size // config.train.accumulation, config.model.max_length
    stepper = Stepper(SimplexObjective(config, VOCAB), config)
    take_step = parallel.train_step(stepper.compute_gradients, stepper.apply_gradients)

    tokens = np.random.default_rng(0).integers(VOCAB, size=(PIECES * rows, length))
    arrays = tokens, np.full(len(tokens), length), np.arange(len(tokens))
    batch = Batch(*(each.astype(np.int32) for each in arrays))
    state = parallel.replicate(jax.jit(stepper.init)({}))
    for _, on_devices in parallel.prefetch(lambda _: batch, range(2), PIECES):
        state, report = take_step(state, on_devices)
    loss, stats = float(report.loss), jax.local_devices()[0].memory_stats()
    print(
        f"{parallel.describe()}, pieces of {rows} rows, loss {loss:.2f}: "
        f"{stats['peak_bytes_in_use'] / 1e9:.1f} GB at most, of {stats['bytes_limit'] / 1e9:.1f}"
    )


if __name__ == "__main__":
    main()
