"""Required words, banned words and templates, as machines that read a text byte by byte.

On bytes, a rule holds however the text is cut into tokens and blocks. A byte outside ASCII comes
with whether its character is a letter, if the token holds all of that character.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from ssd_jax.data.words import composed, is_letter, needs_space
from ssd_jax.utils.errors import InputError

DEAD, DONE, START = range(3)  # a rule is broken; the text has ended; nothing is written yet
MAX_STATES = 4096
_OF_A_LETTER, _OF_ANOTHER, SYMBOLS = 256, 512, 768  # the first two are added to a byte
# UTF-8 has neither byte. One opens a word that needs no boundary, and one marks a prompt's matches.
_ANYWHERE, _IN_PROMPT = b"\xff", b"\xfe"
_VISIBLE, _ANY_MORE = -1, -2  # a gap is one of each
_STOPPED = object()  # the state after a stop string
_CASES: tuple[Callable[[str], str], ...] = (str, str.lower, str.upper, str.title, str.capitalize)
_TOO_LARGE = (
    f"These constraints need more than {MAX_STATES:,} states together. That is room for about 6 "
    "required words, or 500 banned ones of 8 English letters, and fewer of both. Phrases and "
    "other alphabets take several times the room. Use fewer."
)


def symbols_of(piece: bytes) -> Sequence[int]:
    """What the machines read for a token's bytes."""
    if piece.isascii():
        return piece
    symbols: list[int] = []
    for character in piece.decode(errors="surrogateescape"):
        own = character.encode(errors="surrogateescape")
        sort = 0 if len(own) == 1 else _OF_A_LETTER if is_letter(character) else _OF_ANOTHER
        symbols += [sort + byte for byte in own]
    return symbols


class Pattern(Protocol):
    """A rule on texts, as a deterministic automaton with hashable states."""

    def start(self, prompt: str) -> Hashable:
        """The state before a text that follows `prompt`."""

    def read(self, state: Any, symbol: int) -> Hashable:
        """The next state, or None once no continuation can meet the rule."""

    def accepts(self, state: Any) -> bool:
        """Whether a text that ends in this state meets the rule."""

    def kind(self, symbol: int) -> Hashable:
        """A value that is equal only for symbols that `read` treats alike in every state."""


def _spelling(word: str) -> bytes:
    return _ANYWHERE * (not is_letter(word[0])) + word.encode().lower()


class _Words:
    """Finds whole words in any letter case.

    Its state is the set of partial matches, which has b"" just after a word boundary.
    """

    def __init__(self, groups: Sequence[Sequence[str]], breaks_in_doubt: bool) -> None:
        """The words of a group are alternatives, which count as one."""
        words = [word for group in groups for word in group]
        if sum(map(len, words)) > 100 * MAX_STATES:
            raise InputError(_TOO_LARGE)
        self.breaks_in_doubt = breaks_in_doubt
        # bytes.lower() covers ASCII, and these forms cover the other letters.
        cased = {word: {_spelling(case(word)) for case in _CASES} for word in words}
        self.spellings = [{x for word in group for x in cased[word]} for group in groups]
        self.end_anywhere = {x for word in words if not is_letter(word[-1]) for x in cased[word]}
        self.prefixes = [
            {form[:size] for form in forms for size in range(1, len(form) + 1)}
            for forms in self.spellings
        ]
        self.letters = {byte for forms in self.spellings for form in forms for byte in form}
        self.letters -= set(_ANYWHERE)

    def kind(self, symbol: int) -> Hashable:
        letter = bytes([symbol % 256]).lower()
        return letter[0] in self.letters and letter, letter.isspace(), self.is_boundary(symbol)

    def is_boundary(self, symbol: int) -> bool:
        if symbol >= _OF_A_LETTER:
            return symbol >= _OF_ANOTHER
        is_in_doubt = symbol > 127 or symbol == ord("_")
        return self.breaks_in_doubt if is_in_doubt else not chr(symbol).isalnum()

    def ended(self, partial: frozenset[bytes], symbol: int) -> frozenset[bytes]:
        """The matches that may end before `symbol`: anywhere but between two letters."""
        return (
            partial if self.is_boundary(symbol) or b"" in partial else partial & self.end_anywhere
        )

    def extend(self, partial: frozenset[bytes], symbol: int, among: set[bytes]) -> frozenset[bytes]:
        """The partial matches after one more symbol, keeping only the prefixes in `among`."""
        boundary = {b""} if self.is_boundary(symbol) else set()
        matches, letter = {*partial, *boundary, _ANYWHERE}, bytes([symbol % 256]).lower()
        if letter.isspace():  # any run of it is the one space in a phrase
            return frozenset({match.rstrip() + b" " for match in matches} & among | boundary)
        if letter == _ANYWHERE:  # which a byte-level tokenizer has a token for
            return frozenset(boundary)
        return frozenset({match + letter for match in matches} & among | boundary)


