"""Scores files of samples, and compares them with each other and with human text.

A file is the output of `python -m ssd_jax.sample`, a generation file of the SSD-LM authors, a table
with a `text` column, or plain text with one sample on each line.

With --model and --data in place of --samples, it reports a model's own perplexity on a corpus.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common, file_flags, scoring_flags
from ssd_jax.config.sections import DEFAULT_PARSER
from ssd_jax.data.pairs import references_of
from ssd_jax.data.sources import Corpus, read_documents
from ssd_jax.evaluation import report
from ssd_jax.evaluation.entries import MAX_ENTRIES, Entry, read_entries, with_references
from ssd_jax.utils.errors import located

_OF_OWN_PERPLEXITY = (
    "model",
    "data",
    "column",
    "prompt_column",
    "output",
    "overwrite",
    *file_flags.NAMES,
)


def _parser() -> common.Parser:
    parser = common.Parser("evaluate", __doc__)
    add = parser.add_argument
    add(
        "--samples",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the files of samples to score",
    )
    add(
        "--model",
        nargs="+",
        action="extend",
        help="models whose own perplexity to report; a Diffusion-LM gives a bound on it",
    )
    add("--data", help="for --model: a file, folder or glob, read as for training")
    add("--output", type=Path, help="also write the scores to this file, as JSON")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    scoring_flags.add_to(parser)
    add(
        "--parser",
        default=DEFAULT_PARSER,
        help=f"the spaCy pipeline for pos, tree and span targets (default: {DEFAULT_PARSER})",
    )
    add = parser.add_argument_group("several references for each prompt").add_argument
    add("--references", help="a file, folder or glob of pairs, with a response in --column")
    add("--prompt_column", help="the prompts' column in --references (default: prompt) or --data")
    add("--lowercase", action="store_true", help="ignore letter case in BLEU and chrF")
    group = parser.add_argument_group("attribute accuracy")
    group.add_argument("--classifier", help="Hub id or folder of a classifier other than the guide")
    wanted = group.add_mutually_exclusive_group()
    wanted.add_argument(
        "--label", help="the label that all the samples should have: a name or an index"
    )
    wanted.add_argument("--label_column", help="the column that holds each sample's wanted label")
    return parser


def _read(path: Path, args: argparse.Namespace, references: dict[str, list[str]]) -> list[Entry]:
    entries = read_entries(
        path,
        gold_column=args.gold_column,
        label_column=args.label_column,
        reading=file_flags.reading(args),
    )
    if references:
        with located(str(path)):
            entries = with_references(entries, references)
    scoring_flags.warn_of_glued_words(path, entries)
    return entries if args.label is None else [x._replace(label=args.label) for x in entries]


def main(argv: Sequence[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(argv)
    _check_flags(parser, args)
    file_flags.check_apply(
        args, [*(args.samples or ()), args.human], args.data, args.training_set, args.references
    )
    if args.output:
        common.prepare_output(args.output, args.overwrite)
    if args.model:
        columns, about = _score_corpus(args), {"data": args.data}
    else:
        columns, about = _score_samples(args), {"judge": args.judge, "classifier": args.classifier}
    print(report.table(columns))
    if args.output:
        args.output.write_text(report.as_json(columns, **about), encoding="utf-8")


def _check_flags(parser: common.Parser, args: argparse.Namespace) -> None:
    given = [name for name, value in vars(args).items() if value != parser.get_default(name)]
    of_samples = [f"--{name}" for name in given if name not in _OF_OWN_PERPLEXITY]
    if (args.model or args.data) and of_samples:
        raise ssd_jax.InputError(
            f"--model reports its own perplexity on --data, and takes no {of_samples[0]}. "
            "To score samples with a model, give --samples and --judge."
        )
    if not (args.samples or (args.model and args.data)):
        raise ssd_jax.InputError("Give --samples, or both --model and --data. See --help.")
    if args.prompt_column and not (args.references or args.model):
        raise ssd_jax.InputError("--prompt_column goes with --references or --model.")
    if args.gold_column and args.references:
        raise ssd_jax.InputError("Give --gold_column or --references, not both.")
    if bool(args.classifier) != (args.label is not None or bool(args.label_column)):
        raise ssd_jax.InputError("--classifier goes with --label or --label_column.")


def _score_corpus(args: argparse.Namespace) -> dict[str, Any]:
    documents = Corpus(file_flags.corpus(args, args.data, prompt_column=args.prompt_column or ""))
    texts: list[Any] = list(itertools.islice(documents, MAX_ENTRIES + 1))
    if len(texts) > MAX_ENTRIES:
        raise ssd_jax.InputError(f"--data can have at most {MAX_ENTRIES:,} texts.")

    from ssd_jax.api import model_of  # after --help, since they import JAX
    from ssd_jax.evaluation.likelihood import check_can_score, perplexity_column

    models = {name: model_of(ssd_jax.load(name)) for name in args.model}
    for name, model in models.items():  # before any slow work
        with located(name):
            check_can_score(model)
            if model.responds != bool(args.prompt_column):
                raise ssd_jax.InputError(
                    "a model of pairs needs --prompt_column, and no other takes it"
                )
    prompts = None
    if args.prompt_column:
        prompts, texts = map(list, zip(*texts, strict=True))
    return {name: perplexity_column(model, texts, prompts) for name, model in models.items()}


def _score_samples(args: argparse.Namespace) -> dict[str, Any]:
    references = {}
    if args.references:
        corpus = file_flags.corpus(
            args, args.references, prompt_column=args.prompt_column or "prompt"
        )
        references = references_of(read_documents(corpus))
    files = {str(path): _read(path, args, references) for path in args.samples}
    if args.lowercase and not any(entries[0].gold for entries in files.values()):
        raise ssd_jax.InputError("--lowercase is for BLEU and chrF. Give gold, or --references.")
    classifier = ssd_jax.Classifier(args.classifier) if args.classifier else None
    evaluator = scoring_flags.evaluator(
        args, classifier, parser=args.parser, lowercase=args.lowercase
    )

    from ssd_jax.evaluation.evaluator import score_entries  # after --help, since it imports JAX

    columns: dict[str, Any] = {}
    humans: dict[str, Any] = {}
    for name, entries in files.items():
        columns[name], human = score_entries(evaluator, entries)
        if human and human not in humans.values():
            humans[f"human ({name})" if humans or "human" in files else "human"] = human
    return humans | columns
