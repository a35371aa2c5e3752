"""`evaluate --tasks`, which runs tasks of lm-evaluation-harness and gives that library's report."""

import argparse
import difflib
import json
from pathlib import Path
from typing import Any

import ssd_jax
from ssd_jax.config.rules import NOT_NEGATIVE, POSITIVE, check_value
from ssd_jax.config.sections import DEFAULT_DRAWS
from ssd_jax.utils.errors import InputError, explained

NAMES = (
    *("tasks", "include_path", "num_fewshot", "limit"),
    *("gen_kwargs", "apply_chat_template", "log_samples", "batch_size"),
)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("lm-evaluation-harness, with --model").add_argument
    add("--tasks", metavar="A,B", help="the harness's tasks, groups or tags; * matches any text")
    add("--include_path", type=Path, metavar="DIR", help="a folder of your own tasks' YAML files")
    add("--num_fewshot", type=int, help="examples in each prompt (default: the task's own)")
    add("--limit", type=int, help="take only so many items of each task")
    add("--gen_kwargs", metavar="A=1,B=2", help="for generation: any sampling settings")
    add("--apply_chat_template", action="store_true", help="give each prompt as messages")
    add("--log_samples", action="store_true", help="keep each item's result in --output")
    add("--batch_size", type=int, default=16, help="texts that are written at once (default: 16)")


def run(args: argparse.Namespace) -> tuple[str, str]:
    """Returns the report as a table, and as JSON."""
    _check(args)
    from ssd_jax.evaluation import harness  # noqa: F401, I001  # it says if the extra is missing
    import lm_eval
    from lm_eval.utils import handle_non_serializable, make_table

    manager, names = _find_tasks(args.tasks, args.include_path)
    draws = DEFAULT_DRAWS if args.draws is None else args.draws
    lm = ssd_jax.load(args.model[0])
    model = lm.for_harness(batch_size=args.batch_size, draws=draws)
    if args.draws is not None and not model.scores_by_a_bound:
        raise InputError("--draws is for a bound, and this model has none.")
    passed = {name: getattr(args, name) for name in NAMES[2:]}
    with explained("lm-evaluation-harness could not run the tasks"):
        results = lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, **passed)
    tables = [make_table(results, x) for x in ("results", "groups") if results.get(x)]
    as_json = json.dumps(results, indent=2, default=handle_non_serializable, ensure_ascii=False)
    return "\n".join([*tables, *_notes(results["config"])]), as_json + "\n"


def _check(args: argparse.Namespace) -> None:
    if len(args.model or ()) != 1:
        raise InputError("--tasks needs one --model.")
    if args.include_path and not args.include_path.is_dir():
        raise InputError(f"--include_path is a folder, and there is none at {args.include_path}.")
    if args.log_samples and not args.output:
        raise InputError("--log_samples needs an --output to write them to.")
    if args.gen_kwargs and not all("=" in each for each in args.gen_kwargs.split(",")):
        raise InputError("--gen_kwargs is settings with their values, as in steps=8,top_p=0.9.")
    for name, rule in (("num_fewshot", NOT_NEGATIVE), ("limit", POSITIVE)):
        if (value := getattr(args, name)) is not None:
            check_value(f"--{name}", value, int, rule)


def _find_tasks(given: str, folder: Path | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    wanted, path = [each.strip() for each in given.split(",")], folder and str(folder)
    with explained("The tasks' files can't be read"):
        manager = TaskManager(include_path=path, include_defaults=False)
        if not set(wanted) <= set(manager.all_subtasks):  # listing the harness's own is slow
            manager = TaskManager(include_path=path)
    for name in wanted:
        if not manager.match_tasks([name]):
            close = difflib.get_close_matches(name, manager.all_tasks, n=1)
            hint = f"Did you mean {close[0]}?" if close else "For your own, give --include_path."
            raise InputError(f"lm-evaluation-harness has no task {name!r}. {hint}")
    return manager, manager.match_tasks(wanted)


def _notes(config: dict[str, Any]) -> list[str]:
    notes = []
    if scored_by := config.get("scored_by"):
        draws = f", from {config['draws']} draws" if "draws" in config else ""
        end = ", and include each text's end" * config.get("scores_include_the_end", False)
        notes.append(f"Likelihoods are by {scored_by}{draws}{end}.")
    if decoder := config.get("decoder"):
        notes.append(f"Decoder: {decoder}.")
    return notes