class Banned(_Words):
    """Rejects a text with any of the words, even one that begins in the prompt."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__([words], breaks_in_doubt=True)
        self.whole, self.partial = set().union(*self.spellings), set().union(*self.prefixes)
        self.longest = max(map(len, self.whole))
        if len(self.partial) > MAX_STATES:
            raise InputError(_TOO_LARGE)

    def start(self, prompt: str) -> Hashable:
        state = frozenset([b""])
        tail = (" ".join(composed(prompt).split()) + " " * prompt[-1:].isspace())[
            -self.longest - 1 :
        ]
        for symbol in symbols_of(tail.encode()):
            state = self.extend(state, symbol, self.partial)
        # Neither may the text open with a banned word that only the prompt's letters would hide.
        return state | {b""} | ({_IN_PROMPT} if state & self.whole else set())

    def read(self, state: frozenset[bytes], symbol: int) -> Hashable:
        if _IN_PROMPT not in state and self.ended(state, symbol) & self.whole:
            return None
        return self.extend(state, symbol, self.partial)

    def accepts(self, state: frozenset[bytes]) -> bool:
        return _IN_PROMPT in state or not state & self.whole


class Required(_Words):
    """Accepts a text with all of the words, none of them joined to the prompt's last word."""

    State = tuple[frozenset[bytes], frozenset[int]]  # partial matches, and the words still missing

    def __init__(self, words: Sequence[str | Sequence[str]]) -> None:
        """An entry that is a list is met by any of its words."""
        groups = [[each] if isinstance(each, str) else each for each in words]
        super().__init__(groups, breaks_in_doubt=False)
        if self._fewest_states([group[0] for group in groups]) > MAX_STATES:
            raise InputError(_TOO_LARGE)
        self._sought: dict[frozenset[int], set[bytes]] = {}

    @staticmethod
    def _fewest_states(words: Sequence[str]) -> int:
        """There is a state for each prefix, with each set of missing words that has its word."""
        apart: list[str] = []  # a word inside another is found with it, and adds next to nothing
        for word in sorted({word.lower() for word in words}, key=len, reverse=True):
            if 2 ** len(apart) <= MAX_STATES and not any(word in other for other in apart):
                apart.append(word)
        sharing = collections.Counter(x[: size + 1] for x in apart for size in range(len(x)))
        return sum(2 ** len(apart) - 2 ** (len(apart) - count) for count in sharing.values())

    def start(self, prompt: str) -> Hashable:
        boundary = [] if is_letter(prompt[-1:]) else [b""]
        return frozenset(boundary), frozenset(range(len(self.spellings)))

    def read(self, state: State, symbol: int) -> Hashable:
        missing = self._unmatched(self.ended(state[0], symbol), state[1])
        if missing not in self._sought:
            self._sought[missing] = set().union(*(self.prefixes[word] for word in missing))
        return self.extend(state[0], symbol, self._sought[missing]), missing

    def accepts(self, state: State) -> bool:
        return not self._unmatched(*state)

    def _unmatched(self, matches: frozenset[bytes], missing: frozenset[int]) -> frozenset[int]:
        return frozenset(word for word in missing if not matches & self.spellings[word])


class Template:
    """Matches a template. Its state is the places in it that the text could have reached."""

    def __init__(self, literals: Sequence[str]) -> None:
        """There is a gap between each two literals."""
        self.items = [ord(" ")]  # which a text may open with, or must
        self.opening = literals[0][:4] or "a"  # a gap opens as any word does
        for number, literal in enumerate(literals):
            self.items += [_VISIBLE, _ANY_MORE] * (number > 0) + list(literal.encode())
        if len(self.items) > MAX_STATES:
            raise InputError(f"A template can have at most {MAX_STATES:,} bytes.")

    def start(self, prompt: str) -> Hashable:
        is_owed = prompt.endswith(" ") or (prompt and needs_space(prompt, self.opening))
        return frozenset([0] if is_owed else [0, 1])

    def read(self, state: frozenset[int], symbol: int) -> Hashable:
        reached, byte = set(), symbol % 256
        for place in state - {len(self.items)}:
            item = self.items[place]
            if item == _ANY_MORE:
                reached |= {place, place + 1}
            elif item == _VISIBLE and byte > ord(" "):
                reached |= {place + 1, place + 2}
            elif item == byte:
                reached.add(place + 1)
        # From the last gap reached, the text can do all that it could from any earlier place.
        gap = max((p for p in reached if self.items[p : p + 1] == [_ANY_MORE]), default=0)
        return frozenset(place for place in reached if place >= gap) or None

    def accepts(self, state: frozenset[int]) -> bool:
        return len(self.items) in state

    def kind(self, symbol: int) -> Hashable:
        byte = symbol % 256
        return byte if byte in self.items else None, byte > ord(" ")


