"""The entry point of `python -m ssd_jax.compare`."""

from ssd_jax.cli.common import run
from ssd_jax.cli.compare import main

if __name__ == "__main__":
    run(main)
