"""Parses the targets that control a Diffusion-LM's samples, from JSON values or typed text."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ssd_jax.data.trees import Parse, Span, parse_tree, unchained
from ssd_jax.utils.errors import InputError, located

# The keys that give each control, ours first and then the Diffusion-LM authors' and aNLG's.
_KEYS = {
    "attribute": ("attribute", "attr"),
    "pos": ("pos",),
    "tree": ("tree",),
    "span": ("span", "spans"),
    "length": ("length",),
    "infill": ("infill", "left", "right", "obs1", "obs2"),
}
CONTROLS = tuple(_KEYS)
_SIDES = ["left", "right"], ["obs1", "obs2"]
_FIELD_NAMES = {"price": "pricerange", "type": "eattype"}  # the authors' names for E2E's
GAP = re.compile("_{3,}")
_ALL_KEYS = tuple(itertools.chain(*_KEYS.values()))
_BETWEEN_PARTS = re.compile(rf"\s(?=(?:{'|'.join(_ALL_KEYS)})=)", re.IGNORECASE)
# After a sentence or a tree, a field may have two words, as "customer rating" has.
_BEFORE_ATTRIBUTE = re.compile(
    r"(?:(?<=[.!?)।])\s+|(?<=[。！？]))(?=\w[\w-]*(?: \w+)? ?=)|\s(?=\w[\w-]*=)"
)
_LONGEST = 10**5  # characters of a typed target


@dataclass(frozen=True, eq=False)
class Target:
    """What one sample should satisfy. Only the fields of its `controls` constrain it."""

    given: Any  # as the user wrote it
    controls: tuple[str, ...]
    place: str  # where it came from, for error messages
    attributes: dict[str, str] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    tree: Parse | None = None
    spans: list[Span] = field(default_factory=list)
    length: int | None = None
    pieces: list[str] = field(default_factory=list)  # the given texts, with a gap between each two
    gold: list[str] = field(default_factory=list)  # what people wrote in the gap
    sentence: list[str] = field(default_factory=list)  # the words that it was taken from

    @property
    def other_fields(self) -> dict[str, Any]:
        """The given fields that are not part of the target, such as an id."""
        read = {"words_", "gold", "gold_labels", *_ALL_KEYS}
        fields = self.given.items() if isinstance(self.given, Mapping) else ()
        return {key: value for key, value in fields if str(key).strip().lower() not in read}

    @property
    def word_count(self) -> int | None:
        """The number of words that the controls require, or None if they leave it open."""
        counts = {self.length or 0, len(self.tags), len(self.tree.words) if self.tree else 0} - {0}
        if len(counts) > 1:
            raise InputError(f"its controls ask for different lengths: {sorted(counts)}")
        return counts.pop() if counts else None


def squeezed(text: str) -> str:
    """Drops case and white space, so that "family friendly" matches "familyFriendly"."""
    return "".join(text.casefold().split())


def field_key(name: str) -> str:
    """Returns the canonical name of an attribute's field, for comparing two spellings."""
    return _FIELD_NAMES.get(squeezed(name), squeezed(name))


def check_controls(control: str | Sequence[str] | None) -> tuple[str, ...]:
    """Checks control names, as a list or with commas, and returns them in `CONTROLS` order."""
    names = control.split(",") if isinstance(control, str) else control or ()
    for name in names:
        if not isinstance(name, str) or name.strip().lower() not in CONTROLS:
            raise InputError(f"There is no control {name!r}. There are: {', '.join(CONTROLS)}.")
    return tuple(each for each in CONTROLS if each in (name.strip().lower() for name in names))