class UntilStop:
    """Applies a pattern to the text before the first stop string, which is all that a sample keeps.

    Its state is the pattern's, the partial stop strings, and whether any text is written. With
    each partial stop string is whether the pattern accepts the text before it.
    """

    def __init__(self, pattern: Pattern, stops: Sequence[str]) -> None:
        self.pattern, self.whole = pattern, {stop.encode() for stop in stops}
        if sum(map(len, self.whole)) > MAX_STATES:
            raise InputError(_TOO_LARGE)
        self.prefixes = {x[: size + 1] for x in self.whole for size in range(len(x))}
        self.letters = set(b"".join(self.whole))

    def start(self, prompt: str) -> Hashable:
        return self.pattern.start(prompt), frozenset(), False

    def read(self, state: Any, symbol: int) -> Hashable:
        inner, partial, has_text = state
        byte = bytes([symbol % 256])
        # A codec may drop the space that opens a text, and then it would find no stop string there.
        may_stop = self.pattern.accepts(inner) and (has_text or byte not in b" \t")
        longer = [(match + byte, is_met) for match, is_met in (*partial, (b"", may_stop))]
        if stopped := [(len(match), is_met) for match, is_met in longer if match in self.whole]:
            return _STOPPED if max(stopped)[1] else None
        if (inner := self.pattern.read(inner, symbol)) is None:
            return None
        return inner, frozenset(each for each in longer if each[0] in self.prefixes), True

    def accepts(self, state: Any) -> bool:
        return self.pattern.accepts(state[0])

    def kind(self, symbol: int) -> Hashable:
        byte = symbol % 256
        return self.pattern.kind(symbol), byte if byte in self.letters else None, byte in b" \t"


class ByteMachine(NamedTuple):
    """An automaton as tables. Its first states are `DEAD`, `DONE` and `START`."""

    moves: Int[np.ndarray, "states symbols"]
    accepting: Bool[np.ndarray, " states"]
    on_a_ban: Bool[np.ndarray, " states"]  # the text ends in a banned word, and must lengthen it
    starts: Int[np.ndarray, " prompts"]  # an empty prompt's is `START`


def all_of(
    patterns: Sequence[Pattern], prompts: Sequence[str] = (), stops: Sequence[str] = ()
) -> ByteMachine:
    """Builds the product automaton, which accepts the texts that all the patterns accept."""
    if stops:
        patterns = patterns or [Required([])]  # a length, too, must know where the text ends
    is_ban = np.array([isinstance(each, Banned) for each in patterns], bool)
    if stops:
        patterns = [UntilStop(each, stops) for each in patterns]
    # No text has an ASCII byte as part of a longer character, and reading one would add states.
    possible = [symbol if symbol % 256 > 127 else symbol % 256 for symbol in range(SYMBOLS)]
    kinds = [tuple(pattern.kind(symbol) for pattern in patterns) for symbol in possible]
    # Only the first symbol of each kind is read. The others get copies of its column.
    examples, columns = np.unique([kinds.index(kind) for kind in kinds], return_inverse=True)
    firsts = {x: tuple(each.start(x) for each in patterns) for x in dict.fromkeys(["", *prompts])}
    states = list(dict.fromkeys(firsts.values()))
    numbers = {state: number for number, state in enumerate(states, start=START)}
    if stops:
        numbers[(_STOPPED,) * len(patterns)] = DONE
    moves = [[DEAD] * len(examples), [DONE] * len(examples)]
    known: list[dict[Hashable, list[Hashable]]] = [{} for _ in patterns]
    for state in states:  # which grows as it goes
        for pattern, part, rows in zip(patterns, state, known, strict=True):
            if part not in rows:
                rows[part] = [pattern.read(part, symbol) for symbol in examples.tolist()]
        row = []
        for column in range(len(examples)):
            after = tuple(rows[part][column] for part, rows in zip(state, known, strict=True))
            if None not in after and after not in numbers:
                numbers[after] = START + len(states)
                states.append(after)
            row.append(numbers.get(after, DEAD))
        moves.append(row)
        if START + len(states) > MAX_STATES:
            raise InputError(_TOO_LARGE)
    accepts = np.array(
        [[each.accepts(part) for each, part in zip(patterns, x, strict=True)] for x in states], bool
    )
    return ByteMachine(
        moves=np.array(moves, np.int16)[:, columns],
        accepting=np.append([False, True], accepts.all(axis=1)),
        on_a_ban=np.append([False, False], ~accepts[:, is_ban].all(axis=1)),
        starts=np.array([numbers[firsts[prompt]] for prompt in prompts], np.int32),
    )
