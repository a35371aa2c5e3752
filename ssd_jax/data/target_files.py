"""Reads a Diffusion-LM's targets from a file, or from the command line."""

import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ssd_jax.data.objects import is_json, parse_json
from ssd_jax.data.targets import GAP, Target, looks_like_a_tree, parse_target, typed
from ssd_jax.data.text_files import check_size, format_of, read_lines
from ssd_jax.data.trees import is_comment, tree_texts
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path

log = logging.getLogger(__name__)

MAX_TARGETS = 10**5


def read_targets(path: Path, controls: tuple[str, ...]) -> list[Target]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. To type a target, write it as food=Japanese.")
    check_size([path])
    rows = list(itertools.islice(_rows(path), MAX_TARGETS + 1))
    if not 0 < len(rows) <= MAX_TARGETS:
        raise InputError(f"{path} must have from 1 to {MAX_TARGETS:,} targets.")
    return _parsed([(f"{path}, {place}", given) for place, given in rows], controls)


def as_targets(given: Any, controls: tuple[str, ...]) -> list[Target]:
    """Reads `generate`'s targets: a path, or a list of targets, which may be parsed already."""
    if isinstance(given, os.PathLike):
        return read_targets(user_path(given), controls)
    if isinstance(given, list) and given and all(isinstance(each, Target) for each in given):
        return given
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MAX_TARGETS:
        raise InputError(
            f'targets is a Path, or a list of 1 to {MAX_TARGETS:,}, such as ["food=Japanese"].'
        )
    return _parsed([(f"Target {n}", x) for n, x in enumerate(given, start=1)], controls)


def from_arguments(arguments: Sequence[str], controls: tuple[str, ...]) -> list[Target]:
    """Reads the values of --targets: files of targets, or the parts of one typed target."""
    if files := [each for each in arguments if _names_a_file(each)]:
        if len(files) < len(arguments):
            raise InputError("Give files of targets or a typed target, not both.")
        return [x for name in files for x in read_targets(user_path(name), controls)]
    if (
        len(arguments) == 1
        and re.match(r'\s*(\{|\[")', first := arguments[0])
        and _is_meant_as_json(first)
    ):
        given = parse_json("The target", 1, first)
    else:
        given = typed(arguments, controls)
    (target,) = _parsed([("The target", given)], controls)
    if unused := set(parse_target(given, (), "The target").controls) - set(target.controls):
        raise InputError(f"The target has {' and '.join(sorted(unused))}, which --control lacks.")
    return [target]


def _parsed(rows: Sequence[tuple[str, Any]], controls: tuple[str, ...]) -> list[Target]:
    targets = [parse_target(given, controls, place) for place, given in rows]
    if others := sorted({str(key) for each in targets for key in each.other_fields} - {"id"}):
        log.warning(
            f"These fields are not controls, so they steer nothing: {', '.join(others[:10])}."
        )
    return targets


def _names_a_file(argument: str) -> bool:
    is_typed = "=" in argument or "(" in argument or GAP.search(argument)
    looks_like_one = not is_typed and re.search(r"/|\.\w+$", argument)
    return bool(looks_like_one) or os.path.isfile(os.path.expanduser(argument))


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each target's place and value, from trees, one JSON value, or one on each line."""
    filled = (line.strip() for line in read_lines(path) if not line.isspace())
    first = next((line for line in filled if GAP.search(line) or not is_comment(line)), "")
    if looks_like_a_tree(first):
        yield from ((f"line {number}", text) for number, text in tree_texts(path))
    elif first in ("{", "[") or (
        format_of(path) == ".json" and (first.endswith(",") or _is_one_line(path))
    ):
        yield from _entries(parse_json(path, 1, "".join(read_lines(path))))
    else:
        for number, line in enumerate(read_lines(path), start=1):
            if (text := line.strip()) and not text.startswith("# "):
                value = parse_json(path, number, text) if _is_meant_as_json(text) else text
                yield f"line {number}", value


def _is_one_line(path: Path) -> bool:
    return sum(not line.isspace() for line in read_lines(path)) == 1


def _is_meant_as_json(text: str) -> bool:
    """Text with a gap may open with a quote or a bracket too, as in "The Mill" is ___."""
    if GAP.search(text) and not re.match(r'\s*[{\[]\s*["{]', text):
        return is_json(text)
    return text.lstrip()[0] in '{["' or text.isdecimal()


def _entries(whole: Any) -> Iterator[tuple[str, Any]]:
    """Yields the targets in one JSON value: aNLG's objects by id, a list, or a single target."""
    if isinstance(whole, dict) and all(isinstance(x, dict) and "obs1" in x for x in whole.values()):
        yield from ((f"entry {key}", {"id": key, **each}) for key, each in whole.items())
    elif isinstance(whole, list) and all(
        "=" in x or GAP.search(x) for x in whole if isinstance(x, str)
    ):
        yield from ((f"entry {number}", each) for number, each in enumerate(whole, start=1))
    else:
        yield "line 1", whole
