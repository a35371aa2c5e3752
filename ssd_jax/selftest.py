"""The entry point of `python -m ssd_jax.selftest`."""

from ssd_jax.cli.common import run
from ssd_jax.cli.selftest import main

if __name__ == "__main__":
    run(main)