def parse_target(given: Any, controls: tuple[str, ...], place: str) -> Target:
    """Parses the parts of a target that `controls` names, or all its parts if that is empty."""
    with located(place):
        row = typed([given], controls) if isinstance(given, str) else _as_object(given, controls)
        for keys in _KEYS.values():
            if len(found := sorted(row.keys() & keys)) > 1 and found not in _SIDES:
                raise InputError(f"it has both {found[0]} and {found[1]}. Keep one")
        present = tuple(name for name in CONTROLS if row.keys() & _KEYS[name])
        for name in controls or present or CONTROLS[:1]:
            if name not in present:
                wanted = (
                    f"{name} (the key {_KEYS[name][0]!r})" if controls else " or ".join(CONTROLS)
                )
                raise InputError(f"it gives no {wanted}. It has: {', '.join(row) or 'nothing'}")
        target = Target(given, controls or present, place, **_fields(row, controls or present))
        count = target.word_count
        for span in target.spans:
            if count is not None and span.last >= count:
                raise InputError(f"the span ends at word {span.last}, past the last, {count - 1}")
        return target


def typed(texts: Sequence[str], controls: tuple[str, ...]) -> dict[str, Any]:
    """Parses typed parts, such as "food=French length=9", into a target's JSON object."""
    merged: dict[str, Any] = {}
    for part in (part for text in texts for part in _parts(text.strip())):
        ((key, value),) = _as_object(part, controls).items()
        if key in merged and key not in ("attribute", "span"):
            raise InputError(f"{key} is typed twice. For several targets, give a file.")
        merged[key] = f"{merged[key]}, {value}" if key in merged else value
    return merged


def looks_like_a_tree(text: str) -> bool:
    return text.lstrip().startswith("(") and not GAP.search(text)


def _parts(text: str) -> Iterator[str]:
    """Splits a line before each control's name, and before an attribute that follows a control."""
    if len(text) > _LONGEST:
        raise InputError(f"A typed target can have at most {_LONGEST:,} characters.")
    for part in map(str.strip, _BETWEEN_PARTS.split(text)):
        name, equals, value = part.partition("=")
        key = name.strip().lower() if equals and name.strip().lower() in _ALL_KEYS else ""
        body = value if key else part
        gaps = [gap.end() for gap in GAP.finditer(part)]
        if gaps and not key and re.search(r"\w=\w", part[: gaps[-1]]):
            raise InputError(
                "Type an attribute after the text with the gaps. If = is a part of that text, "
                "begin it with infill=."
            )
        start = gaps[-1] if gaps else part.rfind(")") + 1 if looks_like_a_tree(body) else len(name)
        is_other = gaps or looks_like_a_tree(body) or key not in ("", *_KEYS["attribute"])
        is_sentence = gaps and part.endswith((".", "!", "?"))  # as in "Solve ___ for x=3."
        if is_other and not is_sentence and (found := _BEFORE_ATTRIBUTE.search(part, start)):
            yield from (part[: found.start()].strip(), f"attribute={part[found.end() :]}")
        else:
            yield part


def _as_object(given: Any, controls: tuple[str, ...]) -> dict[str, Any]:
    """Turns a value into {control: value}, inferring the control if the value names none."""
    if isinstance(given, Mapping):
        return {str(key).strip().lower(): value for key, value in given.items()}
    only = controls[0] if len(controls) == 1 else None
    if isinstance(given, str):
        name, equals, value = (part.strip() for part in given.partition("="))
        for control, keys in _KEYS.items():
            if equals and name.lower() in keys:
                return {name.lower(): value} if control == "infill" else {control: value}
        if equals and only != "infill" and not GAP.search(given) and not name.startswith("("):
            return {"attribute": given}
        if only or GAP.search(given) or name.startswith("("):
            return {only or ("tree" if looks_like_a_tree(given) else "infill"): given}
        return {"length" if name.isdecimal() else "attribute": given}
    if isinstance(given, list | tuple):
        is_span = bool(given) and not isinstance(given[0], str)
        return {only or ("attribute" if ":" in given else "span" if is_span else "pos"): given}
    return {only or "length": given}


