"""Prints the memory that a training step of the paper's config needs on one device.

    python -m benchmarks.paper_memory

It compiles the step, and prints the compiler's plan. On an accelerator it also runs the step, with
random weights and tokens. Pieces are summed one at a time, so three stand for all of them.
"""

from typing import Any

import jax
import numpy as np

import ssd_jax
from ssd_jax import parallel
from ssd_jax._config import check_config
from ssd_jax.data.dataset import Batch
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.training.step import Stepper

VOCAB, PIECES = 50265, 3
# For a CPU, XLA drops the barriers that put off remat's second pass, and so saves no memory.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def main() -> None:
    if jax.local_device_count() > 1:
        raise SystemExit("This needs exactly one device to be visible.")
    config = check_config(ssd_jax.load_config("ssdlm_paper").to_dict())
    rows, length = config.train.batch_size // config.train.accumulation, config.model.max_length
    stepper = Stepper(SimplexObjective(config, VOCAB), config)
    take_step: Any = parallel.train_step(stepper.compute_gradients, stepper.apply_gradients)

    tokens = np.random.default_rng(0).integers(VOCAB, size=(PIECES * rows, length))
    arrays = tokens, np.full(len(tokens), length), np.arange(len(tokens))
    batch = Batch(*(each.astype(np.int32) for each in arrays))
    [(_, on_device)] = parallel.prefetch(lambda _: batch, range(1), PIECES)
    on_cpu = jax.default_backend() == "cpu"
    lowered = take_step.lower(jax.eval_shape(stepper.init, {}), on_device)
    step = lowered.compile(KEEP_BARRIERS if on_cpu else None)
    plan = step.memory_analysis()
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    print(
        f"{parallel.describe()}, pieces of {rows} rows: the plan is {kept / 1e9:.1f} GB of state "
        f"and {plan.temp_size_in_bytes / 1e9:.1f} GB of working memory.",
        flush=True,
    )
    if not on_cpu:
        _, report = step(parallel.replicate(jax.jit(stepper.init)({})), on_device)
        loss, stats = float(report.loss), jax.local_devices()[0].memory_stats()
        print(f"The loss is {loss:.2f}, and the peak {stats['peak_bytes_in_use'] / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
