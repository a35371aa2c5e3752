"""Trains SSD-LM, Diffusion-LM, a masked and an autoregressive model on a corpus, and compares them.

All have the same Transformer, words and training time. It reports each one's likelihood or bound on
held-out text, and plots the perplexity and the entropy of its samples against network calls.
Running the same command again goes on where it stopped.
"""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

import ssd_jax
from ssd_jax.cli import common, file_flags
from ssd_jax.config.files import chosen_values
from ssd_jax.config.rules import POSITIVE, between, check_value
from ssd_jax.config.sections import DEFAULT_DRAWS, DEFAULT_JUDGE, MAX_DRAWS
from ssd_jax.data import split
from ssd_jax.data.passages import passages_of
from ssd_jax.data.sources import Corpus
from ssd_jax.evaluation import report
from ssd_jax.evaluation.entries import Entry
from ssd_jax.families.baselines import BASELINES
from ssd_jax.utils.files import json_line, replace_text, user_path

log = logging.getLogger("ssd_jax")

_MOST_CHARACTERS = 10**8
_HELD_OUT, _MOST_HELD_OUT = 0.02, 256  # a share of the documents, and the passages that are scored


def _parser() -> common.Parser:
    parser = common.Parser("compare", __doc__, opens_models=False)
    add = parser.add_argument
    add("--data", required=True, help="the corpus: a file, folder or glob, read as for training")
    add("--column", default="text", help="the text's column (default: text)")
    add("--output", type=user_path, required=True, help="a folder")
    add("--minutes", type=float, default=10.0, help="of training, for each model (default: 10)")
    add("--config", default="plain_text", help="gives the sizes and the optimizer (plain_text)")
    add("--num_samples", type=int, default=96, help="for each point of the plot (default: 96)")
    add("--draws", type=int, default=DEFAULT_DRAWS, help=f"of a bound (default: {DEFAULT_DRAWS})")
    add("--judge", default=DEFAULT_JUDGE, help=f"as for evaluate (default: {DEFAULT_JUDGE})")
    file_flags.add_to(parser)
    return parser


def _passages(args: argparse.Namespace, window: int) -> tuple[list[str], list[str]]:
    """Those to train on and those that are held out, which come from different documents."""
    documents: list[Any] = []
    characters = 0
    for document in Corpus(file_flags.corpus(args, args.data)):
        if (characters := characters + len(document)) > _MOST_CHARACTERS:
            raise ssd_jax.InputError(f"--data can have at most {_MOST_CHARACTERS:,} characters.")
        documents.append(document)
    sides = [split.side_digest(each, "tidied") for each in documents]
    if len(distinct := sorted(set(sides))) < 2:
        raise ssd_jax.InputError("--data needs two documents or more, so that one can be held out.")
    bound = distinct[int(_HELD_OUT * (len(distinct) - 1))]
    training: list[str] = []
    held_out: list[str] = []
    for side, document in zip(sides, documents, strict=True):
        (held_out if side <= bound else training).extend(passages_of(document, window - 2))
    scored = dict.fromkeys(sorted(set(held_out), key=split.digest)[:_MOST_HELD_OUT])
    return [each for each in training if each not in scored], list(scored)


def _write_once(args: argparse.Namespace, training: list[str], held_out: list[str]) -> None:
    """Refuses a folder that holds anything but this comparison."""
    folder, decisive = args.output, ("minutes", "config", "num_samples")
    texts = {
        folder / "arguments.json": json_line({name: getattr(args, name) for name in decisive}),
        folder / "training.jsonl": "".join(json_line({"text": x}) for x in training),
        folder / "held_out.jsonl": "".join(json_line({"text": x}) for x in held_out),
    }
    found = [path.read_text(encoding="utf-8") == x for path, x in texts.items() if path.exists()]
    if not all(found) or (not found and folder.exists() and any(folder.iterdir())):
        raise ssd_jax.InputError(
            f"{folder} holds other files, or a comparison with another --data, --minutes, "
            "--config or --num_samples. Give a new or empty folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        replace_text(path, text)


def _config(args: argparse.Namespace, family: str) -> ConfigDict:
    """Diffusion-LM needs whole words and a text to a row, so all the models have those."""
    config, defaults = ssd_jax.load_config(args.config), ssd_jax.default_config()
    config.data, config.sample = defaults.data, defaults.sample
    config.data.path = str(args.output / "training.jsonl")
    config.data.validation_path = str(args.output / "held_out.jsonl")
    config.tokenizer.update(kind="treebank", name="", min_count=2)
    config.model.family = family
    config.train.update(minutes=args.minutes, steps=2**31 - 1, eval_samples=0)
    config.sample.max_new_tokens = config.model.max_length - 1
    return config


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    check_value("--minutes", args.minutes, float, POSITIVE)
    check_value("--num_samples", args.num_samples, int, between(1, 10**5))
    check_value("--draws", args.draws, int, between(1, MAX_DRAWS))
    file_flags.check_apply(args, [], args.data)
    if args.output.resolve().is_relative_to(user_path(args.data).resolve()):
        raise ssd_jax.InputError("--output is inside --data. Give another folder.")
    configs = [_config(args, name) for name in BASELINES]
    training, held_out = _passages(args, configs[0].model.max_length)
    evaluator = ssd_jax.Evaluator(
        judge=None if args.judge == "none" else args.judge, human=held_out
    )

    from ssd_jax.api import model_of  # after --help, since they import JAX
    from ssd_jax.evaluation.likelihood import perplexity_column
    from ssd_jax.evaluation.sweeps import Point, run_sweep
    from ssd_jax.families.registry import check_training_config
    from ssd_jax.storage.run import RunDirectory

    for config in configs:  # before any is trained
        check_training_config(chosen_values(config))
    _write_once(args, training, held_out)
    points, columns, shared = [], {}, {"num_samples": args.num_samples, "batch_size": 32}
    for config, (family, lines) in zip(configs, BASELINES.items(), strict=True):
        log.info("Training %s.", family)
        lm = ssd_jax.fit(config, workdir := args.output / family)
        column = perplexity_column(model_of(lm), held_out, draws=args.draws, with_end=True)
        column["counts"]["weights"] = sum(each.size for each in lm.params.values())
        column["counts"]["training_steps"] = max(RunDirectory(workdir).checkpoints.steps())
        rows = lm.tokenizer.encode(held_out)
        column["counts"]["unknown"] = sum(row.count(lm.tokenizer.unknown_id) for row in rows)
        columns[lines[0].title] = column
        for title, settings, counts in lines:
            for own in [{"steps": count} for count in counts] or [{}]:
                points.append(Point({"model": title} | own, model_of(lm), shared | settings | own))
    replace_text(args.output / "likelihood.json", report.as_json(columns))
    replace_text(args.output / "likelihood.md", (table := report.table(columns)) + "\n")
    print(table, end="\n\n")
    print(run_sweep(args.output / "samples", shared, points, [Entry("", "")], evaluator))
