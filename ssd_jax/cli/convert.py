"""Writes a model as a portable folder: safetensors, config, tokenizer and card.

The folder needs no torch, and --push uploads it to the Hub. A classifier or another model in
transformers' layout stays in that layout.
"""

from collections.abc import Sequence
from pathlib import Path

import ssd_jax
from ssd_jax.cli import common
from ssd_jax.utils.files import user_path
from ssd_jax.utils.text import printable


def _parser() -> common.Parser:
    parser = common.Parser("convert", __doc__)
    add = parser.add_argument
    add("--model", required=True, help="a run, a folder, a Hub id, or demo")
    add("--output", help="a new or empty folder")
    add("--dtype", default="float32", help="float32 (default), or float16 to halve the size")
    add("--license", help="for the card, such as apache-2.0 (default: the base model's)")
    add = parser.add_argument_group("uploading, after `hf auth login`").add_argument
    add("--push", metavar="OWNER/NAME", help="upload to this repository on the Hub")
    add("--public", action="store_true", help="publish the model; by default it is private")
    add("--overwrite", action="store_true", help="replace files that the repository has already")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if not (args.output or args.push):
        raise ssd_jax.InputError("Give --output FOLDER, or --push OWNER/NAME, or both.")
    if (args.public or args.overwrite) and not args.push:
        raise ssd_jax.InputError("--public and --overwrite go with --push.")

    from ssd_jax.families.registry import checked_export  # after --help, since they import JAX
    from ssd_jax.storage import export, hub, locate, source

    if args.output:
        export.check_output(user_path(args.output), args.dtype)
    found = locate.find_model(args.model)

    def write(folder: Path) -> None:
        if isinstance(found, source.Source):
            export.copy_as_safetensors(found, folder, args.dtype, args.license)
        else:
            export.write_export(folder, checked_export(found, args.model), args.dtype, args.license)

    if args.push:  # first, since it is likelier to fail, and a folder would block the retry
        print(printable(hub.push(args.push, write, not args.public, args.overwrite)))
    if args.output:
        write(user_path(args.output))
