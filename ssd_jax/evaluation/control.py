"""Scores whether samples meet their targets, from their words and an independent parser."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from ssd_jax.data.targets import field_key, squeezed
from ssd_jax.data.trees import UNIVERSAL_TAGS, Parse
from ssd_jax.data.words import split_words
from ssd_jax.evaluation import references
from ssd_jax.evaluation.bootstrap import Metric, percent
from ssd_jax.evaluation.entries import Attempt

Share = tuple[float, float]  # the amount that is correct, and the total
Parsing = Callable[[], Sequence[Parse]]  # parses the attempts; lazy, as few scores need it

_FAMILY_FRIENDLY = "familyfriendly"  # E2E's yes or no, which no text spells out
_LENGTH_TOLERANCE = 2
_CHILDREN = r"\b(famil\w+|kids?|child\w*)\b"
_NOT = r"(\b(not?|non|never|without|unfriendly|unsuitable)\b|n['’]t\b)"
_SAYS_NO = re.compile(
    rf"\badults?\b|{_NOT}( (?!and |but )[^\s.]+){{0,5}} {_CHILDREN}|{_CHILDREN}( \w+)? {_NOT}"
)


def has_value(words: Sequence[str], value: str) -> bool:
    """Whether `value` appears in `words` as whole words, ignoring case and spacing."""
    bounds = {0, *itertools.accumulate(len(squeezed(word)) for word in words)}
    text, wanted = squeezed(" ".join(words)), squeezed(value)
    return any(text.startswith(wanted, at) and at + len(wanted) in bounds for at in bounds)


def family_friendliness(words: Sequence[str]) -> str | None:
    """Guesses from its phrasing whether a text says family friendly: "yes", "no" or None."""
    text = " ".join(words).casefold()
    return "no" if _SAYS_NO.search(text) else "yes" if re.search(_CHILDREN, text) else None


def _attribute(attempt: Attempt) -> Share:
    pairs = attempt.target.attributes.items()
    values = [value for field, value in pairs if field_key(field) != _FAMILY_FRIENDLY]
    return sum(has_value(attempt.words, value) for value in values), len(values)


def _family_friendly(attempt: Attempt) -> Share:
    pairs = attempt.target.attributes.items()
    values = [squeezed(value) for field, value in pairs if field_key(field) == _FAMILY_FRIENDLY]
    return values.count(family_friendliness(attempt.words) or ""), len(values)


def _length(attempt: Attempt) -> Share:
    wanted = attempt.target.length
    return (abs(len(attempt.words) - wanted) <= _LENGTH_TOLERANCE, 1) if wanted else (0, 0)


def _given_kept(attempt: Attempt) -> Share:
    """Whether an infilled sample has all its given words in order, and words in each gap."""
    if not attempt.target.pieces:
        return 0, 0
    given = ("".join(f" {x}" for x in split_words(piece)) for piece in attempt.target.pieces)
    # Each piece is taken where it first fits, which leaves nothing to backtrack over.
    first, *middle, last = (re.escape(piece) + r"(?!\S)" for piece in given)
    pattern = first + "".join(rf"(?>(?: \S+)+?{x})" for x in middle) + rf"(?: \S+)+{last}"
    written = "".join(f" {x}" for word in attempt.words for x in split_words(word))
    return bool(re.fullmatch(pattern, written)), 1


def _tags(attempt: Attempt, parse: Parse) -> Share:
    """Part-of-speech accuracy by position. Each extra or missing word counts as wrong."""
    wanted = attempt.target.tags
    if others := sorted({tag.upper() for tag in wanted} - set(UNIVERSAL_TAGS)):
        raise references.NotComputed(f"the judge gives universal tags, and {others[0]} is not one")
    right = sum(squeezed(a) == squeezed(b) for a, b in zip(wanted, parse.tags, strict=False))
    return right, max(len(wanted), len(parse.tags)) if wanted else 0


def _spans(spans: Sequence[tuple[int, int, str]]) -> set[tuple[int, int, str]]:
    return {(first, last, label.upper()) for first, last, label in spans}


def _tree(attempt: Attempt, parse: Parse) -> Share:
    """Labelled bracket F1."""
    if attempt.target.tree is None:
        return 0, 0
    wanted, found = _spans(attempt.target.tree.spans), _spans(parse.spans)
    return 2 * len(wanted & found) / (len(wanted) + len(found)), 1


def _span(attempt: Attempt, parse: Parse) -> Share:
    wanted = _spans(attempt.target.spans)
    return (wanted <= _spans(parse.spans), 1) if wanted else (0, 0)


def success_rates(
    attempts: Sequence[Attempt], parsing: Parsing
) -> Iterator[tuple[str, Callable[[], Metric]]]:
    """Yields the name of each score that the targets call for, and a function to compute it."""
    by_words = {
        "attribute": _attribute,
        "family_friendly": _family_friendly,
        "length_met": _length,
        "given_kept": _given_kept,
    }
    for name, share in by_words.items():
        right, out_of = zip(*map(share, attempts), strict=True)
        if any(out_of):
            yield name, functools.partial(percent, right, out_of)

    def by_parse(share: Callable[[Attempt, Parse], Share]) -> Callable[[], Metric]:
        return lambda: percent(*zip(*map(share, attempts, parsing()), strict=True))

    asked = {name for each in attempts for name in each.target.controls}
    for name, of_parse in {"pos": _tags, "tree": _tree, "span": _span}.items():
        if name in asked:
            yield name, by_parse(of_parse)

    def of_gaps(score: Callable[..., Metric]) -> Metric:
        if not all(each.gaps and each.target.gold for each in attempts):
            raise references.NotComputed("some of the samples have no gap, or no gold for it")
        written = [" ".join(each.gaps or ()) for each in attempts]
        return score(written, [each.target.gold for each in attempts])

    if any(each.target.gold for each in attempts):
        yield "gap_bleu", functools.partial(of_gaps, references.bleu)
        yield "gap_rouge_l", functools.partial(of_gaps, references.rouge_l)
