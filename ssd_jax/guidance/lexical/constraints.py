"""Turns required words, banned words, a length and a template into an automaton on tokens."""

import functools
import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any, NamedTuple, Self

import numpy as np
import regex
from jaxtyping import Bool, Float, Int

from ssd_jax.config.rules import between, check_value
from ssd_jax.config.sections import MAX_NEW_TOKENS, SampleConfig
from ssd_jax.data.targets import GAP
from ssd_jax.data.tokenizer import Tokenizer, check_unicode
from ssd_jax.data.words import WORD, composed, is_word
from ssd_jax.guidance.lexical import patterns
from ssd_jax.guidance.lexical.automaton import ConstraintGuidance
from ssd_jax.guidance.lexical.patterns import DEAD, DONE, START
from ssd_jax.nn.padding import bucket
from ssd_jax.utils.errors import InputError

# The penalty for not ending the text, when it would have to break off early in the next block.
_LATE_COST = 30.0
# A block that ends in a banned word owes so many tokens, since what rescues it is seldom a word.
_OWED_ON_A_BAN = 10
_MAX_CHARACTERS = 10_000
_BAR = regex.compile(r"(?<!\\)\|")  # between alternatives

Words = str | Sequence[str]


class PerPrompt(list):
    """A constraint's value for each prompt, until a plan splits them up."""


class LexicalConstraints(NamedTuple):
    """The arguments of `generate` that are hard constraints on every sample."""

    require: Words = ()
    ban: Words = ()
    length: Sequence[int] | None = None
    template: Any = None

    @property
    def differ_by_prompt(self) -> bool:
        return any(isinstance(each, PerPrompt) for each in self)

    def of_prompt(self, index: int) -> Self:
        own: Any = (x[index] if isinstance(x, PerPrompt) else x for x in self)
        return type(self)(*own)

    @property
    def must_end(self) -> bool:
        return self.length is not None or self.template is not None

    @property
    def any_given(self) -> bool:
        lists = self.require, self.ban
        return self.must_end or any(not isinstance(x, Sized) or len(x) for x in lists)

    @property
    def requires_words(self) -> bool:
        return not isinstance(self.require, Sized) or any(self.require)

    @property
    def forces_words(self) -> bool:
        return self.template is not None or self.requires_words

    def tokens_to_write(self, max_new_tokens: int) -> int:
        """The most tokens that a sample can take, with an end token if it must have one."""
        return _limits(self.length, max_new_tokens)[1] + self.must_end


def build_constraint(
    constraints: LexicalConstraints,
    tokenizer: Tokenizer,
    settings: SampleConfig,
    prompts: Sequence[str],
    stops: Sequence[str] = (),
) -> tuple[ConstraintGuidance, Int[np.ndarray, " prompts"]] | None:
    """Compiles any constraints into an automaton on tokens, with its state after each prompt."""
    rules, must_end = _patterns(constraints, tokenizer), constraints.must_end
    if not rules and not must_end:
        return None
    if must_end and not settings.stop_at_end:
        raise InputError("A length or a template says where the text ends: set stop_at_end=true.")
    if stops and not settings.stop_at_end:
        raise InputError("With required or banned words, a stop string needs stop_at_end=true.")
    fewest, most = _limits(constraints.length, settings.max_new_tokens)

    machine = patterns.all_of(rules, [_as_read(x, tokenizer, constraints) for x in prompts], stops)
    kinds, free = _on_tokens(machine.moves, tokenizer, constraints.template is not None)
    end, closing = kinds[tokenizer.end_id], np.where(machine.accepting, DONE, DEAD)
    if settings.stop_at_end:
        free[:, end] = closing
    early, last = free.copy(), np.zeros_like(free)
    early[early == DONE] = early[:, end] = DEAD
    last[:, end if must_end else slice(None)] = closing if must_end else closing[:, None]
    moves = np.stack([early, free, last]).astype(np.int32)
    moves[:, DONE] = DONE

    can_finish = _can_finish(moves, fewest, most)
    if not can_finish[0, machine.starts if len(prompts) else START].all():
        raise InputError(
            f"No text of {fewest} to {most} of this model's tokens meets all the constraints. "
            "They conflict, or need more tokens, or need a spelling that the tokenizer lacks."
        )
    owed = _tokens_owed(free, machine.accepting) + _OWED_ON_A_BAN * machine.on_a_ban
    # The required tokens part the free ones into equal runs. A template says where its own go.
    is_paced = constraints.requires_words and constraints.template is None and owed[START] < most
    pace = (owed[START] + 1) / (most - owed[START]) if is_paced else 0
    arrays: Any = (
        kinds,
        _bucketed(moves, DEAD, first_axis=1),
        np.array([fewest, most], np.int32),
        _bucketed(can_finish, False),
        _bucketed(owed, np.inf).astype(np.float32),
        np.float32(_LATE_COST * must_end),
        np.float32(pace),
    )
    return ConstraintGuidance(*arrays), machine.starts


