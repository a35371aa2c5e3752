"""Cuts prompts, with their gold continuations, from held-out text."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common, file_flags
from ssd_jax.cli.output import WholeOutput, check_not_an_input
from ssd_jax.config import rules, sections
from ssd_jax.data.folders import find_files
from ssd_jax.utils.errors import explained

log = logging.getLogger("ssd_jax")


def _parser() -> common.Parser:
    parser = common.Parser("prepare prompts", __doc__)
    add = parser.add_argument
    add(
        "--model",
        required=True,
        help="the model whose tokenizer counts the tokens; a run also supplies its held-out text",
    )
    add("--data", help="a file, folder or glob, in place of the run's held-out text")
    add("--column", default="text", help="the column of --data with the text (default: text)")
    add(
        "--text_unit",
        default="line",
        help="what one document of --data is: line (default), paragraph or file",
    )
    add("--prompt_tokens", type=int, default=50, help="tokens in each prompt (default: 50)")
    add(
        "--gold_tokens",
        type=int,
        default=50,
        help="the most tokens in each gold continuation (default: 50)",
    )
    add("--num_prompts", type=int, default=1000, help="the most prompts to write (default: 1000)")
    add("--seed", type=int, default=0, help="shuffles the documents (default: 0)")
    add("--output", type=Path, required=True, help="the .jsonl file of prompts and gold to write")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    file_flags.add_to(parser)
    return parser


def _documents(args: argparse.Namespace, tokenizer: Any) -> list[Any]:
    """Returns the documents of --data, or else those that the run held out of training."""
    from ssd_jax.data import split
    from ssd_jax.data.sources import Corpus, read_documents, read_held_out
    from ssd_jax.storage.run import RunDirectory

    file_flags.check_apply(args, [], args.data)
    if args.data:
        return read_documents(file_flags.corpus(args, args.data, text_unit=args.text_unit))
    run, remedy = RunDirectory(args.model), "Give held-out text with --data."
    if not run.record.exists():
        raise ssd_jax.InputError(
            f"{args.model} is not a run, so it has no text of its own. {remedy}"
        )
    config, _, trained_on = run.read_record(remedy)
    if config.data.prompt_column:
        raise ssd_jax.InputError(f"{args.model} was trained on pairs, which have prompts already.")
    patterns = filter(None, [config.data.validation_path, config.data.path])
    if args.output.exists():  # else the corpus itself needn't be there
        check_not_an_input(args.output, (x for each in patterns for x in find_files(each)))
    if own := read_held_out(config.data):
        return own
    if not config.data.validation_fraction:
        raise ssd_jax.InputError(f"{args.model} has no held-out text. {remedy}")
    corpus, fingerprint = Corpus(config.data), split.Fingerprint()
    copies, fraction = split.copies_for(config.data, tokenizer), config.data.validation_fraction
    bound, held_out = split.held_out_bound(split.opening(iter(corpus)), fraction, copies), set()
    for document in corpus:
        fingerprint.add(document)
        if split.side_digest(document, copies) <= bound:
            held_out.add(document)
    if str(fingerprint) != trained_on:
        raise ssd_jax.InputError(f"The data of {args.model} has changed since it trained. {remedy}")
    return sorted(held_out, key=split.digest)


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    for name, rule in {
        "prompt_tokens": rules.between(0, sections.MAX_NEW_TOKENS),
        "gold_tokens": rules.between(1, sections.MAX_NEW_TOKENS),
        "num_prompts": rules.POSITIVE,
        "seed": sections.SEED,
    }.items():
        rules.check_value(f"--{name}", getattr(args, name), int, rule)
    common.prepare_output(args.output, args.overwrite, json_lines=True)
    check_not_an_input(args.output, find_files(args.data) if args.data else [], [args.model])
    output = WholeOutput(args.output, args.overwrite)

    from ssd_jax.data.prompts import cut_prompts  # after --help, since they import JAX
    from ssd_jax.storage.locate import read_model

    tokenizer = read_model(args.model).tokenizer
    documents = _documents(args, tokenizer)
    rows, short = [], 0
    for row in cut_prompts(documents, tokenizer, args.prompt_tokens, args.gold_tokens, args.seed):
        rows += [row] if row else []
        short += not row
        if len(rows) == args.num_prompts:
            break
    if not rows:
        raise ssd_jax.InputError(
            f"None of the {short} documents has more than {args.prompt_tokens} tokens. "
            "Lower --prompt_tokens."
        )
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    with explained(f"Can't write {args.output}"):
        output.write("".join(lines))
    log.info(f"Wrote {len(rows):,} prompts, and skipped {short:,} documents as too short.")
