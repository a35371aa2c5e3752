"""Writes the sentences of E2E's training set on which `demo` finishes its training.

    python -m benchmarks.sound_e2e trainset.csv sound.txt

Over a quarter of E2E's sentences have a fault of grammar or sense. `sound_e2e_rows.txt` has the
numbers, from 0, of rows that are model-labelled as having none, and no slip of punctuation. They
come from 28,542 distinct sentences that have at most 36 words, end in a full stop and passed a few
other surface checks.
"""

import argparse
import csv
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainset", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    with args.trainset.open(encoding="utf-8", newline="") as file:
        texts = [" ".join(row["ref"].split()) for row in csv.DictReader(file)]
    numbers = Path(__file__).with_name("sound_e2e_rows.txt").read_text().split()
    with args.output.open("x", encoding="utf-8") as file:
        file.writelines(f"{texts[int(number)]}\n" for number in numbers)


if __name__ == "__main__":
    main()