def _as_read(prompt: str, tokenizer: Tokenizer, constraints: LexicalConstraints) -> str:
    """A final space is left for the text to write, and only a template is told of it."""
    kept = tokenizer.trimmed(prompt)
    return kept + " " * (constraints.template is not None and bool(tokenizer.cut_space(prompt)))


def _patterns(constraints: LexicalConstraints, tokenizer: Tokenizer) -> list[patterns.Pattern]:
    rules: list[patterns.Pattern] = []
    if required := _required(constraints.require, tokenizer):
        rules.append(patterns.Required(required))
    if banned := _banned(constraints.ban, tokenizer):
        rules.append(patterns.Banned(banned))
    if constraints.template is not None:
        rules.append(patterns.Template(literals_of(constraints.template, tokenizer)))
        _known([constraints.template], tokenizer)
    return rules


def literals_of(template: Any, tokenizer: Tokenizer) -> list[str]:
    """The texts round a template's gaps, as the tokenizer spells them."""
    if not GAP.search(template := _text("A template", template)):
        raise InputError('The template has no gap. Mark each with ___, as in "The ___ is new."')
    return [_spelled(x, tokenizer) for x in GAP.split(template)]


def gaps_of(literals: Sequence[str], text: str) -> list[str] | None:
    """What stands between the literals in a text that fits them. Earlier gaps are the shorter."""
    first, *middle, last = literals
    rest, gaps = text.lstrip(" ").removeprefix(first).removesuffix(last), []
    for literal in middle:
        if (stop := rest.find(literal, len(rest) - len(rest.lstrip()) + 1)) < 0:
            return None
        gaps.append(rest[:stop].strip())
        rest = rest[stop + len(literal) :]
    return [*gaps, rest.strip()]


def _text(name: str, text: str) -> str:
    if len(check_value(name, text, str)) > _MAX_CHARACTERS:
        raise InputError(f"{name} can have at most {_MAX_CHARACTERS:,} characters.")
    check_unicode(text)
    return text.strip()


def _spelled(text: str, tokenizer: Tokenizer) -> str:
    """Returns `text` as the tokenizer would spell it, keeping the white space around it."""
    return text.replace(text.strip(), tokenizer.as_written(text.strip()).strip(), 1)


