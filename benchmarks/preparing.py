"""Times `python -m ssd_jax.prepare` on 100 MB and on 1 GB of made-up text, with its peak memory.

    python -m benchmarks.preparing [--config.tokenizer.kind=hub --config.tokenizer.name=...]

Run it on an idle machine, with 2 GB of disk to spare.
"""

import os
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

WORDS, WORDS_IN_A_DOCUMENT = 200_000, 500


def write_text(path: Path, size: int) -> None:
    """Words of 2 to 9 random letters, whose frequencies follow Zipf's law."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    words = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, WORDS)], object)
    frequencies = 1 / np.arange(1, WORDS + 1)
    with path.open("w") as file:
        while file.tell() < size:
            rows = rng.choice(words, (200, WORDS_IN_A_DOCUMENT), p=frequencies / frequencies.sum())
            file.writelines(" ".join(row) + ".\n" for row in rows)


def measure(size: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "text.txt"), size)
        flags = ["--config=quickstart", "--config.tokenizer.kind=bpe"]
        flags += [f"--config.data.path={folder}/text.txt", f"--config.data.cache={folder}/tokens"]
        clock = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "ssd_jax.prepare", *flags, *sys.argv[1:]])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("Preparing failed.")
        return {
            "MB of text": f"{size / 1e6:,.0f}",
            "Seconds": f"{time.perf_counter() - clock:.0f}",
            "CPU seconds": f"{usage.ru_utime + usage.ru_stime:.0f}",
            "Peak MB": f"{usage.ru_maxrss * 1024 / 1e6:.0f}",
        }


if __name__ == "__main__":
    print(tabulate([measure(size) for size in (10**8, 10**9)], headers="keys", tablefmt="github"))
