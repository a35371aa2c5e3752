"""The flags that say how to score, which `evaluate` and `sweep` share."""

import argparse
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import file_flags
from ssd_jax.config.sections import DEFAULT_JUDGE
from ssd_jax.data.folders import find_files
from ssd_jax.data.sources import read_documents
from ssd_jax.data.words import is_letter
from ssd_jax.evaluation.entries import Entry, is_plain, read_entries
from ssd_jax.evaluation.reference_files import (
    read_aligned,
    read_by_prompt,
    with_aligned,
    with_references,
)

log = logging.getLogger(__name__)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add(
        "--judge",
        default=DEFAULT_JUDGE,
        help="the model that scores perplexity and MAUVE: GPT-2, a Llama, "
        f"a model trained here that predicts next tokens, or none (default: {DEFAULT_JUDGE})",
    )
    add("--gold_column", help="the column of human continuations (default: gold or gold_string)")
    add("--human", type=Path, help="human texts to compare with, in place of gold continuations")
    add("--training_set", help="a file, folder or glob that the samples may have copied from")
    add(
        "--column",
        default="text",
        help="the text's column in the other files, or else in the samples (default: text)",
    )
    file_flags.add_to(parser)


def add_references(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several references for each prompt").add_argument
    add(
        "--references",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="text files with a line for each sample, or files of pairs with a response, "
        "or a list of them, in --column",
    )
    add("--prompt_column", help="the prompts' column in a file of pairs (default: prompt)")
    add("--lowercase", action="store_true", help="ignore letter case in BLEU and chrF")


def references(
    args: argparse.Namespace, samples: Sequence[Path] = ()
) -> tuple[Callable[[list[Entry]], list[Entry]], bool]:
    """Returns the function that gives samples their --references, and whether it goes by line."""
    if not args.references:
        return lambda entries: entries, False
    paths = list(dict.fromkeys(path for each in args.references for path in find_files(each)))
    for path in paths if len(paths) > 1 else ():  # a folder or a glob may take in the samples too
        if any(each.exists() and each.samefile(path) for each in samples):
            raise ssd_jax.InputError(f"{path} is among both the --samples and the --references.")
    reading = file_flags.reading(args).with_column(args.prompt_column or "")
    if not any(plain := [is_plain(path, reading) for path in paths]):
        by_prompt = read_by_prompt(paths, args.column, args.prompt_column or "prompt", reading)
        return functools.partial(with_references, references=by_prompt), False
    if not all(plain) or args.prompt_column:
        raise ssd_jax.InputError(
            f"{paths[plain.index(True)]} is plain text, which is matched to the samples by line. "
            "So it can't go with --prompt_column, or with references in a table or JSON."
        )
    return functools.partial(with_aligned, references=read_aligned(paths, reading)), True


def evaluator(
    args: argparse.Namespace, classifier: "ssd_jax.Classifier | None", **others: Any
) -> "ssd_jax.Evaluator":
    reading, corpus = file_flags.reading(args), args.training_set
    human = read_entries(args.human, [args.column, "text"], reading=reading) if args.human else []
    human = [each for each in human if each.text.strip()]
    if args.human and not human:
        raise ssd_jax.InputError(f"{args.human} has no text.")
    documents = read_documents(file_flags.corpus(args, corpus)) if corpus else []
    return ssd_jax.Evaluator(
        judge=None if args.judge == "none" else args.judge,
        human=human,  # type: ignore[arg-type]  # privately, it takes entries with prompts
        training_set=documents,
        classifier=classifier,
        **others,
    )


def warn_of_glued_words(path: Path, entries: Sequence[Entry]) -> None:
    """Warns if many continuations lack their leading space, which spreadsheets often trim."""
    pairs = [(x.context, text) for x in entries for text in (x.text, *x.gold) if x.context and text]
    glued = sum(is_letter(prompt[-1]) and is_letter(text[0]) for prompt, text in pairs)
    if 3 * glued > len(pairs):
        log.warning(
            f"In {path}, {glued} of {len(pairs)} continuations join their prompt in the middle of "
            "a word. They are scored as they are: start each with a space if it should have one."
        )