def _alternatives(kind: str, given: Words) -> list[list[str]]:
    """Each entry as the words that bars part in it."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    entries = (_BAR.split(_text(f"A {kind} word", entry)) for entry in listed)
    groups = [[" ".join(word.replace("\\|", "|").split()) for word in each] for each in entries]
    if not all(map(all, groups)):
        raise InputError(
            f"A {kind} word can't be empty. A | parts alternatives, and \\| is the bar itself."
        )
    return groups


def _required(given: Words, tokenizer: Tokenizer) -> list[tuple[str, ...]]:
    groups = (_known(each, tokenizer) for each in _alternatives("required", given))
    return sorted({tuple(_spelled(x, tokenizer).strip() or x for x in each) for each in groups})


def _banned(given: Words, tokenizer: Tokenizer) -> list[str]:
    words = [word for each in _alternatives("banned", given) for word in each]
    # A ban holds as typed too, and with the other apostrophe or a no-break space.
    alike = ("'", "’"), ("’", "'"), (" ", "\u00a0"), ("", "")
    typed = [word.replace(*pair) for word in words for pair in alike]
    return sorted({*typed, *(_spelled(word, tokenizer).strip() or word for word in words)})


def _known(alternatives: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """The alternatives that the tokenizer can write, of which there must be one."""

    def unknown_in(text: str) -> str | None:
        for word in filter(is_word, regex.findall(WORD, composed(text.replace("_", " ")))):
            cases = tokenizer.encode([word, word.lower(), word.title()])
            if all(tokenizer.unknown_id in ids for ids in cases):
                return word
        return None

    if not (known := [each for each in alternatives if not unknown_in(each)]):
        word = unknown_in(alternatives[0])
        raise InputError(f"The model's tokenizer doesn't know {word!r}, so it can't write it.")
    return known


def _limits(length: Sequence[int] | None, max_new_tokens: int) -> tuple[int, int]:
    if length is None:
        return 0, max_new_tokens
    if not isinstance(length, Sequence) or len(length) != 2:
        raise InputError(f"length is the fewest tokens and the most, not {length!r}.")
    fewest = check_value("The least length", length[0], int, between(0, MAX_NEW_TOKENS))
    most = check_value("The greatest length", length[1], int, between(fewest, MAX_NEW_TOKENS))
    return fewest, most


def _on_tokens(
    by_byte: Int[np.ndarray, "states symbols"], tokenizer: Tokenizer, only_text: bool
) -> tuple[Int[np.ndarray, " vocab"], Int[np.ndarray, "states kinds"]]:
    """Lifts an automaton on bytes to tokens. Returns each token's kind, and the kinds' moves.

    Tokens with the same moves are one kind, except that the end token is a kind of its own.
    With `only_text`, as in a template, special tokens such as <s> and <pad> break the rules.
    """
    columns, everywhere = np.ascontiguousarray(by_byte.T), np.arange(len(by_byte), dtype=np.int16)
    ruled_out = tokenizer.special_ids - {tokenizer.unknown_id} if only_text else ()
    dead, unread = np.full_like(everywhere, DEAD).tobytes(), everywhere.tobytes()
    distinct: dict[bytes, bytes] = {}

    @functools.cache  # after a letter or two, most tokens have the same effect as many others
    def after(states: bytes, symbol: int) -> bytes:
        moved = columns[symbol].take(np.frombuffer(states, np.int16)).tobytes()
        return distinct.setdefault(moved, moved)

    numbers: dict[tuple[bytes, bool], int] = {}
    kinds = []
    for id_, piece in enumerate(tokenizer.pieces):
        if id_ in (tokenizer.start_id, *tokenizer.end_ids):
            piece = b"\n"  # which is what stands for it in a sample's text
        first = dead if id_ in ruled_out else unread
        states = functools.reduce(after, patterns.symbols_of(piece), first)
        kinds.append(numbers.setdefault((states, id_ in tokenizer.end_ids), len(numbers)))
    moves = np.stack([np.frombuffer(states, np.int16) for states, _ in numbers], axis=1)
    return np.array(kinds, np.int32), moves


def _can_finish(
    moves: Int[np.ndarray, "3 states kinds"], fewest: int, most: int
) -> Bool[np.ndarray, "written states"]:
    """For each count of tokens written, the states from which every rule can still be met."""
    possible = [np.arange(moves.shape[1]) == DONE]
    seen: dict[tuple[int, bytes], np.ndarray] = {}  # it soon repeats, however long the text
    for place in range(most, -1, -1):
        stage = (place >= fewest) + (place >= most)
        if (key := (stage, possible[-1].tobytes())) not in seen:
            seen[key] = possible[-1][moves[stage]].any(axis=1)
        possible.append(seen[key])
    return np.array(possible[::-1])


def _tokens_owed(
    moves: Int[np.ndarray, "states kinds"], accepting: Bool[np.ndarray, " states"]
) -> Float[np.ndarray, " states"]:
    """The fewest tokens that lead from each state to one that meets the rules."""
    owed = np.where(accepting, 0, math.inf)
    while ((fewer := np.minimum(owed, 1 + owed[moves].min(axis=1))) < owed).any():
        owed = fewer
    return owed


def _bucketed(array: np.ndarray, filler: float, first_axis: int = 0) -> np.ndarray:
    """Pads axes to powers of two, so that constraints of similar size share a compiled program."""
    extra = [(0, (bucket(n) - n) * (axis >= first_axis)) for axis, n in enumerate(array.shape)]
    return np.pad(array, extra, constant_values=filler)
