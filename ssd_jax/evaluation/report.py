"""Scores side by side, as a Markdown table and as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from ssd_jax.utils.text import plain_markdown, printable

Column = Mapping[str, Any]  # counts, scores and not_computed

# Each score's title and decimal places, in the order of the table.
SCORES = {
    "accuracy": ("Wanted label, %", 1),
    "attribute": ("Attribute, %", 1),
    "family_friendly": ("Family friendly, % by phrasing", 1),
    "pos": ("POS, %", 1),
    "tree": ("Tree, F1", 1),
    "span": ("Span, %", 1),
    "length_met": ("Length within 2, %", 1),
    "given_kept": ("Given words kept, %", 1),
    "gap_bleu": ("BLEU of gaps", 1),
    "gap_rouge_l": ("ROUGE-L of gaps", 1),
    "perplexity": ("Perplexity", 1),
    "mean_perplexity": ("Perplexity, mean of samples", 1),
    "own_perplexity": ("Perplexity, next-token", 2),
    "own_perplexity_bound": ("Perplexity, variational upper bound", 2),
    "own_perplexity_error": ("Perplexity, standard error from the draws", 2),
    "bits_per_byte": ("Bits a byte, next-token", 3),
    "bits_per_byte_bound": ("Bits a byte, variational upper bound", 3),
    "bits_per_byte_error": ("Bits a byte, standard error from the draws", 3),
    "log_perplexity_distance": ("Log distance from human", 2),
    "mauve": ("MAUVE", 1),
    "dist_1": ("Dist-1, %", 1),
    "dist_2": ("Dist-2, %", 1),
    "dist_3": ("Dist-3, %", 1),
    "distinct_trigrams": ("Distinct trigrams, %", 1),
    "self_bleu": ("Self-BLEU", 1),
    "entropy": ("Entropy, nats", 2),
    "zipf": ("Zipf", 2),
    "repetition": ("Repetition, %", 2),
    "copied": ("Copied, %", 1),
    "known_4grams": ("Known 4-grams, %", 1),
    "bleu": ("BLEU", 1),
    "chrf": ("chrF", 1),
    "rouge_l": ("ROUGE-L", 1),
    "length": ("Words and marks", 1),
    "network_calls": ("Network calls", 1),
    "seconds": ("Seconds a sample", 3),
}
_MOST_COLUMNS = 8
_WHAT_RAN = {"scored_by": "Scored by", "decoder": "Decoder", "attempts": "Attempts, at most"}
_COUNTS = {
    "weights": "Weights",
    "training_steps": "Training steps",
    "samples": "Samples",
    "texts": "Texts",
    "tokens": "Tokens",
    "unknown": "Tokens that stand for an unknown word",
    "draws": "Draws for each text",
    "too_long": "Left out, as longer than the window",
    "empty": "Empty",
    "with_markers": "Had markers removed",
    "cut_into_characters": "Cut into characters",
    "past_the_window": "Past the judge's window",
    "with_unknown_words": "With words the judge lacks",
}


def _cell(column: Column, name: str) -> str:
    if name not in column["scores"]:
        return "n/a" if name in column["not_computed"] else ""
    numbers = {key: f"{x:,.{SCORES[name][1]}f}" for key, x in column["scores"][name].items()}
    if "deviation" in numbers:
        return "{value} ± {deviation}".format_map(numbers)
    return ("{value} [{low}, {high}]" if "low" in numbers else "{value}").format_map(numbers)


def table(
    columns: Mapping[str, Column], legend: str = "Brackets hold 95% bootstrap intervals."
) -> str:
    """Formats a Markdown table, transposed if it has many columns, with notes on missing scores."""
    rows = [["", *map(plain_markdown, columns)]]
    for name, title in _WHAT_RAN.items():
        if any(name in column for column in columns.values()):
            rows.append([title, *(str(column.get(name, "")) for column in columns.values())])
    for name, title in _COUNTS.items():
        counts = [column["counts"].get(name, 0) for column in columns.values()]
        if any(counts) or (name == "empty" and any(name in x["counts"] for x in columns.values())):
            rows.append([title, *(f"{x:,}" if x or name != "draws" else "" for x in counts)])
    for name, (title, _) in SCORES.items():
        if any(name in column["scores"] for column in columns.values()):
            rows.append([title, *(_cell(column, name) for column in columns.values())])
    if len(columns) > _MOST_COLUMNS:
        rows = [list(row) for row in zip(*rows, strict=True)]

    lacking: dict[str, dict[str, None]] = {}
    for column in columns.values():
        for name, reason in column["not_computed"].items():
            lacking.setdefault(reason, {})[SCORES[name][0].split(",")[0]] = None
    notes = [f"No {' or '.join(titles)}: {printable(x)}." for x, titles in lacking.items()]
    judges = dict.fromkeys(column["judge"] for column in columns.values() if "judge" in column)
    notes += [f"The judge is {plain_markdown(judge)}." for judge in judges]
    if any("cut_into_characters" in column["counts"] for column in columns.values()):
        notes.append(
            "In a script with no spaces, such as Chinese, each character counts as a word."
        )
    drawn = tabulate(rows, headers="firstrow", tablefmt="github", disable_numparse=True)
    return "\n".join([drawn, "", legend, *notes])


def as_json(columns: Mapping[str, Column], **about: Any) -> str:
    return json.dumps({**about, "results": columns}, indent=2, allow_nan=False) + "\n"