def _fields(row: dict[str, Any], controls: tuple[str, ...]) -> dict[str, Any]:
    """Parses the values of `controls` in `row` into the keyword arguments of `Target`."""

    def value(control: str) -> Any:
        return next(row[key] for key in _KEYS[control] if key in row)

    # The authors wrap a sentence in START and END, and most end in a newline with an arbitrary tag.
    wrapped = _texts(row.get("words_", []), "words_")
    ending = 1 + (wrapped[-2:-1] == ["\n"])
    fields: dict[str, Any] = {
        "sentence": wrapped[1:-ending] if wrapped[:1] == ["START"] else wrapped
    }
    if "attribute" in controls:
        fields["attributes"] = _attributes(value("attribute"))
    if "pos" in controls:
        tags = _texts(
            pos.replace(",", " ").split() if isinstance(pos := value("pos"), str) else pos, "pos"
        )
        if tags[:1] == ["START"] and tags[-1] == "END":
            tags = tags[1:-ending]
        if not tags:
            raise InputError("pos has no tags")
        fields["tags"] = tags
    if "tree" in controls:
        fields["tree"] = tree = parse_tree(_text(value("tree"), "tree"))
        if not tree.spans:
            raise InputError("the tree has no labelled phrase")
        if not fields["sentence"] and set(tree.words) != {"*"}:
            fields["sentence"] = tree.words
    if "span" in controls:
        newline = len(fields["sentence"]) if ending == 2 else None
        fields["spans"] = _spans(value("span"), newline)
    if "length" in controls:
        fields["length"] = _whole_number(value("length"), "a length", least=1)
    if "infill" in controls:
        gold = row.get("gold", row.get("gold_labels", []))
        golds = _texts([gold] if isinstance(gold, str) else gold, "gold")
        fields["gold"] = [each for each in golds if each.strip()]
        fields["pieces"] = _pieces(row)
    return fields


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {value!r:.40}")
    return value


def _texts(value: Any, name: str) -> list[str]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list of strings, not {value!r:.40}")
    return [_text(each, f"each entry of {name}") for each in value]


def _whole_number(value: Any, name: str, least: int) -> int:
    digits = re.fullmatch(r"(\d{1,9})(\.0+)?", str(value).strip())
    if not digits or int(digits[1]) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r:.40}")
    return int(digits[1])


def _attributes(value: Any) -> dict[str, str]:
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, str):
        pairs = [part.partition("=")[::2] for part in re.split(r",(?=[^,=]+=)", value)]
    elif ":" in (words := _texts(value, "an attribute")):
        pairs = [(" ".join(words[: words.index(":")]), " ".join(words[words.index(":") + 1 :]))]
    if any("=" in str(wanted) for _, wanted in pairs):
        raise InputError("put a comma between two attributes, as in food=French, area=riverside")
    if not pairs or not all(isinstance(x, str) and x.strip() for pair in pairs for x in pair):
        raise InputError(f"an attribute has the form food=Japanese, not {value!r:.40}")
    if len({field_key(name) for name, _ in pairs}) < len(pairs):
        raise InputError("a field is given two values")
    return {name.strip(): wanted.strip() for name, wanted in pairs}


def _spans(value: Any, newline: int | None) -> list[Span]:
    """Parses (first, last, label) triples. One that ends on word `newline` ends before it."""
    listed = re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value
    if isinstance(listed, list | tuple) and listed and not isinstance(listed[0], list | tuple):
        listed = [listed[at : at + 3] for at in range(0, len(listed), 3)]
    spans = []
    for each in listed if isinstance(listed, list | tuple) and listed else [listed]:
        if not isinstance(each, list | tuple) or len(each) != 3:
            raise InputError(f"a span is a first word, a last word and a label, not {each!r:.40}")
        first = _whole_number(each[0], "a span's first word", least=0)
        last = _whole_number(each[1], "a span's last word", least=first)
        spans += unchained(first, last - (first < last == newline), _text(each[2], "a label"))
    return spans


def _pieces(row: dict[str, Any]) -> list[str]:
    """Returns the given texts of an infilling target, which has a gap between each two."""
    if "infill" not in row:
        sides = row.get("left", row.get("obs1", "")), row.get("right", row.get("obs2", ""))
        return [_text(side, "the text beside a gap").strip() for side in sides]
    pieces = [piece.strip() for piece in GAP.split(_text(row["infill"], "infill"))]
    if len(pieces) < 2:
        raise InputError("no gap is marked. Put ___ where words should go")
    return pieces
