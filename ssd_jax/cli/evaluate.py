"""Scores files of samples, and compares them with each other and with human text.

A file is the output of `python -m ssd_jax.sample`, a generation file of the SSD-LM authors, a table
with a `text` column, or plain text with one sample on each line.

With --model and --data in place of --samples, it reports each model's perplexity on a corpus.
An SSD-LM is scored by its next-token head, and a masked model or a Diffusion-LM by a bound.
With --model and --tasks, it runs those tasks of lm-evaluation-harness.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.cli import common, file_flags, scoring_flags, tasks
from ssd_jax.cli.output import WholeOutput, check_not_an_input
from ssd_jax.config.sections import DEFAULT_DRAWS, DEFAULT_PARSER
from ssd_jax.data.folders import find_files
from ssd_jax.data.sources import Corpus
from ssd_jax.evaluation import report
from ssd_jax.evaluation.entries import MAX_ENTRIES, SAMPLE_COLUMNS, Entry, is_plain, read_entries
from ssd_jax.utils.errors import located

_OF_OWN_PERPLEXITY = (
    "model",
    "data",
    "draws",
    "column",
    "prompt_column",
    "output",
    "overwrite",
    *file_flags.NAMES,
)
_OF_TASKS = "model", "draws", "output", "overwrite", *tasks.NAMES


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
        help="models to score --data with, by their next-token head or a variational bound",
    )
    add("--sample_column", help="the samples' column, if --column is needed for another file")
    add("--data", help="for --model: a file, folder or glob, read as for training")
    add("--draws", type=int, help=f"of a bound, for each text (default: {DEFAULT_DRAWS})")
    add("--output", type=Path, help="also write the scores to this file, as JSON")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    scoring_flags.add_to(parser)
    add(
        "--parser",
        default=DEFAULT_PARSER,
        help=f"the spaCy pipeline for pos, tree and span targets (default: {DEFAULT_PARSER})",
    )
    scoring_flags.add_references(parser)
    group = parser.add_argument_group("attribute accuracy")
    group.add_argument("--classifier", help="Hub id or folder of a classifier other than the guide")
    wanted = group.add_mutually_exclusive_group()
    wanted.add_argument(
        "--label", help="the label that all the samples should have: a name or an index"
    )
    wanted.add_argument("--label_column", help="the column that holds each sample's wanted label")
    tasks.add_to(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(argv)
    _check_flags(parser, args)
    corpora = [args.data, args.training_set, *(args.references or ())]
    files = [*(args.samples or ()), args.human]
    file_flags.check_apply(args, files, *corpora)
    output = None
    if args.output:
        files += args.include_path.rglob("*") if args.include_path else ()
        files += [path for each in corpora if each for path in find_files(each)]
        check_not_an_input(args.output, files, [*(args.model or ()), args.judge, args.classifier])
        output = WholeOutput(args.output, args.overwrite)
    if args.tasks is not None:
        table, as_json = tasks.run(args)
        print(table)
        if output:
            output.write(as_json)
        return
    if args.model:
        columns, about = _score_corpus(args), {"data": args.data}
    else:
        columns, about = _score_samples(args), {"judge": args.judge, "classifier": args.classifier}
    print(report.table(columns))
    if output:
        output.write(report.as_json(columns, **about))


def _check_flags(parser: common.Parser, args: argparse.Namespace) -> None:
    given = [name for name, value in vars(args).items() if value != parser.get_default(name)]
    if args.tasks is not None:
        for name in (name for name in given if name not in _OF_TASKS):
            raise ssd_jax.InputError(f"--tasks takes no --{name}.")
        return
    for name in (name for name in given if name in tasks.NAMES):
        raise ssd_jax.InputError(f"--{name} goes with --tasks.")
    of_samples = [f"--{name}" for name in given if name not in _OF_OWN_PERPLEXITY]
    if (args.model or args.data) and of_samples:
        raise ssd_jax.InputError(
            f"--model reports the perplexity of --data, and takes no {of_samples[0]}. "
            "To score samples with a model, give --samples and --judge."
        )
    if not (args.samples or (args.model and args.data)):
        raise ssd_jax.InputError(
            "Give --samples, or both --model and --data, or --model and --tasks. See --help."
        )
    if args.draws is not None and not args.model:
        raise ssd_jax.InputError("--draws goes with --model.")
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
    if args.draws is not None and not any(x.family.likelihood_bound(x) for x in models.values()):
        raise ssd_jax.InputError("--draws is for a bound, and these models are scored exactly.")
    prompts, draws = None, DEFAULT_DRAWS if args.draws is None else args.draws
    if args.prompt_column:
        prompts, texts = map(list, zip(*texts, strict=True))
    return {name: perplexity_column(model, texts, prompts, draws) for name, model in models.items()}


def _sample_columns(args: argparse.Namespace, is_aligned: bool) -> Sequence[str]:
    """A sample's row may carry its reference along, so another file's --column comes last."""
    reading = file_flags.reading(args)
    others = [*filter(None, [args.human]), *(find_files(x) if (x := args.training_set) else ())]
    is_taken = args.references and not is_aligned
    is_taken = is_taken or not all(is_plain(path, reading) for path in others)
    named = args.sample_column or (args.column if args.column != "text" and not is_taken else None)
    if named and all(is_plain(path, reading) for path in args.samples):
        raise ssd_jax.InputError(f"The samples are plain text, so they have no column {named!r}.")
    return [named] if named else list(dict.fromkeys([*SAMPLE_COLUMNS, args.column]))


def _read_samples(args: argparse.Namespace) -> dict[str, list[Entry]]:
    add_references, is_aligned = scoring_flags.references(args, args.samples)
    columns, reading, files = _sample_columns(args, is_aligned), file_flags.reading(args), {}
    for path in args.samples:
        entries = read_entries(
            path,
            columns,
            args.gold_column,
            args.label_column,
            reading,
            args.prompt_column,
            is_aligned,
        )
        with located(str(path)):
            entries = add_references(entries)
        scoring_flags.warn_of_glued_words(path, entries)
        labelled = args.label is not None
        files[str(path)] = [x._replace(label=args.label) for x in entries] if labelled else entries
    return files


def _score_samples(args: argparse.Namespace) -> dict[str, Any]:
    files = _read_samples(args)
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
