"""Exports a run or a model as a portable folder: safetensors, config and tokenizer."""

from collections.abc import Sequence

import ssd_jax
from ssd_jax import _cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = _cli.Parser("convert", __doc__)
    parser.add_argument("--model", required=True, help="a run directory, a folder, or demo")
    parser.add_argument("--output", required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype", default="float32", help="float32 (default), or float16 to halve the size"
    )
    args = parser.parse_args(argv)
    ssd_jax.load(args.model).save(args.output, args.dtype)


if __name__ == "__main__":
    _cli.run(main)
